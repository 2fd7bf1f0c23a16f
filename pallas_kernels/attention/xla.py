"""The fold in plain XLA operations, for any device and dtype.

Arrays are held as `[batch, key head, length, group, width]`, so the queries of a group share one product with their
keys. The backward pass recomputes each block's weights from the saved log-normalizers.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention import online_softmax
from pallas_kernels.attention.mask import Mask, pad_to_blocks
from pallas_kernels.attention.ranges import block_ranges

BLOCK = 256


def attend(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, scale: float) -> jax.Array:
    grouped = q.reshape(*k.shape[:1], mask.rows, k.shape[2], -1, k.shape[3])
    grouped, k, v = (x.swapaxes(1, 2) for x in (grouped, k, v))
    block_q, block_k = _block_sizes(mask)
    if (block_q, block_k) == (mask.rows, mask.columns):  # one block: keeping its weights beats recomputing them
        out = online_softmax.average(_block_state(_scores(grouped, k, mask, scale, 0, 0), v)).astype(q.dtype)
    else:
        k, v = (pad_to_blocks(x, 2, block_k) for x in (k, v))
        out = _fold(pad_to_blocks(grouped, 2, block_q), k, v, mask.padded(block_q, block_k), scale)[:, :, : mask.rows]
    return out.swapaxes(1, 2).reshape(q.shape)


def _block_sizes(mask: Mask) -> tuple[int, int]:
    """Equal blocks of at most BLOCK queries, against as many keys as make BLOCK² scores."""
    block_q = -(-mask.rows // -(-mask.rows // BLOCK))
    return block_q, -(-mask.columns // -(-mask.columns // (BLOCK**2 // block_q)))


def _product(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """Multiply in `b`'s precision and accumulate in at least float32."""
    return jnp.einsum(subscripts, a.astype(b.dtype), b, preferred_element_type=jnp.promote_types(b.dtype, jnp.float32))


def _block(x: jax.Array, start: Any, size: int, axis: int = 2) -> jax.Array:
    return lax.dynamic_slice_in_dim(x, start, size, axis, allow_negative_indices=False)


