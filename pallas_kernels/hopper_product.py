"""A matrix product for Hopper whose tiles pass through an elementwise function before they leave the registers.

A block stays on its multiprocessor and works through its share of the tiles, one in each turn. Its producer warpgroup
loads operands into a ring of slots. Two consumers alternate turns, so that one multiplies while the other runs the
epilogue. Blocks work in pairs, one above the other, and each fetches half of the right operand for both.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.hopper import CHUNK, Index, Ref
from pallas_kernels.hopper_fp8 import quantize

TILE_ROWS = 128
TILE_COLUMNS = 192, 128  # the wider is an eighth faster, unless more than that overhangs the product
PAIR = 2
L2_BYTES = 12 * 2**20  # of an operand that the L2 cache keeps while the other streams past it
FP8_COLUMNS = 1536  # from here on, FP8 saves more time than rounding the left operand takes
_CONSUMERS = 2


class Operands(NamedTuple):
    """What an epilogue receives: float32 arrays of one shape, for the same chunk of the product."""

    products: Sequence[jax.Array]
    matrices: Sequence[jax.Array] = ()
    per_row: Sequence[jax.Array] = ()
    per_column: Sequence[jax.Array] = ()


class Results(NamedTuple):
    """What an epilogue returns: arrays shaped like its operands, to be stored or reduced."""

    matrices: Sequence[jax.Array]
    column_sums: Sequence[jax.Array] = ()  # which must be zero where all operands are
    row_sums: Sequence[jax.Array] = ()
    row_maxima: Sequence[jax.Array] = ()
    side_sums: Sequence[jax.Array] = ()  # not from the epilogue: the column sums of `Product.summed`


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
            left, row_scales = quantize(jnp.concatenate(lefts, 1))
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
        return _launch(self.name, self.epilogue, plan, inputs, parts)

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
        return self._plan.fp8

    @property
    def _plan(self) -> "_Plan":
        rows, depth, groups = len(self.lefts[0]), self.rights[0].shape[1], len(self.rights)
        total, (wide, narrow) = groups * len(self.rights[0]), TILE_COLUMNS
        fp8 = self.fp8 and total >= FP8_COLUMNS and depth % 16 == 0
        columns = (wide if total + -total % wide <= 1.125 * (total + -total % narrow) else narrow) // groups
        step = 2 * CHUNK if fp8 else CHUNK
        down, across = pl.cdiv(rows, PAIR * TILE_ROWS), pl.cdiv(len(self.rights[0]), columns)
        band = 1 if 2 * total * depth <= L2_BYTES else max(1, L2_BYTES // (2 * PAIR * TILE_ROWS * depth))
        return _Plan(down, across, band, columns, groups, step, pl.cdiv(depth, step), len(self.widths) or 1, fp8)


@dataclasses.dataclass(frozen=True)
class _Plan:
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

    def slot(self, turn: jax.Array, step: Index) -> jax.Array:
        return hopper.divide(turn * self.steps + step, self.slots)[1]


def _restore(operands: Operands) -> Operands:
    """Apply the factors of `quantize`, which come first among the vectors."""
    products, matrices, (row_scales, *per_row), per_column = operands
    scaled = [x * row_scales * column_scales for x, column_scales in zip(products, per_column, strict=False)]
    return Operands(scaled, matrices, per_row, per_column[len(products) :])


def _padded(vector: jax.Array, size: int) -> jax.Array:
    return jnp.pad(vector.astype(jnp.float32), (0, size - len(vector)))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _launch(name: str, epilogue: Callable, plan: _Plan, inputs: dict[str, Any], parts: Results) -> Results:
    def body(inputs: dict[str, Any], results: Results, **scratch: Any) -> None:
        refs, warpgroup = SimpleNamespace(**inputs, **scratch, results=results), lax.axis_index("warpgroup")
        turns = plan.turns() * refs.wanted[0]

        def producer() -> None:
            plgpu.set_max_registers(24, action="decrease")
            pl.loop(0, turns)(functools.partial(_load, plan, refs))
            # A block must outlast its partner's arrivals on its barriers.
            pl.loop(0, jnp.minimum(turns * plan.steps, plan.slots))(lambda i: plgpu.barrier_wait(refs.released.at[i]))

        def consumer() -> None:
            plgpu.set_max_registers(240, action="increase")
            pl.loop(warpgroup, turns, step=_CONSUMERS)(functools.partial(_finish_tile, plan, refs, epilogue))
            plgpu.wait_smem_to_gmem(0)

        lax.cond(warpgroup == _CONSUMERS, producer, consumer)

    def run(results: Results) -> None:
        arrays, structure = jax.tree.flatten((inputs, results))
        operands, staged = inputs["right"].dtype, parts.matrices[0].dtype
        plgpu.kernel(
            lambda *arrays, **scratch: body(*jax.tree.unflatten(structure, arrays), **scratch),
            out_type=(),
            scratch_types={
                "left_slots": hopper.Tiles(hopper.with_untiled_view((plan.slots, TILE_ROWS, plan.step), operands)),
                "right_slots": hopper.Tiles(
                    hopper.with_untiled_view((plan.slots, plan.columns * plan.groups, plan.step), operands)
                ),
                "staging": hopper.Tiles(
                    hopper.with_untiled_view((_CONSUMERS, plan.staged, TILE_ROWS, plan.chunk), staged)
                ),
                "column_scratch": plgpu.SMEM((_CONSUMERS, 4 * CHUNK), jnp.float32),
                # One barrier for each consumer and slot, because a waiter must see every phase of its barrier.
                "loaded": plgpu.Barrier(num_arrivals=2, num_barriers=_CONSUMERS * plan.slots),
                "released": plgpu.ClusterBarrier(collective_axes=("block",), num_barriers=plan.slots),
                "fetched": plgpu.Barrier(num_barriers=_CONSUMERS * plan.staged),
            },
            grid=(plan.pairs,),
            grid_names=("pair",),
            cluster=(PAIR,),
            cluster_names=("block",),
            num_threads=_CONSUMERS + 1,
            thread_name="warpgroup",
            kernel_name=name,
            compiler_params=plgpu.CompilerParams(
                approx_math=True, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
            ),
        )(*arrays)

    return pl.run_state(run)(parts)


def _load(plan: _Plan, refs: SimpleNamespace, turn: jax.Array) -> None:
    """The producer's turn. The copy engine reads zeros past the edges of the arrays."""
    down, across = plan.tile(turn)
    rows, width = pl.ds(down * TILE_ROWS, TILE_ROWS), plan.columns * plan.groups

    def load(left: Ref, first: int, own_step: jax.Array) -> None:
        step = first + own_step
        slot = plan.slot(turn, step)
        loaded = refs.loaded.at[(turn & 1) * plan.slots + slot]
        pl.when(turn * plan.steps + step >= plan.slots)(lambda: plgpu.barrier_wait(refs.released.at[slot]))
        piece = left.at[rows, pl.ds(own_step * plan.step, plan.step)]
        plgpu.copy_gmem_to_smem(piece, refs.left_slots.untiled.at[slot], loaded)
        piece = refs.right.at[pl.ds(across * width, width), pl.ds(step * plan.step, plan.step)]
        plgpu.copy_gmem_to_smem(piece, refs.right_slots.untiled.at[slot], loaded, collective_axes="block")

    first = 0
    for left in refs.lefts:
        steps = pl.cdiv(left.shape[1], plan.step)
        pl.loop(0, steps)(functools.partial(load, left, first))
        first += steps


