"""The public call: check the arguments and choose a backend."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import backends
from pallas_kernels.norm import reference
from pallas_kernels.partitioning import under_explicit_axes
from pallas_kernels.transforms import Fused

_AXES = ("m_", "_", "_"), "m_"


def residual_norm(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array | None = None,
    *,
    eps: float,
    centre: bool = True,
    residual: bool = True,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`x` itself, and `scale · (x − mean) / √(variance + eps) + bias` over the last axis.

    Continue a residual stream from the first result: the backward pass then adds both gradients as it writes them.

    Args:
        x: `[..., width]`, floating-point. The moments are computed in at least float32.
        scale: `[width]`.
        bias: `[width]`, or None.
        eps: Added to the variance.
        centre: False takes the mean to be zero, which gives the RMS norm.
        residual: False if the first result is not used, which spares the kernel reading a gradient of zeros.
        implementation: "hopper" or "reference"; None picks the fastest that serves the call.
    """
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"x is {x.dtype}, but must be floating-point.")
    for name, vector in (("scale", scale), ("bias", bias)):
        if vector is not None and (vector.ndim != 1 or vector.shape != x.shape[-1:]):
            raise ValueError(f"{name} has shape {list(vector.shape)}, but x {list(x.shape)} needs one value a feature.")
    if isinstance(eps, jax.core.Tracer):
        backends.choose(implementation, {"hopper": "eps must be a constant"})
        return x, reference.norm(x, scale, bias, eps, centre)
    options = {"eps": float(eps), "centre": centre, "residual": residual, "implementation": implementation}
    return under_explicit_axes(_on_one_device, *_AXES, x, scale, bias, **options)


def _on_one_device(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array | None,
    eps: float,
    centre: bool,
    residual: bool,
    implementation: str | None,
) -> tuple[jax.Array, jax.Array]:
    width, rows = x.shape[-1], math.prod(x.shape[:-1])
    refusal = backends.rows_refusal(rows, width) or backends.fused_refusal(x, implementation, [width], 64)
    if backends.choose(implementation, {"hopper": refusal}) == "reference":
        return x, reference.norm(x, scale, bias, eps, centre)
    stream, y = _fused(x.reshape(rows, width), scale, bias, eps, centre, residual, not implementation)
    return stream.reshape(x.shape) if residual else x, y.reshape(x.shape)


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _fused(
    x: jax.Array, scale: jax.Array, bias: jax.Array | None, eps: float, centre: bool, residual: bool, automatic: bool
) -> Any:
    from pallas_kernels.norm import hopper

    options: dict[str, Any] = {"eps": eps, "centre": centre}
    fused = Fused(
        lambda x, *vectors: ((x if residual else None, hopper.forward(x, *vectors, **options)), ()),
        lambda arguments, _, d_results: hopper.backward(*arguments, *d_results, **options),
        *_AXES,
        saved_axes=(),
        granules={"m": backends.group_height(x.shape[1])},
    )
    return fused.on_hopper_or(
        lambda x, *vectors: (x if residual else None, reference.norm(x, *vectors, **options)), automatic
    )(x, scale, bias)
