"""Attention as its definition reads, with the whole score matrix."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.attention.mask import Mask


def attend(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, scale: float) -> jax.Array:
    dtype = jnp.promote_types(q.dtype, jnp.float32)
    k, v = (jnp.repeat(x.astype(dtype), q.shape[2] // k.shape[2], axis=2) for x in (k, v))
    scores = scale * jnp.einsum("bqhd,bkhd->bhqk", q.astype(dtype), k, precision="highest")

    row, column = jnp.arange(mask.rows)[None, None, :, None], jnp.arange(mask.columns)[None, None, None, :]
    if mask.slopes is not None:
        scores -= mask.slopes[:, :, None, None].astype(dtype) * mask.distance(row, column).astype(dtype)
    ids: tuple[jax.Array, ...] = ()
    if mask.row_ids is not None and mask.column_ids is not None:
        ids = mask.row_ids[:, None, :, None], mask.column_ids[:, None, None, :]
    visible = functools.reduce(jnp.logical_and, mask.conditions(row, column, *ids), jnp.ones((1, 1, 1, 1), bool))

    weights = jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(dtype).min))
    weights = jnp.where(visible, weights, 0)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v, precision="highest").astype(q.dtype)