def _multiply(plan: _Plan, refs: SimpleNamespace, turn: jax.Array, accumulator: Ref) -> jax.Array:
    @pl.loop(0, plan.steps)
    def _(step: jax.Array) -> None:
        slot = plan.slot(turn, step)
        plgpu.barrier_wait(refs.loaded.at[(turn & 1) * plan.slots + slot])
        plgpu.wgmma(accumulator, refs.left_slots.tiled.at[slot], refs.right_slots.tiled.at[slot].transpose((1, 0)))
        plgpu.wgmma_wait(1)  # for the step before to have read its slot
        pl.when(step > 0)(lambda: plgpu.barrier_arrive(refs.released.at[plan.slot(turn, step - 1)]))

    product = accumulator[...]
    plgpu.barrier_arrive(refs.released.at[plan.slot(turn, plan.steps - 1)])
    return product


def _store(chunk: Ref, targets: Sequence[Ref], rows: pl.Slice, column: Index) -> None:
    """Start a copy into whichever of `targets`, side by side, has that column. None is written past its edges."""
    first, *others = targets

    def here() -> None:
        plgpu.copy_smem_to_gmem(chunk, first.at[rows, pl.ds(column, chunk.shape[1])])

    if others:
        lax.cond(column < first.shape[1], here, lambda: _store(chunk, others, rows, column - first.shape[1]))
    else:
        here()


