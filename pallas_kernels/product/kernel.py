"""The kernel's two roles in `hopper_relay`'s frame.

Blocks work in pairs, one above the other, and each fetches half of the right operand for both.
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
from pallas_kernels.hopper_relay import CONSUMERS, Relay, barriers
from pallas_kernels.product.epilogue import Results, finish_tile, sum_on_the_side
from pallas_kernels.product.plan import PAIR, TILE_ROWS, Plan


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def launch(name: str, epilogue: Callable, plan: Plan, inputs: dict[str, Any], parts: Results) -> Results:
    def body(inputs: dict[str, Any], results: Results, **scratch: Any) -> None:
        refs, warpgroup = SimpleNamespace(**inputs, **scratch, results=results), lax.axis_index("warpgroup")
        relay = Relay(refs.loaded, refs.released, plan.steps)
        roles = functools.partial(_load, plan, relay, refs), functools.partial(_consume, plan, relay, refs, epilogue)
        relay.run(warpgroup, plan.turns() * refs.wanted[0], *roles, producer_registers=24)

    def run(results: Results) -> None:
        arrays, structure = jax.tree.flatten((inputs, results))
        operands, staged = inputs["right"].dtype, parts.matrices[0].dtype
        loaded, released = barriers(plan.slots, paired=True)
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
                "loaded": loaded,
                "released": released,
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


def _load(plan: Plan, relay: Relay, refs: SimpleNamespace, turn: jax.Array) -> None:
    """The producer's turn. The copy engine reads zeros past the edges of the arrays."""
    down, across = plan.tile(turn)
    rows, width = pl.ds(down * TILE_ROWS, TILE_ROWS), plan.columns * plan.groups

    def load(left: Ref, first: int, own_step: jax.Array) -> None:
        step = first + own_step
        slot, loaded = relay.reserve(turn, step)
        piece = left.at[rows, pl.ds(own_step * plan.step, plan.step)]
        plgpu.copy_gmem_to_smem(piece, refs.left_slots.untiled.at[slot], loaded)
        piece = refs.right.at[pl.ds(across * width, width), pl.ds(step * plan.step, plan.step)]
        plgpu.copy_gmem_to_smem(piece, refs.right_slots.untiled.at[slot], loaded, collective_axes="block")

    first = 0
    for left in refs.lefts:
        steps = pl.cdiv(left.shape[1], plan.step)
        pl.loop(0, steps)(functools.partial(load, left, first))
        first += steps


def _consume(plan: Plan, relay: Relay, refs: SimpleNamespace, epilogue: Callable, turn: jax.Array) -> None:
    """A consumer's turn."""

    def operands(slot: jax.Array) -> tuple[Ref, Ref]:
        return refs.left_slots.tiled.at[slot], refs.right_slots.tiled.at[slot].transpose((1, 0))

    shape = TILE_ROWS, plan.columns * plan.groups
    finish_tile(plan, refs, epilogue, turn, lambda: relay.multiply(turn, shape, operands))
    sum_on_the_side(plan, refs, turn)
