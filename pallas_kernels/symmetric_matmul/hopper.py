"""The Mosaic GPU kernel for Hopper: one of each pair of mirrored tiles is computed, and stored in both places.

Each block stays on its multiprocessor and works through its share of the tiles. One warpgroup loads operands into a
ring of slots. Two others take the tiles in turn, so that one multiplies while the other finishes and stores its tile.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.symmetric_matmul.reference import Polynomial

TILE = 128
STEP = 64  # of the contracted axis
SLOTS = 5
CONSUMERS = 2
MULTIPROCESSORS = 132

Ref = Any


@functools.partial(jax.jit, static_argnames=("polynomial", "transpose"))
def symmetric_matmul(a: jax.Array, b: jax.Array, polynomial: Polynomial, transpose: bool) -> jax.Array:
    """The product for stacks [batch, n, k], or [batch, k, n] if `transpose`."""
    constant, linear, quadratic = polynomial
    batch, size, depth = a.mT.shape if transpose else a.shape
    side, steps = size // TILE, depth // STEP
    tiles_per_matrix = side * (side + 1) // 2
    blocks = min(MULTIPROCESSORS, batch * tiles_per_matrix)

    def kernel(a_ref: Ref, b_ref: Ref, out_ref: Ref, *scratch: Ref) -> None:
        a_slots, b_slots, staging, loaded, released, addend_loaded = scratch
        block, warpgroup = lax.axis_index("block"), lax.axis_index("warpgroup")
        turns = lax.div(batch * tiles_per_matrix - block + blocks - 1, blocks)

        def locate(turn: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            """The matrix, row and column of a tile. Walking the wrapped diagonals meets each mirrored pair once."""
            index = block + turn * blocks
            matrix, tile = lax.div(index, tiles_per_matrix), lax.rem(index, tiles_per_matrix)
            diagonal, row = lax.div(tile, side), lax.rem(tile, side)
            return matrix, row * TILE, lax.rem(row + diagonal, side) * TILE

        def load(turn: jax.Array) -> None:
            matrix, row, column = locate(turn)

            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                count = turn * steps + step
                slot = lax.rem(count, SLOTS)
                pl.when(count >= SLOTS)(lambda: plgpu.barrier_wait(released.at[slot]))
                barrier = loaded.at[lax.rem(turn, CONSUMERS) * SLOTS + slot]
                for source, slots, start in ((a_ref, a_slots, row), (b_ref, b_slots, column)):
                    window = pl.ds(start, TILE), pl.ds(step * STEP, STEP)
                    window = window[::-1] if transpose else window
                    plgpu.copy_gmem_to_smem(source.at[matrix, *window], slots.at[slot], barrier)

        def multiply(turn: jax.Array, accumulator: Ref) -> jax.Array:
            def slot_of(step: jax.Array | int) -> jax.Array:
                return lax.rem(turn * steps + step, SLOTS)

            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                slot = slot_of(step)
                plgpu.barrier_wait(loaded.at[warpgroup * SLOTS + slot])
                left, right = a_slots.at[slot], b_slots.at[slot]
                plgpu.wgmma(accumulator, *((left.T, right) if transpose else (left, right.T)))
                plgpu.wgmma_wait(1)  # the step before has read its slot
                pl.when(step > 0)(lambda: plgpu.barrier_arrive(released.at[slot_of(step - 1)]))

            product = accumulator[...]
            plgpu.barrier_arrive(released.at[slot_of(steps - 1)])
            return product

        def compute(turn: jax.Array) -> None:
            matrix, row, column = locate(turn)
            rows, columns, own = pl.ds(row, TILE), pl.ds(column, TILE), staging.at[warpgroup]

            def store(destination: Ref) -> None:
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(own, destination)
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)

            if linear:
                plgpu.copy_gmem_to_smem(a_ref.at[matrix, rows, columns], own, addend_loaded.at[warpgroup])
            tile = quadratic * pl.run_scoped(functools.partial(multiply, turn), plgpu.ACC((TILE, TILE), jnp.float32))
            if linear:
                plgpu.barrier_wait(addend_loaded.at[warpgroup])
                tile += linear * own[...].astype(jnp.float32)
            if constant:
                i, j = (
                    plgpu.broadcasted_iota(jnp.int32, tile.shape, axis, layout=plgpu.Layout.WGMMA) for axis in (0, 1)
                )
                tile = jnp.where(row + i == column + j, tile + constant, tile)
            tile = tile.astype(a.dtype)
            own[...] = tile
            store(out_ref.at[matrix, rows, columns])

            @pl.when(row != column)
            def _mirror() -> None:
                own.T[...] = plgpu.layout_cast(tile, plgpu.Layout.WGMMA_TRANSPOSED)
                store(out_ref.at[matrix, columns, rows])

        @pl.when(warpgroup == CONSUMERS)
        def _producer() -> None:
            plgpu.set_max_registers(40, action="decrease")
            pl.loop(0, turns)(load)
            pl.loop(0, jnp.minimum(turns * steps, SLOTS))(lambda slot: plgpu.barrier_wait(released.at[slot]))

        @pl.when(warpgroup < CONSUMERS)
        def _consumer() -> None:
            plgpu.set_max_registers(232, action="increase")
            pl.loop(warpgroup, turns, step=CONSUMERS)(compute)
            plgpu.wait_smem_to_gmem(0)

    swizzled = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)
    slots = plgpu.SMEM((SLOTS, STEP, TILE) if transpose else (SLOTS, TILE, STEP), a.dtype, transforms=swizzled)
    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((batch, size, size), a.dtype),
        scratch_types=[
            slots,
            slots,
            plgpu.SMEM((CONSUMERS, TILE, TILE), a.dtype, transforms=swizzled),
            # A waiter must see every phase of a barrier, so each consumer has its own.
            plgpu.Barrier(num_arrivals=2, num_barriers=CONSUMERS * SLOTS),
            plgpu.Barrier(num_barriers=SLOTS),
            plgpu.Barrier(num_barriers=CONSUMERS),
        ],
        grid=(blocks,),
        grid_names=("block",),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        kernel_name="symmetric_matmul",
    )(a, b)
