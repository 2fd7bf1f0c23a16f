"""The public call: check the arguments and choose a backend."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from pallas_kernels import backends
from pallas_kernels.linear import reference
from pallas_kernels.linear.reference import Projection
from pallas_kernels.partitioning import under_explicit_axes
from pallas_kernels.transforms import Fused


def linear(
    x: jax.Array,
    *projections: Projection,
    residual: jax.Array | None = None,
    fp8: bool = False,
    implementation: str | None = None,
) -> list[jax.Array]:
    """`x @ kernel + bias + residual` for each projection, reading `x` once.

    Args:
        x: `[..., inputs]`, in the floating type to compute in.
        projections: Each a kernel `[inputs, outputs]`, and a bias `[outputs]` or None.
        residual: `[..., outputs]`, if there is one projection.
        fp8: Let the Hopper kernel round the operands of wide products to 8 bits, except for the kernels' gradients.
        implementation: "hopper" or "reference"; None picks the fastest that serves the call.
    """
    check_projections(x, projections, residual)
    options = {"fp8": fp8, "implementation": implementation}
    return under_explicit_axes(_on_one_device, *_axes(projections), x, cast(projections, x), residual, **options)


def _on_one_device(
    x: jax.Array, projections: list[Projection], residual: jax.Array | None, fp8: bool, implementation: str | None
) -> list[jax.Array]:
    function: Callable[..., list[jax.Array]] = reference.linear
    refusal = projection_refusal(x, projections, residual, implementation)
    if backends.choose(implementation, {"hopper": refusal}) == "hopper":
        function = functools.partial(_fused, fp8=fp8, automatic=not implementation)
    outputs = function(as_rows(x), projections, None if residual is None else as_rows(residual))
    return [y.reshape(*x.shape[:-1], y.shape[1]) for y in outputs]


def _axes(projections: Sequence[Projection]) -> tuple[tuple, str]:
    return ("mk", [("kn", "n+k")] * len(projections), "mn+k"), "mn"


def as_rows(x: jax.Array) -> jax.Array:
    return x.reshape(-1, x.shape[-1])


def cast(projections: Sequence[Projection], like: jax.Array) -> list[Projection]:
    return [(kernel.astype(like.dtype), bias) for kernel, bias in projections]


def check_projections(
    x: jax.Array | jax.ShapeDtypeStruct, projections: Sequence[Projection], residual: jax.Array | None
) -> None:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"x is {x.dtype}, but must be floating-point.")
    for kernel, bias in projections:
        if (
            kernel.ndim != 2
            or kernel.shape[:1] != x.shape[-1:]
            or (bias is not None and bias.shape != kernel.shape[1:])
        ):
            raise ValueError(
                f"An input {list(x.shape)} needs a kernel [inputs, outputs] and a bias [outputs], "
                f"not {list(kernel.shape)} and {None if bias is None else list(bias.shape)}."
            )
    shapes = [[*x.shape[:-1], kernel.shape[1]] for kernel, _ in projections]
    if residual is not None and shapes != [list(residual.shape)]:
        raise ValueError(f"The residual {list(residual.shape)} needs one output of its shape, but they are {shapes}.")


def projection_refusal(
    x: jax.Array, projections: Sequence[Projection], residual: jax.Array | None, implementation: str | None
) -> str | None:
    if residual is not None and residual.dtype != x.dtype:
        return "the residual must have the dtype of x"
    return backends.fused_refusal(x, implementation, [size for kernel, _ in projections for size in kernel.shape], 64)


@functools.partial(jax.jit, static_argnames=("fp8", "automatic"))
def _fused(
    x: jax.Array, projections: list[Projection], residual: jax.Array | None, fp8: bool, automatic: bool
) -> list[jax.Array]:
    from pallas_kernels.linear import hopper

    fused = Fused(
        lambda x, projections, residual: (hopper.forward(x, projections, residual, fp8), ()),
        functools.partial(hopper.backward, fp8=fp8),
        *_axes(projections),
        saved_axes=(),
        granules={"k": 64, "n": 64},
    )
    return fused.on_hopper_or(reference.linear, automatic)(x, projections, residual)
