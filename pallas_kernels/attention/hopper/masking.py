"""A `Mask` applied to one consumer's block of scores, in registers.

Positions are formed for one strip of 8 columns, and each further strip adds a constant. Positions for the whole block
would be hoisted out of the loop and take dozens of registers.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.attention.hopper.jobs import Job, Refs, consumer_index
from pallas_kernels.attention.hopper.tiling import Tiling
from pallas_kernels.attention.mask import Mask
from pallas_kernels.hopper import ROWS, Index, Ref


def allocate_ids(mask: Mask, tiling: Tiling) -> dict[str, Any]:
    """Shared memory for the document ids that travel with each block of columns."""
    return {} if mask.column_ids is None else {"ids": plgpu.SMEM((tiling.stages, tiling.block_columns), jnp.int32)}


def load_ids(mask: Mask, refs: Refs, job: Job, block: Index, slot: Index, barrier: Ref) -> None:
    if mask.column_ids is not None:
        size = refs.ids.shape[1]
        plgpu.copy_gmem_to_smem(refs.column_ids.at[job.batch, pl.ds(block * size, size)], refs.ids.at[slot], barrier)


class Rows:
    """A consumer's 64 rows of a job, and what they see."""

    def __init__(self, mask: Mask, tiling: Tiling, refs: Refs, job: Job) -> None:
        self.mask, self.refs, self.job = mask, refs, job
        self.shape = (ROWS, tiling.block_columns)
        self.within_block = pl.ds(consumer_index() * ROWS, ROWS)
        self.first = job.row + consumer_index() * ROWS
        self.ids = None
        if mask.row_ids is not None:
            self.ids = hopper.load_rows(refs.row_ids.at[job.batch, pl.ds(self.first, ROWS)])

    def bias(self, block: jax.Array, head: jax.Array, scale: float) -> jax.Array:
        """What the accumulator of the unscaled scores starts from, so that ALiBi needs no addition of its own."""
        if self.mask.slopes is None:
            return hopper.full(self.shape, 0)
        slope = self.refs.slopes[self.job.batch, head] * (-1 / scale)
        ahead = self._ahead(block).astype(jnp.float32)
        if 0 in (self.mask.before, self.mask.after):  # visible columns lie on one side, where the bias is linear
            slope = slope if self.mask.before == 0 else -slope
            first = slope * ahead
            return self._by_strip(lambda start: first + slope * start)
        return self._by_strip(lambda start: slope * jnp.abs(ahead + start))

    def hide(self, scores: jax.Array, block: jax.Array, slot: jax.Array, *, surplus_rows: bool = False) -> jax.Array:
        """Set hidden scores to -inf. Each cut runs only on the blocks that its edge crosses.

        Rows past the end of the array are hidden only if `surplus_rows`; most kernels never store their results.
        """
        mask, columns = self.mask, self.shape[1]
        own = self.first + mask.offset - block * columns  # the first row's own column, within this block

        def cut(crossed: jax.Array, excess: Callable[[], jax.Array], keep: Callable[..., jax.Array]) -> jax.Array:
            def apply() -> jax.Array:
                past_edge = lax.optimization_barrier(excess())
                return self._by_strip(lambda at: jnp.where(keep(past_edge, -at), scores[:, at : at + 8], -jnp.inf))

            return lax.cond(crossed, apply, lambda: scores)

        if (before := mask.before) is not None:
            scores = cut(own + ROWS - 1 > before, lambda: self._ahead(block) + before, jnp.greater_equal)

        # Each edge on the right: whether it crosses this block, and how far the first strip lies past it.
        edges: list[tuple[jax.Array, Callable[[], jax.Array]]] = []
        if (after := mask.after) is not None:
            edges.append((own + after < columns - 1, lambda: self._ahead(block) - after))
        if self.ids is None and mask.columns % columns and mask.after != 0:
            last = mask.columns - 1 - block * columns
            edges.append((last < columns - 1, lambda: _strip(1) - last))
        if self.ids is None and mask.rows % (2 * ROWS) and surplus_rows:
            count = mask.rows - self.first
            edges.append((count < ROWS, lambda: jnp.where(_strip(0) < count, -columns, 1)))
        if edges:
            crossed = functools.reduce(jnp.logical_or, (crosses for crosses, _ in edges))
            scores = cut(crossed, lambda: functools.reduce(jnp.maximum, (past() for _, past in edges)), jnp.less_equal)

        if self.ids is None:
            return scores
        row_ids = self.ids

        def cut_documents() -> jax.Array:
            column_ids = hopper.per_column(hopper.load_columns(self.refs.ids.at[slot]), self.shape)
            return jnp.where(hopper.per_row(row_ids, self.shape) == column_ids, scores, -jnp.inf)

        return lax.cond((block < self.job.pure_start) | (block >= self.job.pure_stop), cut_documents, lambda: scores)

    def _ahead(self, block: jax.Array) -> jax.Array:
        """How far each column of the first strip lies after each row's own."""
        return _strip(1) - _strip(0) + (block * self.shape[1] - self.first - self.mask.offset)

    def _by_strip(self, strip: Callable[[int], jax.Array]) -> jax.Array:
        return jnp.concatenate([strip(start) for start in range(0, self.shape[1], 8)], axis=1)


def _strip(axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (ROWS, 8), axis, layout=plgpu.Layout.WGMMA)
