"""Building blocks of warp-specialised Mosaic GPU kernels for Hopper: rings of slots, and tiles in shared memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any  # a Pallas reference, or the description that `scratch_types` allocates one from
Index = jax.Array | int

ROWS = 64  # of the product that one warpgroup computes
CHUNK = 64  # columns of 16 bits in the widest swizzle
MULTIPROCESSORS = 132  # the most that a Hopper GPU has; on a smaller one, surplus blocks wait their turn


def divide(x: Index, divisor: int) -> tuple[jax.Array, jax.Array]:
    """`divmod` for an `x` that is not negative, which takes fewer instructions than the signed one."""
    unsigned, by = jnp.asarray(x).astype(jnp.uint32), jnp.uint32(divisor)
    return lax.div(unsigned, by).astype(jnp.int32), lax.rem(unsigned, by).astype(jnp.int32)


def swizzled(shape: tuple[int, ...], dtype: Any) -> Ref:
    """Shared memory in the layout that the tensor cores read."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = min(128, shape[-1] * itemsize)
    layout = plgpu.TilingTransform((8, swizzle // itemsize)), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=layout)


class Ring(NamedTuple):
    """The barriers of some slots that a producer fills and consumers empty, in order. A step counts uses."""

    filled: Ref
    emptied: Ref

    @classmethod
    def allocate(cls, slots: int, writes: int, consumers: int) -> Self:
        """`writes` is how many copies or arrivals fill one slot."""
        return cls(*(plgpu.Barrier(num_arrivals=count, num_barriers=slots) for count in (writes, consumers)))

    def slot(self, step: Index) -> jax.Array:
        return divide(step, self.filled.shape[0])[1]

    def reserve(self, step: Index) -> tuple[jax.Array, Ref]:
        """Producer: wait for the slot to be empty. Returns it with the barrier that its writes arrive on."""
        slot = self.slot(step)
        plgpu.barrier_wait(self.emptied.at[slot])
        plgpu.commit_smem()  # orders the consumers' ordinary reads before the copy engine's writes
        return slot, self.filled.at[slot]

    def receive(self, step: Index) -> jax.Array:
        """Consumer: wait for the slot to be full."""
        slot = self.slot(step)
        plgpu.barrier_wait(self.filled.at[slot])
        return slot

    def release(self, step: Index) -> None:
        plgpu.barrier_arrive(self.emptied.at[self.slot(step)])

    def open(self) -> None:
        """Consumer, first of all: declare every slot empty."""
        for slot in range(self.filled.shape[0]):
            plgpu.barrier_arrive(self.emptied.at[slot])

    def close(self) -> None:
        """Producer, last of all: leave no barrier completed but unobserved."""
        for slot in range(self.filled.shape[0]):
            plgpu.barrier_wait(self.emptied.at[slot])


def with_untiled_view(shape: tuple[int, ...], dtype: Any) -> Ref:
    """Swizzled shared memory one swizzle wide, as the tensor cores see it and as plain rows: the bytes are the same."""
    tiled = swizzled(shape, dtype)
    union = getattr(pl, "RefUnion", None) or plgpu.RefUnion  # its place before jax 0.12.2
    return union(tiled, plgpu.SMEM(shape, dtype, transforms=tiled.transforms[1:]))


class Tiles(NamedTuple):
    """Slots for `[rows, width]` pieces of a `[batch, length, heads, width]` array, in chunks of up to 64 columns.

    Mosaic copies into a tiled layout only from arrays that its tiles divide. Copying through an untiled view serves
    any length and width: the copy engine reads zeros past the edges of the array, and writes nothing there.
    """

    views: Ref

    @classmethod
    def allocate(cls, slots: int, rows: int, width: int, dtype: Any, chunks: int | None = None) -> Self:
        """`chunks` is how many a slot holds, if not just the whole width."""
        chunk = min(width, CHUNK)
        return cls(with_untiled_view((slots, chunks or width // chunk, rows, chunk), dtype))

    @property
    def tiled(self) -> Ref:
        return self.views[0]

    @property
    def untiled(self) -> Ref:
        return self.views[1]

    def chunks(self, slot: Index, rows: pl.Slice | slice = slice(None)) -> list[Ref]:
        return [self.tiled.at[slot, index, rows] for index in range(self.tiled.shape[1])]

    def load(self, source: Ref, batch: Index, row: Index, head: Index, slot: Index, barrier: Ref) -> None:
        """Start one copy for each chunk."""
        _, chunks, rows, chunk = self.tiled.shape
        for index in range(chunks):
            piece = source.at[batch, pl.ds(row, rows), head, _columns(source, index * chunk, chunk, batch)]
            plgpu.copy_gmem_to_smem(piece, self.untiled.at[slot, index], barrier)

    def store(self, slot: Index, batch: Index, row: Index, head: Index, *results: tuple[jax.Array, Ref]) -> None:
        """Write each `(registers, target)` through this warpgroup's own slot, as many chunks at a time as it holds."""
        _, chunks, rows, chunk = self.tiled.shape
        pieces = [(value, target, start) for value, target in results for start in range(0, value.shape[1], chunk)]
        for first in range(0, len(pieces), chunks):
            staged = list(enumerate(pieces[first : first + chunks]))
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            for index, (value, target, start) in staged:
                self.tiled[slot, index] = value[:, start : start + chunk].astype(target.dtype)
            plgpu.commit_smem()
            for index, (_, target, start) in staged:
                piece = target.at[batch, pl.ds(row, rows), head, _columns(target, start, chunk, batch)]
                plgpu.copy_smem_to_gmem(self.untiled.at[slot, index], piece)


def _columns(array: Ref, start: int, size: int, traced: Index) -> pl.Slice:
    """Pallas refuses a constant slice that overhangs the array, so such a slice gets a traced start."""
    return pl.ds(start + 0 * traced if start + size > array.shape[-1] else start, size)


def multiply_transposed(accumulator: Ref, left: Sequence[Ref], right: Sequence[Ref]) -> None:
    """Start `accumulator += left @ right.T`, as one asynchronous product for each chunk of columns.

    Rows of `right` past the accumulator's width are left out.
    `left` stays in shared memory: ptxas 13.0 can overwrite a register operand that a loop uses again.
    """
    for a, b in zip(left, right, strict=True):
        plgpu.wgmma(accumulator, a, b.at[: accumulator.shape[1]].transpose((1, 0)))


def multiply(accumulator: Ref, left: jax.Array, right: Sequence[Ref]) -> None:
    """Start `accumulator += left @ right`, as one asynchronous product for each chunk of `right`'s columns.

    A `left` with fewer columns than `right` has rows is extended with zeros.
    """
    if missing := right[0].shape[0] - left.shape[1]:
        left = jnp.concatenate([left, full((ROWS, missing), 0).astype(left.dtype)], axis=1)
    for index, b in enumerate(right):
        columns = slice(index * b.shape[1], (index + 1) * b.shape[1])
        plgpu.wgmma(accumulator if len(right) == 1 else accumulator.at[:, columns], left, b)


def full(shape: tuple[int, int], value: float) -> jax.Array:
    """A constant in the layout of an accumulator."""
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), plgpu.Layout.WGMMA)


def per_row(vector: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return lax.broadcast_in_dim(vector, shape, (0,))


def per_column(vector: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return lax.broadcast_in_dim(vector, shape, (1,))


def load_rows(source: Ref) -> jax.Array:
    """One value for each row of an accumulator."""
    return plgpu.load(source, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)


def load_columns(source: Ref) -> jax.Array:
    """One value for each column of an accumulator."""
    return plgpu.load(source, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)


def store_narrow(target: Ref, value: jax.Array) -> None:
    """Write to global memory in pieces of any size. From jax 0.12, an assignment refuses those under a sector."""
    if hasattr(plgpu, "store"):
        plgpu.store(target, value, optimized=False)
    else:
        target[...] = value


def take_ticket(counter: Ref, mailbox: Ref) -> jax.Array:
    """Add one to a counter in global memory and give the whole warpgroup its old value, through `mailbox`.

    Pallas's own atomics return nothing, so this one drops to Mosaic's builder.
    """
    from jax.experimental.mosaic import gpu as mgpu
    from jax.experimental.mosaic.gpu import utils
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import llvm, memref

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
    def increment(_: Any, counter: Any, mailbox: Any) -> None:
        mgpu.warpgroup_barrier()
        with mgpu.single_thread(mgpu.ThreadSubset.WARPGROUP):
            one = mgpu.c(1, ir.IntegerType.get_signless(32))
            old = llvm.atomicrmw(
                llvm.AtomicBinOp.add, utils.memref_ptr(counter), one, llvm.AtomicOrdering.monotonic, syncscope="device"
            )
            memref.store(old, mailbox, [mgpu.c(0, ir.IndexType.get())])
        mgpu.warpgroup_barrier()

    increment(counter, mailbox)
    return mailbox[0]


def sum_columns(x: jax.Array, scratch: Ref) -> jax.Array:
    """`x.sum(0)` through a warpgroup's own `scratch` of four rows. Pallas's sum shares one between all warpgroups."""
    layout = plgpu.Layout.WGMMA
    result = plgpu.ShapeDtypeStruct(x.shape[1:], x.dtype, layout.reduce(0))
    total = plgpu.inline_mgpu(arg_types=(layout, plgpu.RefType()), return_type=result)
    return total(lambda _, x, scratch: x.reduce("add", 0, scratch))(x, scratch)


def combine_strips(operation: Callable[..., jax.Array], x: jax.Array, width: int) -> jax.Array:
    """Reduce `x` to `width` columns within each thread. Unlike a row reduction, this has independent chains."""
    return functools.reduce(operation, (x[:, start : start + width] for start in range(0, x.shape[1], width)))


def unhoisted(slot: Index, step: jax.Array) -> jax.Array:
    """`slot`, seeming to depend on the loop's step.

    The compiler would otherwise compute the tensor cores' descriptors of that slot before the loop, and spend
    dozens of registers on keeping them.
    """
    return slot + (step >> 30)
