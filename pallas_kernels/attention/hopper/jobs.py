"""The frame of every kernel: persistent blocks, each with one producer warpgroup and one or two consumers.

A job holds one block of rows of one head and streams blocks of columns past it. The producer picks the next job,
announces it, and copies its operands into shared memory. Each consumer multiplies 64 of the rows.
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
from pallas_kernels.attention.hopper.schedule import Schedule
from pallas_kernels.attention.hopper.tiling import Tiling
from pallas_kernels.attention.mask import Mask
from pallas_kernels.hopper import Index, Ref, Ring

Refs = SimpleNamespace  # a kernel's inputs, outputs, shared memory and accumulators, by name

_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 24, 240  # a thread; three warpgroups start with 168 each


class Job(NamedTuple):
    """One warpgroup's part of a job."""

    batch: jax.Array
    head: jax.Array
    row: jax.Array  # the first of the job's block
    turn: jax.Array  # jobs before this one, which is its step in the ring of held tiles
    step: jax.Array  # its first step in the rings of streamed tiles
    steps: jax.Array
    first: jax.Array  # block of columns
    direction: jax.Array
    pure_start: jax.Array  # the blocks that lie within the rows' document
    pure_stop: jax.Array

    def column_block(self, index: jax.Array) -> jax.Array:
        return self.first + index * self.direction


def consumer_index() -> jax.Array:
    return lax.axis_index("warpgroup")


