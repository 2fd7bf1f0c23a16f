"""The public call: check the arguments and choose a backend."""

import functools
from collections.abc import Callable

import jax

from pallas_kernels import backends
from pallas_kernels.feed_forward import reference
from pallas_kernels.feed_forward.reference import ACTIVATIONS
from pallas_kernels.linear.api import as_rows, cast, check_projections, projection_refusal
from pallas_kernels.linear.reference import Projection
from pallas_kernels.partitioning import under_explicit_axes
from pallas_kernels.transforms import Fused


def feed_forward(
    x: jax.Array,
    up: Projection,
    down: Projection,
    *,
    activation: str,
    gate: Projection | None = None,
    residual: jax.Array | None = None,
    fp8: bool = False,
    implementation: str | None = None,
) -> jax.Array:
    """`down(activation(up(x))) + residual`, or with a gate `down(activation(gate(x)) * up(x)) + residual`.

    Args:
        x: `[..., width]`, in the floating type to compute in.
        up: A kernel `[width, hidden]`, and a bias `[hidden]` or None.
        down: A kernel `[hidden, outputs]`, and a bias `[outputs]` or None.
        activation: "quick_gelu", "gelu_tanh", "gelu_erf", "silu", "relu" or "relu_squared".
        gate: Like `up`.
        residual: `[..., outputs]`.
        fp8: Let the Hopper kernel round the operands of wide products to 8 bits, except for the kernels' gradients.
        implementation: "hopper" or "reference"; None picks the fastest that serves the call.
    """
    if activation not in ACTIVATIONS:
        raise ValueError(f"Unknown activation {activation!r}; choose from {', '.join(ACTIVATIONS)}.")
    projections = [up] if gate is None else [gate, up]
    check_projections(x, projections, None)
    for kernel, _ in projections:
        check_projections(jax.ShapeDtypeStruct((*x.shape[:-1], kernel.shape[1]), x.dtype), [down], residual)
    options = {"activation": activation, "fp8": fp8, "implementation": implementation}
    return under_explicit_axes(
        _on_one_device, *_axes(projections), x, cast(projections, x), *cast([down], x), residual, **options
    )


def _on_one_device(
    x: jax.Array,
    projections: list[Projection],
    down: Projection,
    residual: jax.Array | None,
    activation: str,
    fp8: bool,
    implementation: str | None,
) -> jax.Array:
    function: Callable[..., jax.Array] = reference.feed_forward
    refusal = projection_refusal(x, [*projections, down], residual, implementation)
    if backends.choose(implementation, {"hopper": refusal}) == "hopper":
        function = functools.partial(_fused, fp8=fp8, automatic=not implementation)
    y = function(as_rows(x), projections, down, None if residual is None else as_rows(residual), activation)
    return y.reshape(*x.shape[:-1], y.shape[1])


def _axes(projections: list[Projection]) -> tuple[tuple, str]:
    return ("m_", [("_n", "n")] * len(projections), ("n_", "_+n"), "m_+n"), "m_"


@functools.partial(jax.jit, static_argnames=("activation", "fp8", "automatic"))
def _fused(
    x: jax.Array,
    projections: list[Projection],
    down: Projection,
    residual: jax.Array | None,
    activation: str,
    fp8: bool,
    automatic: bool,
) -> jax.Array:
    from pallas_kernels.feed_forward import hopper

    forward = functools.partial(hopper.forward, activation=activation, fp8=fp8)
    fused = Fused(
        forward,
        functools.partial(hopper.backward, fp8=fp8),
        *_axes(projections),
        saved_axes="mn",
        granules={"n": 64},
        primal=lambda *arguments: forward(*arguments, saving=False)[0],
    )
    plain = functools.partial(reference.feed_forward, activation=activation)
    return fused.on_hopper_or(plain, automatic)(x, projections, down, residual)
