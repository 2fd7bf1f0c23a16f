"""The fold in plain XLA operations, for any device and dtype.

Arrays are held as `[batch, key head, row, width]`. A block of queries has the rows of each member of a group in turn,
so the group shares one product with its keys. The backward pass recomputes each block's weights from the saved log-
normalizers, unless there is only one block.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import backends
from pallas_kernels.attention import online_softmax
from pallas_kernels.attention.mask import Mask, pad_to_blocks
from pallas_kernels.attention.ranges import block_ranges

BLOCK = 256  # where a mask may hide some blocks
SHORT = 512  # up to SHORT² scores are one block, whose weights are cheaper to keep than to recompute


class Blocks(NamedTuple):
    queries: int
    keys: int
    group: int
    scale: float


def attend(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, scale: float) -> jax.Array:
    (batch, _, key_heads, width), group = k.shape, q.shape[2] // k.shape[2]
    block_q, block_k = mask.rows, mask.columns
    if not (short := block_q * block_k <= SHORT**2):
        side = SHORT if mask.before is None and mask.after is None and mask.row_ids is None else BLOCK
        block_q = _even_size(mask.rows, side)
        block_k = _even_size(mask.columns, side**2 // block_q)
    split = pad_to_blocks(q, 1, block_q).reshape(batch, -1, block_q, key_heads, group, width)
    rows = lax.collapse(split.transpose(1, 0, 3, 4, 2, 5), 3, 5)  # [block, batch, key head, row, width]
    k, v = (pad_to_blocks(x, 1, block_k).swapaxes(1, 2) for x in (k, v))
    arguments = k, v, mask.padded(block_q, block_k), Blocks(block_q, block_k, group, scale)
    out = _one_block(rows[0], *arguments) if short else _fold(rows, *arguments)
    out = out.reshape(-1, batch, key_heads, group, block_q, width).transpose(1, 0, 4, 2, 3, 5)
    return out.reshape(batch, -1, *q.shape[2:])[:, : mask.rows]


def _even_size(length: int, most: int) -> int:
    """The size of the fewest equal blocks that cover `length`."""
    return -(-length // -(-length // most))


def _product(a: jax.Array, b: jax.Array, dtype: Any) -> jax.Array:
    """Round both to `dtype`, and accumulate in at least float32."""
    return jnp.matmul(a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.promote_types(dtype, jnp.float32))


def _block(x: jax.Array, index: Any, size: int, axis: int = 2) -> jax.Array:
    return lax.dynamic_slice_in_dim(x, index * size, size, axis, allow_negative_indices=False)


def _positions(blocks: Blocks, q_index: Any, k_index: Any) -> tuple[jax.Array, jax.Array]:
    row = q_index * blocks.queries + jnp.arange(blocks.group * blocks.queries) % blocks.queries
    return row[None, None, :, None], (k_index * blocks.keys + jnp.arange(blocks.keys))[None, None, None]


def _scores(q: jax.Array, k: jax.Array, mask: Mask, blocks: Blocks, q_index: Any, k_index: Any) -> jax.Array:
    """One block's scores, with -inf where hidden."""
    # Scaling q saves a pass over the scores, but in half precision it would add a visible rounding.
    early = q.dtype.itemsize > 2
    scores = _product(blocks.scale * q, k.mT, q.dtype) if early else blocks.scale * _product(q, k.mT, q.dtype)
    row, column = _positions(blocks, q_index, k_index)
    if mask.slopes is not None:
        slopes = mask.slopes.reshape(*q.shape[:2], blocks.group, 1).repeat(blocks.queries, 2)
        scores -= slopes * mask.distance(row, column).astype(scores.dtype)
    ids = []
    if mask.row_ids is not None and mask.column_ids is not None:
        ids.append(jnp.tile(_block(mask.row_ids, q_index, blocks.queries, 1), blocks.group)[:, None, :, None])
        ids.append(_block(mask.column_ids, k_index, blocks.keys, 1)[:, None, None])
    tests = mask.conditions(row, column, *ids)
    if mask.columns % blocks.keys:
        tests.append(column < mask.columns)
    return jnp.where(functools.reduce(jnp.logical_and, tests), scores, -jnp.inf) if tests else scores


def _block_gradients(
    d_scores: jax.Array,
    weights: jax.Array,
    d_out: jax.Array,
    q: jax.Array,
    k: jax.Array,
    mask: Mask,
    blocks: Blocks,
    *at: Any,
) -> tuple:
    """One block's part of the gradients of q, k, v and the slopes."""
    d_slopes = None
    if mask.slopes is not None:
        by_row = jnp.sum(d_scores * mask.distance(*_positions(blocks, *at)).astype(weights.dtype), -1)
        d_slopes = -by_row.reshape(*mask.slopes.shape, -1).sum(2)

    def by_key(scores: jax.Array, rows: jax.Array) -> jax.Array:
        """`scores.mT @ rows`, transposing as little as possible."""
        if not _few_keys(k):
            return _product(rows.mT, scores, q.dtype).mT
        # Before jax 0.12, a CPU is faster on a copy than on a transposed left operand.
        copy = backends.target() == "cpu" and jax.__version_info__ < (0, 12)
        return _product(lax.optimization_barrier(scores.mT) if copy else scores.mT, rows, q.dtype)

    dq, dk = _product(d_scores, k, q.dtype), by_key(d_scores, q)
    return blocks.scale * dq, blocks.scale * dk, by_key(weights, d_out), d_slopes


