"""The tiles of a product, and the order in which the multiprocessors take them."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import hopper
from pallas_kernels.hopper import CHUNK

TILE_ROWS = 128
TILE_COLUMNS = 192, 128  # the wider is an eighth faster, unless more than that overhangs the product
PAIR = 2
L2_BYTES = 12 * 2**20  # of an operand that the L2 cache keeps while the other streams past it


@dataclasses.dataclass(frozen=True)
class Plan:
    """How the tiles are dealt to pairs of blocks."""

    down: int  # pairs of tiles
    across: int
    band: int  # pairs down a column that are done before the next column
    columns: int  # of a tile, for each of the `groups` of products
    groups: int
    step: int  # along the contracted axis
    steps: int
    cuts: int  # arrays that each resulting matrix is cut into
    fp8: bool

    @classmethod
    def choose(cls, rows: int, columns: int, depth: int, groups: int, cuts: int, fp8: bool) -> Self:
        total, (wide, narrow), step = groups * columns, TILE_COLUMNS, 2 * CHUNK if fp8 else CHUNK
        width = (wide if total + -total % wide <= 1.125 * (total + -total % narrow) else narrow) // groups
        band = 1 if 2 * total * depth <= L2_BYTES else max(1, L2_BYTES // (2 * PAIR * TILE_ROWS * depth))
        down, across = pl.cdiv(rows, PAIR * TILE_ROWS), pl.cdiv(columns, width)
        return cls(down, across, band, width, groups, step, pl.cdiv(depth, step), cuts, fp8)

    @property
    def pairs(self) -> int:
        return max(1, min(hopper.MULTIPROCESSORS // PAIR, self.down * self.across))

    @property
    def chunk(self) -> int:
        """Columns that the epilogue takes at a time."""
        return CHUNK // self.groups

    @property
    def staged(self) -> int:
        """Chunks of results that a consumer can have on their way out."""
        return 2 * self.groups

    @property
    def slots(self) -> int:
        return 160 * 1024 // ((TILE_ROWS + self.columns * self.groups) * 128)

    def turns(self) -> jax.Array:
        return hopper.divide(self.down * self.across + self.pairs - 1 - lax.axis_index("pair"), self.pairs)[0]

    def tile(self, turn: jax.Array) -> tuple[jax.Array, jax.Array]:
        band, place = hopper.divide(turn * self.pairs + lax.axis_index("pair"), self.band * self.across)
        height = jnp.minimum(self.band, self.down - band * self.band)
        return (band * self.band + lax.rem(place, height)) * PAIR + lax.axis_index("block"), lax.div(place, height)
