"""Which blocks of scores a fold must visit, and which of those lie within one document."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention.mask import Mask

# Odd multipliers whose top five product bits hash a document id into one bit of each signature word.
_HASHES = np.array([0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2F], np.uint32)


def block_ranges(mask: Mask, block_rows: int, block_columns: int, reach: jax.Array | None = None) -> jax.Array:
    """`(start, stop, pure_start, pure_stop)` for each block of rows, shaped `[batch or 1, heads or 1, blocks, 4]`.

    Blocks of columns outside `[start, stop)` are hidden, and that range is never empty. Within
    `[pure_start, pure_stop)`, every row and column is of one document. `reach`, from `alibi_reach`, also hides far
    blocks. Without documents or a reach, the result is a constant.
    """
    count = -(-mask.columns // block_columns)
    first_row = np.arange(0, mask.rows, block_rows)[None, None]
    first, last = first_row + mask.offset, np.minimum(first_row + block_rows, mask.rows) - 1 + mask.offset
    everything = mask.rows + mask.columns
    before: Any = everything if mask.before is None else mask.before
    after: Any = everything if mask.after is None else mask.after
    if reach is not None:
        reach = jnp.where(reach < everything, reach + 1, everything).astype(jnp.int32)[..., None]
        before, after = jnp.minimum(before, reach), jnp.minimum(after, reach)
    start, stop = (first - before) // block_columns, (last + after) // block_columns + 1

    pure: list[Any] = [0, count]
    if mask.row_ids is not None:
        low, high, *pure = _document_ranges(mask.padded(block_rows, block_columns), block_rows, block_columns)
        start, stop = jnp.maximum(start, low), jnp.minimum(stop, high)
    xp = np if isinstance(start, np.ndarray) else jnp
    start = xp.clip(start, 0, count - 1)
    return jnp.asarray(xp.stack(xp.broadcast_arrays(start, xp.clip(stop, start + 1, count), *pure), -1), jnp.int32)


def alibi_reach(q: jax.Array, k: jax.Array, slopes: jax.Array, scale: float) -> jax.Array:
    """The distance, for each `[batch, head]`, past which all keys together weigh under 2⁻²⁴ of a query's own key.

    Scores lie within ±scale·|q|·|k|, and the biases past a distance sum as a geometric series on either side.
    """
    q_norm, k_norm = (jnp.sqrt(jnp.square(x.astype(jnp.float32)).sum(-1).max(1)) for x in (q, k))
    spread = 2 * scale * q_norm * jnp.repeat(k_norm, q.shape[2] // k.shape[2], axis=1)
    reach = (spread + 25 * math.log(2) - jnp.log(-jnp.expm1(-slopes))) / slopes
    return jnp.where(slopes > 0, reach, jnp.inf)


def _document_ranges(mask: Mask, block_rows: int, block_columns: int) -> tuple[jax.Array, ...]:
    """Two blocks can share a document only if their spans of ids overlap and so do their hashed signatures.

    The first test is exact for sorted ids, and the second nearly so for any ids with few documents to a block.
    """
    assert mask.row_ids is not None and mask.column_ids is not None
    row_low, row_high, row_pure, *row_words = (x[:, :, None] for x in _summarise(mask.row_ids, block_rows))
    low, high, pure, *words = (x[:, None, :] for x in _summarise(mask.column_ids, block_columns))
    shared = (row_low <= high) & (low <= row_high)
    for row_word, word in zip(row_words, words, strict=True):
        shared &= row_word & word != 0
    same = row_pure & pure & (row_low == low)

    index = jax.lax.broadcasted_iota(jnp.int32, shared.shape, 2)
    start, pure_start = (jnp.where(x, index, shared.shape[2]).min(2) for x in (shared, same))
    stop, pure_stop = (jnp.where(x, index + 1, 0).max(2) for x in (shared, same))
    unbroken = same.sum(2) == pure_stop - pure_start
    return tuple(bound[:, None] for bound in (start, stop, pure_start, jnp.where(unbroken, pure_stop, 0)))


def _summarise(ids: jax.Array, block: int) -> tuple[jax.Array, ...]:
    """For each block: the least and greatest document id, whether it is all one document, and its signature."""
    ids = ids.reshape(ids.shape[0], -1, block)
    low, high = jnp.where(ids >= 0, ids, np.iinfo(np.int32).max).min(2), ids.max(2)
    bits = (jnp.where(ids >= 0, np.uint32(1) << (ids.astype(jnp.uint32) * factor >> 27), 0) for factor in _HASHES)
    return low, high, (ids.min(2) == high) & (high >= 0), *(jnp.bitwise_or.reduce(x, axis=2) for x in bits)
