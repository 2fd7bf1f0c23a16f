"""The Mosaic GPU kernel for Hopper: each tile on or above the diagonal is computed, and stored with its mirror image.

A block stays on its multiprocessor and works through its share of the tiles, one in each turn. Its producer warpgroup
loads operands into a ring of slots. Two consumers alternate turns, so that one multiplies while the other stores.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.hopper import Index, Ref

TILE = 128
STEP = 64  # along the contracted axis
SLOTS = 5
CONSUMERS = 2
PAIR_FROM = 1024  # At this size L2 is the limit, and pairs of blocks gain more by sharing loads than they lose waiting.


class Tile(NamedTuple):
    matrix: jax.Array
    row: jax.Array
    column: jax.Array
    exists: jax.Array  # false for the partner of an odd last tile, which repeats it and stores nothing


@dataclass(frozen=True)
class Plan:
    """How the tiles are dealt to clusters of blocks."""

    batch: int
    side: int  # in tiles
    steps: int
    cluster_size: int

    @property
    def tiles(self) -> int:
        return self.batch * self.side * (self.side + 1) // 2

    @property
    def clusters(self) -> int:
        return min(hopper.MULTIPROCESSORS // self.cluster_size, pl.cdiv(self.tiles, self.cluster_size))

    def turns(self) -> jax.Array:
        left = pl.cdiv(self.tiles, self.cluster_size) - lax.axis_index("cluster")
        return hopper.divide(left + self.clusters - 1, self.clusters)[0]

    def tile(self, turn: jax.Array, block: jax.Array) -> Tile:
        """The triangle is folded: its first and last rows hold side + 1 tiles together, as do the next two."""
        wanted = (turn * self.clusters + lax.axis_index("cluster")) * self.cluster_size + block
        matrix, index = hopper.divide(jnp.minimum(wanted, self.tiles - 1), self.tiles // self.batch)
        fold, place = hopper.divide(index, self.side + 1)
        upper = place < self.side - fold
        row, column = lax.select(upper, fold, self.side - 1 - fold), lax.select(upper, fold + place, place - 1)
        return Tile(matrix, row * TILE, column * TILE, wanted < self.tiles)

    def slot(self, turn: jax.Array, step: Index) -> jax.Array:
        return hopper.divide(turn * self.steps + step, SLOTS)[1]


class Scratch(NamedTuple):
    a: Ref
    b: Ref
    loaded: Ref  # one barrier for each consumer and slot, because a waiter must see every phase of its barrier
    released: Ref
    staging: Ref  # each consumer's addend, and then its result
    addend_loaded: Ref


@functools.partial(jax.jit, static_argnames="transpose")
def symmetric_matmul(a: jax.Array, b: jax.Array, polynomial: jax.Array, transpose: bool) -> jax.Array:
    """The product for stacks [batch, n, k], or [batch, k, n] if `transpose`.

    The coefficients are an operand, so that one compiled kernel serves every polynomial.
    """
    batch, size, depth = a.mT.shape if transpose else a.shape
    plan = Plan(batch, size // TILE, depth // STEP, cluster_size=2 if size >= PAIR_FROM else 1)

    def kernel(a: Ref, b: Ref, polynomial: Ref, out: Ref, *refs: Ref) -> None:
        scratch, warpgroup, turns = Scratch(*refs), lax.axis_index("warpgroup"), plan.turns()

        @pl.when(warpgroup == CONSUMERS)
        def _producer() -> None:
            plgpu.set_max_registers(40, action="decrease")
            pl.loop(0, turns)(lambda turn: _load(plan, scratch, turn, a, b, transpose))
            # A block must outlast its partner's arrivals on its barriers.
            pl.loop(0, jnp.minimum(turns * plan.steps, SLOTS))(lambda i: plgpu.barrier_wait(scratch.released.at[i]))

        @pl.when(warpgroup < CONSUMERS)
        def _consumer() -> None:
            plgpu.set_max_registers(232, action="increase")

            @pl.loop(warpgroup, turns, step=CONSUMERS)
            def _(turn: jax.Array) -> None:
                tile = plan.tile(turn, lax.axis_index("block"))
                value = _evaluate(plan, scratch, turn, tile, a, polynomial, transpose)
                _store(value.astype(out.dtype), tile, scratch.staging.at[warpgroup], out)

            plgpu.wait_smem_to_gmem(0)

    slots = hopper.swizzled((SLOTS, STEP, TILE) if transpose else (SLOTS, TILE, STEP), a.dtype)
    cluster_barrier = plgpu.ClusterBarrier(collective_axes=("block",), num_barriers=SLOTS)
    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((batch, size, size), a.dtype),
        scratch_types=Scratch(
            a=slots,
            b=slots,
            loaded=plgpu.Barrier(num_arrivals=2, num_barriers=CONSUMERS * SLOTS),
            released=cluster_barrier if plan.cluster_size > 1 else plgpu.Barrier(num_barriers=SLOTS),
            staging=hopper.swizzled((CONSUMERS, TILE, TILE), a.dtype),
            addend_loaded=plgpu.Barrier(num_barriers=CONSUMERS),
        ),
        grid=(plan.clusters,),
        grid_names=("cluster",),
        cluster=(plan.cluster_size,),
        cluster_names=("block",),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        kernel_name="symmetric_matmul",
    )(a, b, polynomial)


def _load(plan: Plan, scratch: Scratch, turn: jax.Array, a: Ref, b: Ref, transpose: bool) -> None:
    """Stream one tile's operands. Partners in the same row each fetch half of `a` for both."""
    block = lax.axis_index("block")
    tile, partner = plan.tile(turn, block), plan.tile(turn, 1 - block)

    @pl.loop(0, plan.steps)
    def _(step: jax.Array) -> None:
        slot = plan.slot(turn, step)
        loaded = scratch.loaded.at[lax.rem(turn, CONSUMERS) * SLOTS + slot]

        def copy(source: Ref, start: jax.Array, slots: Ref, among: str | None = None) -> None:
            window = pl.ds(start, TILE), pl.ds(step * STEP, STEP)
            piece = source.at[tile.matrix, *(window[::-1] if transpose else window)]
            plgpu.copy_gmem_to_smem(piece, slots.at[slot], loaded, collective_axes=among)

        pl.when(turn * plan.steps + step >= SLOTS)(lambda: plgpu.barrier_wait(scratch.released.at[slot]))
        copy_a = functools.partial(copy, a, tile.row, scratch.a)
        if plan.cluster_size == 1:
            copy_a()
        else:
            lax.cond((tile.matrix == partner.matrix) & (tile.row == partner.row), lambda: copy_a("block"), copy_a)
        copy(b, tile.column, scratch.b)