@dataclasses.dataclass(frozen=True)
class Kernel:
    """The two roles of a kernel, and what they work with."""

    name: str
    produce: Callable[[Refs, Job], None]
    consume: Callable[[Refs, Job], None]
    tiling: Tiling
    shared: dict[str, Any]
    accumulators: dict[str, tuple[int, int]]
    streams: tuple[str, ...]  # the rings in `shared` that advance with the columns
    repeats: int = 1  # steps for each block of columns
    lockstep: bool = False  # see `Schedule`

    def __call__(
        self,
        mask: Mask,
        ranges: jax.Array,
        heads: int,
        inputs: dict[str, Any],
        outputs: dict[str, jax.ShapeDtypeStruct],
        sums: dict[str, jax.ShapeDtypeStruct] | None = None,
    ) -> dict[str, jax.Array]:
        """Run every job, and return the `outputs` and the `sums`, which start from zero.

        `ranges` is from `block_ranges`, with one entry for each consumer's rows.
        """
        consumers = self.tiling.consumers
        schedule = Schedule(mask, inputs["q"].shape[0] * heads, -(-mask.rows // self.tiling.block_rows), self.lockstep)
        mask = mask.padded(self.tiling.block_rows, self.tiling.block_columns)
        extras = {"ranges": ranges, "slopes": mask.slopes, "row_ids": mask.row_ids, "column_ids": mask.column_ids}
        inputs = {key: value for key, value in (inputs | extras).items() if value is not None}
        sums = (sums or {}) | ({"tickets": jax.ShapeDtypeStruct((1,), jnp.int32)} if schedule.ticketed else {})

        def body(*arrays: Ref, **scratch: Any) -> None:
            named = dict(zip([*inputs, *sums, *outputs], arrays, strict=True)) | scratch
            rings = [ref for ref in scratch.values() if isinstance(ref, Ring)]

            def producer() -> None:
                if consumers > 1:
                    plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
                self._produce_all(Refs(**named), schedule, heads)
                for ring in rings:
                    ring.close()

            def consumer() -> None:
                if consumers > 1:
                    plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
                for ring in rings:
                    ring.open()
                registers = {key: plgpu.ACC(shape, jnp.float32) for key, shape in self.accumulators.items()}
                pl.run_scoped(lambda **own: self._consume_all(Refs(**named, **own)), **registers)

            lax.cond(consumer_index() == consumers, producer, consumer)

        # Four slots for announcements, and one for the ticket.
        mail: dict[str, Any] = {
            "mailbox": plgpu.SMEM((5, consumers, 12), jnp.int32),
            "mail_ring": Ring.allocate(4, 1, consumers),
        }
        kernel = plgpu.kernel(
            body,
            out_type=tuple(outputs.values()),
            scratch_types=self.shared | mail,
            grid=(schedule.grid,),
            grid_names=("worker",),
            num_threads=consumers + 1,
            thread_name="warpgroup",
            kernel_name=self.name,
            compiler_params=plgpu.CompilerParams(
                approx_math=True, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
            ),
        )

        def run(results: dict[str, Ref]) -> None:
            for name, value in zip(outputs, kernel(*inputs.values(), *(results[name] for name in sums)), strict=True):
                results[name][...] = value

        # Unlike `jax.new_ref`, this leaves no effect in the caller's program. XLA drops the zeros that are overwritten.
        return pl.run_state(run)({name: jnp.zeros(x.shape, x.dtype) for name, x in (sums | outputs).items()})

    def _produce_all(self, refs: Refs, schedule: Schedule, heads: int) -> None:
        consumers = self.tiling.consumers

        def announce(turn: jax.Array, messages: Sequence[Sequence[jax.Array]]) -> None:
            slot, barrier = refs.mail_ring.reserve(turn)
            for consumer, fields in enumerate(messages):
                for position, field in enumerate(fields):
                    refs.mailbox[slot, consumer, position] = field
            plgpu.barrier_arrive(barrier)

        def one_job(carry: tuple) -> tuple:
            index, turn, step = carry
            flat_head, block, backwards = schedule.locate(index)
            batch, head = hopper.divide(flat_head, heads)
            batches, ranged_heads, entries, _ = refs.ranges.shape
            table = refs.ranges.at[batch if batches > 1 else 0, head if ranged_heads > 1 else 0]
            ranges = [
                [table[jnp.minimum(block * consumers + c, entries - 1), i] for i in range(4)] for c in range(consumers)
            ]
            start = functools.reduce(jnp.minimum, (own[0] for own in ranges))
            stop = functools.reduce(jnp.maximum, (own[1] for own in ranges))
            row, next_step = block * self.tiling.block_rows, step + (stop - start) * self.repeats

            def part(own_start: jax.Array, own_stop: jax.Array, *pure: jax.Array) -> Job:
                skipped = jnp.where(backwards == 1, stop - own_stop, own_start - start) * self.repeats
                first = jnp.where(backwards == 1, own_stop - 1, own_start)
                steps = (own_stop - own_start) * self.repeats
                return Job(batch, head, row, turn, step + skipped, steps, first, 1 - 2 * backwards, *pure)

            announce(turn, [(*part(*own), next_step) for own in ranges])
            self.produce(refs, part(start, stop, start, stop))
            if schedule.ticketed:
                index = schedule.grid + hopper.take_ticket(refs.tickets, refs.mailbox.at[4, 0])
            else:
                index = schedule.after(index)
            return index, turn + 1, next_step

        carry = schedule.first(lax.axis_index("worker")), jnp.int32(0), jnp.int32(0)
        _, turn, _ = lax.while_loop(lambda carry: carry[0] < schedule.jobs, one_job, carry)
        announce(turn, [[jnp.int32(-1)]] * consumers)

    def _consume_all(self, refs: Refs) -> None:
        def listen(turn: Index) -> jax.Array:
            """The next job's example, or -1 when none is left."""
            return refs.mailbox[refs.mail_ring.receive(turn), consumer_index(), 0]

        def pass_on(step: jax.Array, _: None) -> None:
            """Let go of a block that only the other consumer needs."""
            for name in self.streams:
                getattr(refs, name).receive(step)
                getattr(refs, name).release(step)

        def one_job(carry: tuple) -> tuple:
            _, turn, step = carry
            message = refs.mailbox.at[refs.mail_ring.slot(turn), consumer_index()]
            job = Job(*(message[position] for position in range(len(Job._fields))))
            lax.fori_loop(step, job.step, pass_on, None)
            self.consume(refs, job)
            next_step = message[len(Job._fields)]  # read late, to spare a register
            refs.mail_ring.release(turn)
            lax.fori_loop(job.step + job.steps, next_step, pass_on, None)
            return listen(turn + 1), turn + 1, next_step

        zero = jnp.int32(0)
        _, turn, _ = lax.while_loop(lambda carry: carry[0] >= 0, one_job, (listen(zero), zero, zero))
        refs.mail_ring.release(turn)
        plgpu.wait_smem_to_gmem(0)
