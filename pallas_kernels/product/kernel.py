"""The kernel's two roles.

A block stays on its multiprocessor and works through its share of the tiles, one in each turn. Its producer warpgroup
loads operands into a ring of slots. Two consumers alternate turns, so that one multiplies while the other runs the
epilogue. Blocks work in pairs, one above the other, and each fetches half of the right operand for both.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.hopper import CHUNK, Ref
from pallas_kernels.product.epilogue import Results, finish_tile, sum_on_the_side
from pallas_kernels.product.plan import CONSUMERS, PAIR, TILE_ROWS, Plan


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def launch(name: str, epilogue: Callable, plan: Plan, inputs: dict[str, Any], parts: Results) -> Results:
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
            pl.loop(warpgroup, turns, step=CONSUMERS)(functools.partial(_consume, plan, refs, epilogue))
            plgpu.wait_smem_to_gmem(0)

        lax.cond(warpgroup == CONSUMERS, producer, consumer)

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
                    hopper.with_untiled_view((CONSUMERS, plan.staged, TILE_ROWS, plan.chunk), staged)
                ),
                "column_scratch": plgpu.SMEM((CONSUMERS, 4 * CHUNK), jnp.float32),
                # One barrier for each consumer and slot, because a waiter must see every phase of its barrier.
                "loaded": plgpu.Barrier(num_arrivals=2, num_barriers=CONSUMERS * plan.slots),
                "released": plgpu.ClusterBarrier(collective_axes=("block",), num_barriers=plan.slots),
                "fetched": plgpu.Barrier(num_barriers=CONSUMERS * plan.staged),
            },
            grid=(plan.pairs,),
            grid_names=("pair",),
            cluster=(PAIR,),
            cluster_names=("block",),
            num_threads=CONSUMERS + 1,
            thread_name="warpgroup",
            kernel_name=name,
            compiler_params=plgpu.CompilerParams(
                approx_math=True, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
            ),
        )(*arrays)

    return pl.run_state(run)(parts)


def _load(plan: Plan, refs: SimpleNamespace, turn: jax.Array) -> None:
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


def _consume(plan: Plan, refs: SimpleNamespace, epilogue: Callable, turn: jax.Array) -> None:
    """A consumer's turn."""
    accumulator = plgpu.ACC((TILE_ROWS, plan.columns * plan.groups), jnp.float32)
    multiply = functools.partial(_multiply, plan, refs, turn)
    finish_tile(plan, refs, epilogue, turn, lambda: pl.run_scoped(multiply, accumulator))
    sum_on_the_side(plan, refs, turn)


def _multiply(plan: Plan, refs: SimpleNamespace, turn: jax.Array, accumulator: Ref) -> jax.Array:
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
