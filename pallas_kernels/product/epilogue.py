"""What a consumer does with a tile besides multiplying: fetch addends, run the epilogue, store and reduce."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.hopper import CHUNK, Index, Ref
from pallas_kernels.product.plan import TILE_ROWS, Plan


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


def finish_tile(
    plan: Plan, refs: SimpleNamespace, epilogue: Callable, turn: jax.Array, multiply: Callable[[], jax.Array]
) -> None:
    """A piece is one chunk of one matrix, and pieces take the staging slots in rotation."""
    (down, across), consumer, shape = plan.tile(turn), turn & 1, (TILE_ROWS, plan.chunk)
    rows = pl.ds(down * TILE_ROWS, TILE_ROWS)
    chunks, count = plan.columns // plan.chunk, len(refs.results.matrices) // plan.cuts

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
    product = multiply()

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


def sum_on_the_side(plan: Plan, refs: SimpleNamespace, turn: jax.Array) -> None:
    """The tiles of a row share out the columns of each of `refs.summed`."""
    (down, across), consumer = plan.tile(turn), turn & 1
    rows = pl.ds(down * TILE_ROWS, TILE_ROWS)

    def sum_chunk(matrix: Ref, target: Ref, chunk: jax.Array) -> None:
        own, arrived = pl.ds(chunk * CHUNK, CHUNK), refs.fetched.at[consumer * plan.staged]
        plgpu.copy_gmem_to_smem(matrix.at[rows, own], refs.staging.untiled.at[consumer, 0], arrived)
        plgpu.barrier_wait(arrived)
        value = plgpu.load(refs.staging.tiled.at[consumer, 0], layout=plgpu.Layout.WGMMA).astype(jnp.float32)
        plgpu.commit_smem()  # orders this read before the copy engine's next write, here or in the next turn
        target[down, own] = hopper.sum_columns(value, refs.column_scratch.at[consumer])

    for matrix, target in zip(refs.summed, refs.results.side_sums, strict=True):
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        pl.loop(across, matrix.shape[1] // CHUNK, step=plan.across)(functools.partial(sum_chunk, matrix, target))


def _restore(operands: Operands) -> Operands:
    """Apply the factors of `quantize`, which come first among the vectors."""
    products, matrices, (row_scales, *per_row), per_column = operands
    scaled = [x * row_scales * column_scales for x, column_scales in zip(products, per_column, strict=False)]
    return Operands(scaled, matrices, per_row, per_column[len(products) :])


def _store(chunk: Ref, targets: Sequence[Ref], rows: pl.Slice, column: Index) -> None:
    """Start a copy into whichever of `targets`, side by side, has that column. None is written past its edges."""
    first, *others = targets

    def here() -> None:
        plgpu.copy_smem_to_gmem(chunk, first.at[rows, pl.ds(column, chunk.shape[1])])

    if others:
        lax.cond(column < first.shape[1], here, lambda: _store(chunk, others, rows, column - first.shape[1]))
    else:
        here()
