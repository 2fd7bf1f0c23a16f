"""The definition in `jax.numpy`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

Projection = tuple[jax.Array, jax.Array | None]  # a kernel and its bias


def linear(x: jax.Array, projections: Sequence[Projection], residual: jax.Array | None = None) -> list[jax.Array]:
    def project(kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
        y = jnp.dot(x, kernel)
        y = y if bias is None else y + bias[None].astype(y.dtype)
        return y if residual is None else y + residual

    return [project(*projection) for projection in projections]