def _add_to_block(x: jax.Array, start: jax.Array, update: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(x, _block(x, start, update.shape[2]) + update, start, 2)


def _positions(q: jax.Array, k: jax.Array, q_start: Any, k_start: Any) -> tuple[jax.Array, jax.Array]:
    row, column = q_start + jnp.arange(q.shape[2]), k_start + jnp.arange(k.shape[2])
    return row.reshape(1, 1, -1, 1, 1), column.reshape(1, 1, 1, 1, -1)


def _scores(q: jax.Array, k: jax.Array, mask: Mask, scale: float, q_start: Any, k_start: Any) -> jax.Array:
    """One block's scores, `[batch, key head, query, group, key]`, with -inf where hidden."""
    scores = scale * _product("bhqgd,bhkd->bhqgk", q, k)
    row, column = _positions(q, k, q_start, k_start)
    if mask.slopes is not None:
        slopes = mask.slopes.reshape(*q.shape[:2], 1, -1, 1).astype(scores.dtype)
        scores -= slopes * mask.distance(row, column).astype(scores.dtype)
    ids = []
    if mask.row_ids is not None and mask.column_ids is not None:
        ids.append(_block(mask.row_ids, q_start, row.size, 1)[:, None, :, None, None])
        ids.append(_block(mask.column_ids, k_start, column.size, 1)[:, None, None, None, :])
    tests = mask.conditions(row, column, *ids)
    if mask.rows % row.size or mask.columns % column.size:
        tests += [row < mask.rows, column < mask.columns]
    return jnp.where(functools.reduce(jnp.logical_and, tests), scores, -jnp.inf) if tests else scores


def _block_state(scores: jax.Array, v: jax.Array) -> online_softmax.State:
    return online_softmax.block_state(scores, lambda weights: _product("bhqgk,bhkd->bhqgd", weights, v))


def _visits(mask: Mask) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each block of queries: its first position, and the blocks of keys that any example needs."""
    block_q, block_k = _block_sizes(mask)
    ranges = block_ranges(mask, block_q, block_k)
    return jnp.arange(ranges.shape[2]) * block_q, ranges[..., 0].min((0, 1)), ranges[..., 1].max((0, 1))


def _join(blocks: jax.Array) -> jax.Array:
    """Lay the results of a scan over blocks of queries end to end."""
    return lax.collapse(jnp.moveaxis(blocks, 0, 2), 2, 4)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _fold(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, scale: float) -> jax.Array:
    return _forward(q, k, v, mask, scale)[0]


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, scale: float) -> tuple[jax.Array, tuple]:
    block_q, block_k = _block_sizes(mask)

    def fold_queries(visit: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        q_start, start, stop = visit
        queries = _block(q, q_start, block_q)

        def fold_keys(index: jax.Array, state: online_softmax.State) -> online_softmax.State:
            keys, values = (_block(x, index * block_k, block_k) for x in (k, v))
            scores = _scores(queries, keys, mask, scale, q_start, index * block_k)
            return online_softmax.merge_softmax(*state, *_block_state(scores, values))

        total = jnp.zeros_like(queries, jnp.promote_types(q.dtype, jnp.float32))
        state = lax.fori_loop(start, stop, fold_keys, (total[..., :1] - jnp.inf, total[..., :1], total))
        return online_softmax.average(state).astype(q.dtype), online_softmax.log_normalizer(state)

    out, log_normalizer = map(_join, lax.map(fold_queries, _visits(mask)))
    return out, (q, k, v, mask, out, log_normalizer)


def _backward(scale: float, residuals: tuple, d_out: jax.Array) -> tuple:
    q, k, v, mask, out, log_normalizer = residuals
    block_q, block_k = _block_sizes(mask)
    dtype = log_normalizer.dtype
    delta = jnp.sum(out.astype(dtype) * d_out.astype(dtype), -1, keepdims=True)

    def fold_queries(shared: tuple, visit: tuple[jax.Array, ...]) -> tuple[tuple, jax.Array]:
        q_start, start, stop = visit
        queries, d_rows, normalizers, deltas = (_block(x, q_start, block_q) for x in (q, d_out, log_normalizer, delta))

        def fold_keys(index: jax.Array, gradients: tuple) -> tuple:
            dq, dk, dv, d_slopes = gradients
            k_start = index * block_k
            keys, values = (_block(x, k_start, block_k) for x in (k, v))
            weights = jnp.exp(_scores(queries, keys, mask, scale, q_start, k_start) - normalizers)
            d_scores = weights * (_product("bhqgd,bhkd->bhqgk", d_rows, values) - deltas)
            if d_slopes is not None:
                distance = mask.distance(*_positions(queries, keys, q_start, k_start)).astype(dtype)
                d_slopes -= jnp.sum(d_scores * distance, (2, 4)).reshape(d_slopes.shape).astype(d_slopes.dtype)
            return (
                dq + _product("bhqgk,bhkd->bhqgd", d_scores, keys),
                _add_to_block(dk, k_start, _product("bhqgk,bhqgd->bhkd", d_scores, queries)),
                _add_to_block(dv, k_start, _product("bhqgk,bhqgd->bhkd", weights, d_rows)),
                d_slopes,
            )

        dq, *rest = lax.fori_loop(start, stop, fold_keys, (jnp.zeros_like(queries, dtype), *shared))
        return tuple(rest), (scale * dq).astype(q.dtype)

    zeros = jnp.zeros_like(k, dtype), jnp.zeros_like(v, dtype), jax.tree.map(jnp.zeros_like, mask.slopes)
    (dk, dv, d_slopes), dq = lax.scan(fold_queries, zeros, _visits(mask))
    d_mask = dataclasses.replace(mask, row_ids=None, column_ids=None, slopes=d_slopes)
    return _join(dq), (scale * dk).astype(k.dtype), dv.astype(v.dtype), d_mask


_fold.defvjp(_forward, _backward)