def _few_keys(k: jax.Array) -> bool:
    """Whether a pass over the scores costs less than one over the queries and one over the output."""
    return k.shape[2] <= 2 * k.shape[3]


def _cotangents(gradients: tuple, dtype: Any, mask: Mask) -> tuple:
    d_mask = dataclasses.replace(mask, row_ids=None, column_ids=None, slopes=gradients[3])
    return *(x.astype(dtype) for x in gradients[:3]), d_mask


def _one_block_forward(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, blocks: Blocks, saving: bool = True
) -> tuple[jax.Array, tuple]:
    _, mass, weights = online_softmax.block_state(_scores(q, k, mask, blocks, 0, 0), lambda weights: weights)
    share = 1 / jnp.maximum(mass, 0.5)  # The mass is 0, or at least 1.
    if saving and _few_keys(k):
        weights, share = weights * share, jnp.ones((), share.dtype)
    out = (_product(weights, v, q.dtype) * share).astype(q.dtype)
    return out, (weights, share, q, k, v, mask)


def _one_block_backward(blocks: Blocks, saved: tuple, d_out: jax.Array) -> tuple:
    weights, share, q, k, v, mask = saved
    d_weights = _product(d_out, v.mT, q.dtype)
    d_scores = weights * share * (d_weights - share * jnp.sum(weights * d_weights, -1, keepdims=True))
    return _cotangents(_block_gradients(d_scores, weights, d_out * share, q, k, mask, blocks, 0, 0), q.dtype, mask)


def _visits(mask: Mask, blocks: Blocks) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each block of queries: its index, and the blocks of keys that any example needs."""
    ranges = block_ranges(mask, blocks.queries, blocks.keys)
    return jnp.arange(ranges.shape[2]), ranges[..., 0].min((0, 1)), ranges[..., 1].max((0, 1))


def _fold_forward(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, blocks: Blocks) -> tuple[jax.Array, tuple]:
    def fold_queries(visit: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        q_index, start, stop, queries = visit

        def fold_keys(k_index: jax.Array, state: online_softmax.State) -> online_softmax.State:
            keys, values = (_block(x, k_index, blocks.keys) for x in (k, v))
            scores = _scores(queries, keys, mask, blocks, q_index, k_index)
            block = online_softmax.block_state(scores, lambda weights: _product(weights, values, q.dtype))
            return online_softmax.merge_softmax(*state, *block)

        total = jnp.zeros_like(queries, jnp.promote_types(q.dtype, jnp.float32))
        state = lax.fori_loop(start, stop, fold_keys, (total[..., :1] - jnp.inf, total[..., :1], total))
        return online_softmax.average(state).astype(q.dtype), online_softmax.log_normalizer(state)

    out, log_normalizer = lax.map(fold_queries, (*_visits(mask, blocks), q))
    return out, (q, k, v, mask, out, log_normalizer)


def _fold_backward(blocks: Blocks, saved: tuple, d_out: jax.Array) -> tuple:
    q, k, v, mask, out, log_normalizer = saved

    def add_to_block(x: jax.Array, index: jax.Array, update: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(x, _block(x, index, blocks.keys) + update, index * blocks.keys, 2)

    def fold_queries(shared: tuple, visit: tuple[jax.Array, ...]) -> tuple[tuple, jax.Array]:
        q_index, start, stop, queries, outs, d_rows, normalizers = visit
        delta = jnp.sum(outs.astype(normalizers.dtype) * d_rows.astype(normalizers.dtype), -1, keepdims=True)

        def fold_keys(k_index: jax.Array, sums: tuple) -> tuple:
            keys, values = (_block(x, k_index, blocks.keys) for x in (k, v))
            weights = jnp.exp(_scores(queries, keys, mask, blocks, q_index, k_index) - normalizers)
            d_scores = weights * (_product(d_rows, values.mT, q.dtype) - delta)
            dq, dk, dv, d_slopes = _block_gradients(
                d_scores, weights, d_rows, queries, keys, mask, blocks, q_index, k_index
            )
            d_slopes = jax.tree.map(jnp.add, sums[3], d_slopes)
            return sums[0] + dq, add_to_block(sums[1], k_index, dk), add_to_block(sums[2], k_index, dv), d_slopes

        dq, *rest = lax.fori_loop(start, stop, fold_keys, (jnp.zeros_like(queries, log_normalizer.dtype), *shared))
        return tuple(rest), dq.astype(q.dtype)

    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, log_normalizer.dtype), (k, v, mask.slopes))
    shared, dq = lax.scan(fold_queries, zeros, (*_visits(mask, blocks), q, out, d_out, log_normalizer))
    return _cotangents((dq, *shared), q.dtype, mask)


def _with_gradient(forward: Any, backward: Any, **primal: bool) -> Any:
    function = jax.custom_vjp(
        lambda q, k, v, mask, blocks: forward(q, k, v, mask, blocks, **primal)[0], nondiff_argnums=(4,)
    )
    function.defvjp(forward, backward)
    return function


_one_block = _with_gradient(_one_block_forward, _one_block_backward, saving=False)
_fold = _with_gradient(_fold_forward, _fold_backward)
