"""The frame of Hopper kernels that work row by row. Rows go straight into registers, so they are read once.

A block is one warpgroup that takes every so-manyth group of rows. Each thread keeps the same columns throughout.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import fragmented_array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.backends import WARP_WIDTH, group_height
from pallas_kernels.hopper import Ref


@dataclasses.dataclass(frozen=True)
class Rows:
    """An array `[count, width]` in groups: rows that take a warp each, or one wide row for all four warps."""

    count: int
    width: int
    per_multiprocessor: int

    @property
    def wide(self) -> bool:
        return self.width > WARP_WIDTH

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.width,) if self.wide else (group_height(self.width), self.width)

    @property
    def groups(self) -> int:
        return self.count if self.wide else self.count // self.shape[0]

    @property
    def blocks(self) -> int:
        return min(self.groups, self.per_multiprocessor * hopper.MULTIPROCESSORS)

    @property
    def layout(self) -> Any:
        run = 4 if self.width % (512 if self.wide else 128) == 0 else 2
        if self.wide:
            return plgpu.Layout.WG_STRIDED(self.shape, run)
        tiling = fragmented_array.Tiling(((4, 32 * run), (run,)))
        return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)

    def fold(self, step: Callable[[Any, Any], Any], carry: Any) -> Any:
        def turn(index: jax.Array, carry: Any) -> Any:
            # Products go from the first row to the last, so that the L2 cache holds what this meets first and last.
            group = self.groups - 1 - index * self.blocks - lax.axis_index("block")
            return step(group if self.wide else pl.ds(group * self.shape[0], self.shape[0]), carry)

        turns = hopper.divide(self.groups + self.blocks - 1 - lax.axis_index("block"), self.blocks)[0]
        return lax.fori_loop(0, turns, turn, carry)

    def load(self, source: Ref) -> jax.Array:
        """A group of rows, or a vector with a value for each feature."""
        repeated = source.shape != self.shape
        x = plgpu.load(source, layout=self.layout.reduce(0) if repeated else self.layout, optimized=False)
        return hopper.per_column(x.astype(jnp.float32), self.shape) if repeated else x.astype(jnp.float32)

    def along(self, values: jax.Array) -> jax.Array:
        """One value for each row of a group, repeated along it."""
        return values if self.wide else hopper.per_row(values, self.shape)

    def launch(self, name: str, kernel: Callable[..., None], results: Any, **inputs: jax.Array | None) -> Any:
        given = {name: x for name, x in inputs.items() if x is not None}
        return plgpu.kernel(
            lambda *refs: kernel(*refs[len(given) :], **dict(zip(given, refs, strict=False))),
            out_type=results,
            grid=(self.blocks,),
            grid_names=("block",),
            kernel_name=name,
            compiler_params=plgpu.CompilerParams(approx_math=True, unsafe_no_auto_barriers=True),
        )(*given.values())
