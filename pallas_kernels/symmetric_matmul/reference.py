"""The definition in `jax.numpy`, which is also the path on every device but Hopper."""

import jax
import jax.numpy as jnp

Polynomial = tuple[float, float, float]


def symmetric_matmul(a: jax.Array, b: jax.Array, polynomial: Polynomial, transpose: bool) -> jax.Array:
    constant, linear, quadratic = polynomial
    wide = jnp.promote_types(a.dtype, jnp.float32)
    result = jnp.einsum(
        "...ki,...kj->...ij" if transpose else "...ik,...jk->...ij",
        a,
        b,
        precision="highest",
        preferred_element_type=a.dtype if polynomial == (0, 0, 1) else wide,
    )
    if quadratic != 1:
        result *= quadratic
    if linear:
        result += linear * a.astype(wide)
    if constant:
        result += constant * jnp.broadcast_to(jnp.eye(result.shape[-1], dtype=wide), result.shape)
    return result.astype(a.dtype)
