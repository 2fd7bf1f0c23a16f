"""The Mosaic GPU kernel for Hopper: each tile on or above the diagonal is computed, and stored with its mirror image.

It runs in `hopper_relay`'s frame.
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
from pallas_kernels.hopper import Ref
from pallas_kernels.hopper_relay import CONSUMERS, Relay, barriers

TILE = 128
STEP = 64  # along the contracted axis
SLOTS = 5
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


class Scratch(NamedTuple):
    a: Ref
    b: Ref
    loaded: Ref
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
        relay = Relay(scratch.loaded, scratch.released, plan.steps)

        def consume(turn: jax.Array) -> None:
            tile = plan.tile(turn, lax.axis_index("block"))
            value = _evaluate(relay, scratch, turn, tile, a, polynomial, transpose)
            _store(value.astype(out.dtype), tile, scratch.staging.at[warpgroup], out)

        produce = functools.partial(_load, plan, relay, scratch, a, b, transpose)
        relay.run(warpgroup, turns, produce, consume, producer_registers=40)

    slots = hopper.swizzled((SLOTS, STEP, TILE) if transpose else (SLOTS, TILE, STEP), a.dtype)
    loaded, released = barriers(SLOTS, paired=plan.cluster_size > 1)
    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((batch, size, size), a.dtype),
        scratch_types=Scratch(
            a=slots,
            b=slots,
            loaded=loaded,
            released=released,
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


def _load(plan: Plan, relay: Relay, scratch: Scratch, a: Ref, b: Ref, transpose: bool, turn: jax.Array) -> None:
    """Stream one tile's operands. Partners in the same row each fetch half of `a` for both."""
    block = lax.axis_index("block")
    tile, partner = plan.tile(turn, block), plan.tile(turn, 1 - block)

    @pl.loop(0, plan.steps)
    def _(step: jax.Array) -> None:
        slot, loaded = relay.reserve(turn, step)

        def copy(source: Ref, start: jax.Array, slots: Ref, among: str | None = None) -> None:
            window = pl.ds(start, TILE), pl.ds(step * STEP, STEP)
            piece = source.at[tile.matrix, *(window[::-1] if transpose else window)]
            plgpu.copy_gmem_to_smem(piece, slots.at[slot], loaded, collective_axes=among)

        copy_a = functools.partial(copy, a, tile.row, scratch.a)
        if plan.cluster_size == 1:
            copy_a()
        else:
            lax.cond((tile.matrix == partner.matrix) & (tile.row == partner.row), lambda: copy_a("block"), copy_a)
        copy(b, tile.column, scratch.b)


def _evaluate(
    relay: Relay, scratch: Scratch, turn: jax.Array, tile: Tile, a: Ref, polynomial: Ref, transpose: bool
) -> jax.Array:
    """One tile of the polynomial, in float32."""
    consumer = lax.axis_index("warpgroup")
    addend, addend_loaded = scratch.staging.at[consumer], scratch.addend_loaded.at[consumer]

    def operands(slot: jax.Array) -> tuple[Ref, Ref]:
        left, right = scratch.a.at[slot], scratch.b.at[slot]
        return (left.T, right) if transpose else (left, right.T)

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
    value = quadratic * relay.multiply(turn, (TILE, TILE), operands)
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
