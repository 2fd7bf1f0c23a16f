"""The public call: check the arguments and choose a backend."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import backends
from pallas_kernels.norm import reference
from pallas_kernels.transforms import Fused

WARP_WIDTH = 1024  # the widest row that the registers of one warp hold, with its gradients


def residual_norm(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array | None = None,
    *,
    eps: float,
    centre: bool = True,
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
        implementation: "hopper" or "reference"; None picks the fastest that serves the call.
    """
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"x is {x.dtype}, but must be floating-point.")
    for name, vector in (("scale", scale), ("bias", bias)):
        if vector is not None and (vector.ndim != 1 or vector.shape != x.shape[-1:]):
            raise ValueError(f"{name} has shape {list(vector.shape)}, but x {list(x.shape)} needs one value a feature.")
    width, rows = x.shape[-1], math.prod(x.shape[:-1])
    refusal = backends.fused_refusal(x, implementation, [width], 64 if width <= WARP_WIDTH else 256)
    if rows % 4:
        refusal = f"it needs a multiple of four rows, not {rows}"
    if width > 4 * WARP_WIDTH:
        refusal = f"width must be at most {4 * WARP_WIDTH}, not {width}"
    if width < 256 and implementation is None:
        refusal = "narrow rows leave its warps idle"
    if isinstance(eps, jax.core.Tracer):
        refusal = "eps must be a constant"
    if backends.choose(implementation, {"hopper": refusal}) == "reference":
        return x, reference.norm(x, scale, bias, eps, centre)
    stream, y = _fused(x.reshape(rows, width), scale, bias, float(eps), centre, not implementation)
    return stream.reshape(x.shape), y.reshape(x.shape)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _fused(x: jax.Array, scale: jax.Array, bias: jax.Array | None, eps: float, centre: bool, automatic: bool) -> Any:
    from pallas_kernels.norm import hopper

    fused = Fused(
        lambda x, *vectors: ((x, hopper.forward(x, *vectors, eps, centre)), ()),
        lambda arguments, _, d_results: hopper.backward(*arguments, *d_results[::-1], eps, centre),
        argument_axes=("m_", "_", "_"),
        result_axes="m_",
        saved_axes=(),
        granules={"m": 4},
    )
    return fused.on_hopper_or(lambda x, *vectors: (x, reference.norm(x, *vectors, eps, centre)), automatic)(
        x, scale, bias
    )
