"""The definition in `jax.numpy`."""

import jax
import jax.numpy as jnp


def norm(x: jax.Array, scale: jax.Array, bias: jax.Array | None, eps: float, centre: bool) -> jax.Array:
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    if centre:  # Centring before squaring keeps the variance exact for data with a large mean.
        wide -= wide.mean(-1, keepdims=True)

    def per_feature(vector: jax.Array) -> jax.Array:
        return jnp.expand_dims(vector.astype(wide.dtype), range(x.ndim - 1))

    y = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + eps) * per_feature(scale)
    return (y if bias is None else y + per_feature(bias)).astype(x.dtype)
