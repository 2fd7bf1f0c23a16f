"""A product as its callers describe it, and the arrays that the kernel needs for it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.hopper import CHUNK
from pallas_kernels.product.epilogue import Operands, Results
from pallas_kernels.product.fp8 import quantize
from pallas_kernels.product.kernel import launch
from pallas_kernels.product.plan import PAIR, TILE_ROWS, Plan

FP8_COLUMNS = 1536  # from here on, FP8 saves more time than rounding the left operand takes


@dataclasses.dataclass(frozen=True)
class Product:
    """`epilogue` of `left @ right.T` for each of `rights`, which are `[columns, depth]`.

    `left` is `lefts` side by side, all but the last a multiple of 64 wide. A single result may be cut into `widths`.
    Columns must be a multiple of 64, and of 384 for row reductions. There are at most two `matrices`, and then as many
    in the results, whose place in shared memory they take.
    """

    name: str
    epilogue: Callable[[Operands], Results]
    lefts: Sequence[jax.Array]
    rights: Sequence[jax.Array]
    matrices: Sequence[jax.Array] = ()
    per_row: Sequence[jax.Array] = ()
    per_column: Sequence[jax.Array] = ()
    widths: Sequence[int] = ()
    summed: Sequence[jax.Array] = ()  # matrices with as many rows, whose columns are summed while consumers wait
    fp8: bool = False  # whether both operands may be rounded to E4M3, each row with a scale of its own

    def compute(self) -> Results:
        return self.reduce(self.overwrite(self.allocate(), True))

    def allocate(self) -> Results:
        """Room for the matrices, and for each tile's part of the reductions."""
        plan, chunk = self._plan, jax.ShapeDtypeStruct((TILE_ROWS, CHUNK), jnp.float32)
        kinds: Any = self.rights, self.matrices, self.per_row, self.per_column
        operands: Any = ([chunk] * len(arrays) for arrays in kinds)
        by_row = (plan.across, plan.down * PAIR * TILE_ROWS), jnp.float32
        by_column = (plan.down * PAIR, plan.across * plan.columns), jnp.float32
        results = jax.eval_shape(self.epilogue, Operands(*operands))
        widths = self.widths or [len(self.rights[0])] * len(results.matrices)
        return Results(
            [lax.empty((len(self.lefts[0]), width), jnp.bfloat16) for width in widths],
            [lax.empty(*by_column) for _ in results.column_sums],
            [lax.empty(*by_row) for _ in results.row_sums],
            [lax.empty(*by_row) for _ in results.row_maxima],
            [lax.empty((plan.down * PAIR, x.shape[1]), jnp.float32) for x in self.summed],
        )

    def overwrite(self, parts: Results, wanted: Any) -> Results:
        """`parts` filled in, or as they are unless `wanted`. Unlike a conditional, this never waits for the host."""
        plan = self._plan
        lefts, rights, per_row, per_column = self.lefts, self.rights, self.per_row, self.per_column
        if plan.fp8:
            left, row_scales = quantize(lefts[0])
            rights, column_scales = zip(*map(quantize, rights), strict=True)
            lefts, per_row, per_column = [left], [row_scales, *per_row], [*column_scales, *per_column]
        chunks = jnp.stack([right.reshape(-1, plan.chunk, right.shape[1]) for right in rights], 1)
        inputs = {
            "wanted": jnp.asarray(wanted, jnp.int32).reshape(1),
            "lefts": list(lefts),
            "right": chunks.reshape(-1, chunks.shape[3]),
            "summed": list(self.summed),
            "matrices": list(self.matrices),
            "per_row": [_padded(x, plan.down * PAIR * TILE_ROWS) for x in per_row],
            "per_column": [_padded(x, plan.across * plan.columns) for x in per_column],
        }
        return launch(self.name, self.epilogue, plan, inputs, parts)

    def reduce(self, parts: Results) -> Results:
        rows, columns = parts.matrices[0].shape
        return Results(
            parts.matrices,
            [x.sum(0)[:columns] for x in parts.column_sums],
            [x.sum(0)[:rows] for x in parts.row_sums],
            [x.max(0)[:rows] for x in parts.row_maxima],
            [x.sum(0) for x in parts.side_sums],
        )

    @property
    def rounds(self) -> bool:
        """Whether the operands are in fact rounded to FP8."""
        columns, depth = self.rights[0].shape
        return self.fp8 and len(self.lefts) == 1 and len(self.rights) * columns >= FP8_COLUMNS and depth % 16 == 0

    @property
    def _plan(self) -> Plan:
        columns, depth = self.rights[0].shape
        return Plan.choose(len(self.lefts[0]), columns, depth, len(self.rights), len(self.widths) or 1, self.rounds)


def _padded(vector: jax.Array, size: int) -> jax.Array:
    return jnp.pad(vector.astype(jnp.float32), (0, size - len(vector)))
