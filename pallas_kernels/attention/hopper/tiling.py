"""The block sizes of each kernel, from a table and two exceptions."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import hopper
from pallas_kernels.attention.mask import Mask
from pallas_kernels.hopper import ROWS, Tiles

# By head width: (consumers, columns of a block, blocks of columns in flight, blocks of rows held).
# Each fills most of the 227 KiB of shared memory, and keeps a consumer within 240 registers.
FORWARD = {32: (2, 128, 4, 2), 64: (2, 128, 4, 2), 128: (2, 128, 2, 2), 192: (2, 64, 3, 1), 256: (2, 64, 2, 1)}
DQ = {32: (2, 128, 4, 2), 64: (2, 128, 3, 2), 128: (2, 64, 3, 1), 192: (2, 64, 2, 1), 256: (1, 64, 2, 1)}
DKV = {32: (2, 128, 4, 2), 64: (2, 128, 3, 2), 128: (2, 64, 3, 1), 192: (2, 64, 2, 1), 256: (1, 64, 2, 1)}
DV = {192: (2, 64, 3, 1), 256: (2, 64, 2, 1)}  # wide heads, for which DKV serves dk alone
ONE_PASS = {64: (2, 128, 2, 1), 128: (2, 64, 2, 1)}


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How one kernel cuts up the scores, for heads padded to `width`."""

    width: int
    consumers: int
    block_columns: int
    stages: int  # blocks of columns in shared memory at once
    held: int  # blocks of rows in shared memory at once

    @property
    def block_rows(self) -> int:
        return self.consumers * ROWS

    @property
    def wide(self) -> bool:
        """Whether a consumer's registers hold only one total."""
        return self.width > 128

    @property
    def chunks(self) -> int:
        return -(-self.width // hopper.CHUNK)

    def held_tiles(self, dtype: Any) -> Tiles:
        return Tiles.allocate(self.held, self.block_rows, self.width, dtype)

    def streamed_tiles(self, dtype: Any) -> Tiles:
        """Products sum over the rows of these tiles, and can only do so 64 at a time."""
        return Tiles.allocate(self.stages, self.block_columns + -self.block_columns % 64, self.width, dtype)

    def result_tiles(self, dtype: Any, chunks: int) -> Tiles:
        return Tiles.allocate(self.consumers, ROWS, self.width, dtype, chunks)

    def row_statistics(self, q: jax.Array) -> jax.ShapeDtypeStruct:
        """One number for each query, `[batch, heads, length in whole blocks]`."""
        return jax.ShapeDtypeStruct((q.shape[0], q.shape[2], q.shape[1] + -q.shape[1] % self.block_rows), jnp.float32)


def padded_width(q: jax.Array) -> int:
    return min(width for width in FORWARD if width >= q.shape[3])


def choose_tiling(table: dict[int, tuple[int, int, int, int]], q: jax.Array, mask: Mask) -> Tiling:
    width = padded_width(q)
    consumers, columns, stages, held = table[width]
    short_documents = mask.row_ids is not None and mask.columns <= 2048 and width <= 64
    if columns == 128 and (short_documents or mask.columns <= 64):  # narrow blocks waste less
        columns, stages = 64, 2 * stages
    if mask.before is mask.after is mask.row_ids is None:  # equal blocks: 197 columns are 2 × 104, not 2 × 128
        blocks = -(-mask.columns // columns)
        columns = -(-mask.columns // (8 * blocks)) * 8
    return Tiling(width, consumers, columns, stages, held)
