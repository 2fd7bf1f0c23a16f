"""The definition in `jax.numpy`."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_kernels.feed_forward.reference import ACTIVATIONS
from pallas_kernels.linear.reference import Projection, linear
from pallas_kernels.norm.reference import norm


def project(
    x: jax.Array,
    projections: Sequence[Projection],
    scale: jax.Array | None,
    shift: jax.Array | None,
    residual: jax.Array | None,
    *,
    eps: float,
    activation: str | None,
) -> jax.Array:
    y, *others = linear(x if scale is None else norm(x, scale, shift, eps, shift is not None), projections)
    if activation is not None:
        y = ACTIVATIONS[activation](y.astype(jnp.promote_types(x.dtype, jnp.float32))).astype(x.dtype)
    y = functools.reduce(jnp.multiply, others, y)
    return y if residual is None else y + residual
