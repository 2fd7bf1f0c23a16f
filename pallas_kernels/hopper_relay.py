"""The frame of Hopper's product kernels.

A block stays on its multiprocessor and works through its share of the tiles, one in each turn. Its producer warpgroup
loads operands into a ring of slots, one in each step along the contracted axis. Two consumers alternate turns, so that
one multiplies while the other finishes its tile.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.hopper import Index, Ref

CONSUMERS = 2
REGISTERS = 504  # of one thread from each of the three warpgroups together


def barriers(slots: int, paired: bool) -> tuple[Ref, Ref]:
    """`Relay`'s `loaded` and `released`. Blocks that are `paired` along the axis "block" fill each other's slots."""
    loaded = plgpu.Barrier(num_arrivals=2, num_barriers=CONSUMERS * slots)
    if paired:
        return loaded, plgpu.ClusterBarrier(collective_axes=("block",), num_barriers=slots)
    return loaded, plgpu.Barrier(num_barriers=slots)


@dataclasses.dataclass(frozen=True)
class Relay:
    loaded: Ref  # one barrier for each consumer and slot, because a waiter must see every phase of its barrier
    released: Ref
    steps: int

    @property
    def slots(self) -> int:
        return self.released.shape[0]

    def run(
        self,
        warpgroup: jax.Array,
        turns: jax.Array,
        produce: Callable[[jax.Array], None],
        consume: Callable[[jax.Array], None],
        producer_registers: int,
    ) -> None:
        """Take this warpgroup's turns."""

        def producer() -> None:
            plgpu.set_max_registers(producer_registers, action="decrease")
            pl.loop(0, turns)(produce)
            # A block must outlast its partner's arrivals on its barriers.
            pl.loop(0, jnp.minimum(turns * self.steps, self.slots))(lambda i: plgpu.barrier_wait(self.released.at[i]))

        def consumer() -> None:
            plgpu.set_max_registers((REGISTERS - producer_registers) // CONSUMERS, action="increase")
            pl.loop(warpgroup, turns, step=CONSUMERS)(consume)
            plgpu.wait_smem_to_gmem(0)

        lax.cond(warpgroup == CONSUMERS, producer, consumer)

    def reserve(self, turn: jax.Array, step: Index) -> tuple[jax.Array, Ref]:
        """Producer: wait for the slot to be empty. Returns it with the barrier that its two copies arrive on."""
        slot = self._slot(turn, step)
        loaded = self._loaded(turn, slot)
        pl.when(turn * self.steps + step >= self.slots)(lambda: plgpu.barrier_wait(self.released.at[slot]))
        return slot, loaded

    def multiply(
        self, turn: jax.Array, shape: tuple[int, int], operands: Callable[[jax.Array], tuple[Ref, Ref]]
    ) -> jax.Array:
        """Consumer: one tile's product in float32, from the two `operands` in each slot."""

        def accumulate(total: Ref) -> jax.Array:
            @pl.loop(0, self.steps)
            def _(step: jax.Array) -> None:
                slot = self._slot(turn, step)
                plgpu.barrier_wait(self._loaded(turn, slot))
                plgpu.wgmma(total, *operands(slot))
                plgpu.wgmma_wait(1)  # for the step before to have read its slot
                pl.when(step > 0)(lambda: plgpu.barrier_arrive(self.released.at[self._slot(turn, step - 1)]))

            product = total[...]
            plgpu.barrier_arrive(self.released.at[self._slot(turn, self.steps - 1)])
            return product

        return pl.run_scoped(accumulate, plgpu.ACC(shape, jnp.float32))

    def _slot(self, turn: jax.Array, step: Index) -> jax.Array:
        return hopper.divide(turn * self.steps + step, self.slots)[1]

    def _loaded(self, turn: jax.Array, slot: jax.Array) -> Ref:
        return self.loaded.at[(turn & 1) * self.slots + slot]