def _finish_tile(plan: _Plan, refs: SimpleNamespace, epilogue: Callable, turn: jax.Array) -> None:
    """A consumer's turn. A piece is one chunk of one matrix, and pieces take the staging slots in rotation."""
    (down, across), consumer, shape = plan.tile(turn), turn & 1, (TILE_ROWS, plan.chunk)
    rows, chunks, count = (
        pl.ds(down * TILE_ROWS, TILE_ROWS),
        plan.columns // plan.chunk,
        len(refs.results.matrices) // plan.cuts,
    )

    def columns(chunk: int) -> pl.Slice:
        return pl.ds(across * plan.columns + chunk * plan.chunk, plan.chunk)

    def source(piece: int) -> Ref:
        return refs.matrices[piece % count].at[rows, columns(piece // count)]

    def fetch(piece: int) -> None:
        slot = piece % plan.staged
        plgpu.copy_gmem_to_smem(
            source(piece), refs.staging.untiled.at[consumer, slot], refs.fetched.at[consumer * plan.staged + slot]
        )

    def receive(piece: int) -> jax.Array:
        if piece >= plan.staged:
            plgpu.wait_smem_to_gmem(plan.staged - 1 - piece % count, wait_read_only=True)
            fetch(piece)
        plgpu.barrier_wait(refs.fetched.at[consumer * plan.staged + piece % plan.staged])
        return plgpu.load(refs.staging.tiled.at[consumer, piece % plan.staged], layout=plgpu.Layout.WGMMA)

    def send(piece: int, value: jax.Array) -> None:
        targets, slot = refs.results.matrices[piece % count :: count], piece % plan.staged
        if piece >= plan.staged and not refs.matrices:
            plgpu.wait_smem_to_gmem(plan.staged - 1, wait_read_only=True)
        refs.staging.tiled[consumer, slot] = value.astype(targets[0].dtype)
        plgpu.commit_smem()
        _store(refs.staging.untiled.at[consumer, slot], targets, rows, columns(piece // count).start)

    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    for piece in range(chunks * len(refs.matrices)):
        fetch(piece) if piece < plan.staged else plgpu.async_prefetch(source(piece))
    per_row = [hopper.load_rows(vector.at[rows]) for vector in refs.per_row]
    accumulator = plgpu.ACC((TILE_ROWS, plan.columns * plan.groups), jnp.float32)
    product = pl.run_scoped(functools.partial(_multiply, plan, refs, turn), accumulator)

    strips = []
    for chunk in range(chunks):
        starts = range(chunk * plan.groups * plan.chunk, (chunk + 1) * plan.groups * plan.chunk, plan.chunk)
        operands = Operands(
            [product[:, start : start + plan.chunk] for start in starts],
            [receive(chunk * count + index).astype(jnp.float32) for index in range(len(refs.matrices))],
            [hopper.per_row(vector, shape) for vector in per_row],
            [hopper.per_column(hopper.load_columns(vector.at[columns(chunk)]), shape) for vector in refs.per_column],
        )
        results = epilogue(_restore(operands) if plan.fp8 else operands)
        for index, value in enumerate(results.matrices):
            send(chunk * count + index, value)
        for value, target in zip(results.column_sums, refs.results.column_sums, strict=True):
            target[down, columns(chunk)] = hopper.sum_columns(value, refs.column_scratch.at[consumer])
        sums = [hopper.combine_strips(jnp.add, value, 8) for value in results.row_sums]
        strips.append((sums, [hopper.combine_strips(jnp.maximum, value, 8) for value in results.row_maxima]))

    for index, target in enumerate(refs.results.row_sums):
        target[across, rows] = functools.reduce(jnp.add, (sums[index] for sums, _ in strips)).sum(1)
    for index, target in enumerate(refs.results.row_maxima):
        target[across, rows] = functools.reduce(jnp.maximum, (maxima[index] for _, maxima in strips)).max(1)

    def sum_chunk(matrix: Ref, target: Ref, chunk: jax.Array) -> None:
        own, arrived = pl.ds(chunk * CHUNK, CHUNK), refs.fetched.at[consumer * plan.staged]
        plgpu.commit_smem()
        plgpu.copy_gmem_to_smem(matrix.at[rows, own], refs.staging.untiled.at[consumer, 0], arrived)
        plgpu.barrier_wait(arrived)
        value = plgpu.load(refs.staging.tiled.at[consumer, 0], layout=plgpu.Layout.WGMMA).astype(jnp.float32)
        target[down, own] = hopper.sum_columns(value, refs.column_scratch.at[consumer])

    for matrix, target in zip(refs.summed, refs.results.side_sums, strict=True):
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        pl.loop(across, matrix.shape[1] // CHUNK, step=plan.across)(functools.partial(sum_chunk, matrix, target))
