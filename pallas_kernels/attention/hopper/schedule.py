"""The order of a kernel's jobs. A job is one block of rows of one head."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import hopper
from pallas_kernels.attention.mask import Mask


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How the multiprocessors share out `heads` × `blocks` jobs, where `heads` counts those of every example.

    Jobs of equal length are dealt out in turn. For uneven ones, each multiprocessor draws a ticket for its next job.
    Causal jobs that should run in lockstep are made equal by pairing long with short, if the pairs fill the GPU evenly.
    """

    mask: Mask
    heads: int
    blocks: int
    lockstep: bool  # whether the jobs move so much data that they must share it through the L2 cache

    @property
    def uneven(self) -> bool:
        mask = self.mask
        return self.blocks > 1 and not (mask.before is mask.after is mask.row_ids is mask.slopes is None)

    @property
    def paired(self) -> bool:
        mask, waves = self.mask, self.heads * self.blocks / 2 / hopper.MULTIPROCESSORS
        triangular = {mask.before, mask.after} == {0, None} and mask.row_ids is mask.slopes is None
        return self.lockstep and triangular and self.blocks % 2 == 0 and waves > 0.93 * -(-waves // 1)

    @property
    def jobs(self) -> int:
        return self.heads * self.blocks

    @property
    def grid(self) -> int:
        return min(self.jobs // (1 + self.paired), hopper.MULTIPROCESSORS)

    @property
    def ticketed(self) -> bool:
        return self.uneven and not self.paired and self.jobs > self.grid

    def first(self, worker: jax.Array) -> jax.Array:
        return worker * (1 + self.paired)

    def after(self, index: jax.Array) -> jax.Array:
        """A worker's next job, when there are no tickets."""
        return index + (1 + (index & 1) * (2 * self.grid - 2) if self.paired else self.grid)

    def locate(self, index: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """A job's head and block, and whether it walks its columns backwards.

        The jobs of a head start from the columns that they all need, and the second of a pair ends there. Those that
        run together then read the same columns at about the same time, from the L2 cache.
        """
        longest_last = self.mask.after == 0
        if self.paired:
            head, pair, second = lax.div(index, self.blocks), lax.rem(index, self.blocks) >> 1, index & 1
            rank = jnp.where(second == 1, self.blocks - 1 - pair, pair)
        else:
            # Long jobs go first, so that the last ones end together; but only within two waves' worth of heads.
            most = -(-2 * self.grid // self.blocks) if self.uneven else 1
            section = max(size for size in range(1, most + 1) if self.heads % size == 0)
            head = lax.div(index, section * self.blocks) * section + lax.rem(index, section)
            rank, second = lax.rem(lax.div(index, section), self.blocks), jnp.int32(0)
        return (head, self.blocks - 1 - rank, second) if longest_last else (head, rank, 1 - second)