def _evaluate(
    plan: Plan, scratch: Scratch, turn: jax.Array, tile: Tile, a: Ref, polynomial: Ref, transpose: bool
) -> jax.Array:
    """One tile of the polynomial, in float32."""
    consumer = lax.axis_index("warpgroup")
    addend, addend_loaded = scratch.staging.at[consumer], scratch.addend_loaded.at[consumer]

    def multiply(accumulator: Ref) -> jax.Array:
        @pl.loop(0, plan.steps)
        def _(step: jax.Array) -> None:
            slot = plan.slot(turn, step)
            plgpu.barrier_wait(scratch.loaded.at[consumer * SLOTS + slot])
            left, right = scratch.a.at[slot], scratch.b.at[slot]
            plgpu.wgmma(accumulator, *((left.T, right) if transpose else (left, right.T)))
            plgpu.wgmma_wait(1)  # for the step before to have read its slot
            pl.when(step > 0)(lambda: plgpu.barrier_arrive(scratch.released.at[plan.slot(turn, step - 1)]))

        product = accumulator[...]
        plgpu.barrier_arrive(scratch.released.at[plan.slot(turn, plan.steps - 1)])
        return product

    def load_addend() -> None:
        plgpu.copy_gmem_to_smem(_window(a, tile.matrix, tile.row, tile.column), addend, addend_loaded)

    def add_linear(value: jax.Array) -> jax.Array:
        plgpu.barrier_wait(addend_loaded)
        return value + linear * addend[...].astype(jnp.float32)

    def add_constant(value: jax.Array) -> jax.Array:
        i, j = (plgpu.broadcasted_iota(jnp.int32, value.shape, axis, layout=plgpu.Layout.WGMMA) for axis in (0, 1))
        return jnp.where(i == j, value + constant, value)

    constant, linear, quadratic = (polynomial[power] for power in range(3))
    square = a.shape[1] == a.shape[2]
    if square:
        pl.when(linear != 0)(load_addend)
    value = quadratic * pl.run_scoped(multiply, plgpu.ACC((TILE, TILE), jnp.float32))
    if square:
        value = lax.cond(linear != 0, add_linear, lambda value: value, value)
    return lax.cond(tile.row == tile.column, add_constant, lambda value: value, value)


def _store(value: jax.Array, tile: Tile, staging: Ref, out: Ref) -> None:
    def send(row: jax.Array, column: jax.Array) -> None:
        plgpu.commit_smem()
        pl.when(tile.exists)(lambda: plgpu.copy_smem_to_gmem(staging, _window(out, tile.matrix, row, column)))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    staging[...] = value
    send(tile.row, tile.column)

    @pl.when(tile.row != tile.column)
    def _mirror() -> None:
        staging.T[...] = plgpu.layout_cast(value, plgpu.Layout.WGMMA_TRANSPOSED)
        send(tile.column, tile.row)


def _window(matrices: Ref, matrix: jax.Array, row: jax.Array, column: jax.Array) -> Ref:
    return matrices.at[matrix, pl.ds(row, TILE), pl.ds(column, TILE)]
