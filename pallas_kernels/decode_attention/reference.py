"""The definition, which reads the whole cache."""

import jax
import jax.numpy as jnp


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    first: jax.Array,
    slot: jax.Array,
    slopes: jax.Array | None,
    window: int,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    (groups, capacity, width), wide = keys.shape, jnp.promote_types(q.dtype, jnp.float32)
    keys, values = (
        jax.lax.dynamic_update_slice_in_dim(old, new.reshape(groups, 1, width), slot, 1, allow_negative_indices=False)
        for old, new in ((keys, k), (values, v))
    )
    scores = jnp.einsum("gkd,ghd->ghk", keys, q.reshape(groups, -1, width), preferred_element_type=wide)
    scores, slots = scores.reshape(*q.shape[:2], capacity) * width**-0.5, jnp.arange(capacity)[None, None]
    if slopes is not None:
        scores -= slopes[None, :, None] * (slot - slots)
    oldest = jnp.maximum(first, slot - window + 1)[:, None, None]
    weights = jax.nn.softmax(jnp.where((oldest <= slots) & (slots <= slot), scores, -jnp.inf))
    return (weights.astype(values.dtype).reshape(groups, -1, capacity) @ values).reshape(q.shape), keys, values
