"""Running Hopper kernels on a CPU, in Mosaic GPU's interpreter, with stand-ins for what it lacks."""

import contextlib
from unittest import mock

import jax
from jax._src.pallas.mosaic_gpu import core
from jax._src.state import primitives
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import assume_target, hopper, partitioning

AVAILABLE = jax.__version_info__ >= (0, 12, 1)


def take_ticket(counter, mailbox):
    ticket = counter[0]
    counter[0] = ticket + 1
    return ticket


def store_or_add(source, target, reduction_op=None, copy=plgpu.copy_smem_to_gmem):
    if reduction_op is None:
        copy(source, target)
    else:
        target[...] += source[...]


def set_accumulator(aval, accumulator, index, value):
    primitives.ref_set(accumulator, index, value)


@contextlib.contextmanager
def interpreted(detect_races=True):
    """One multiprocessor takes every job, since the stand-ins for atomic operations would race between several."""
    with (
        assume_target("hopper"),
        mock.patch.object(hopper, "MULTIPROCESSORS", 1),
        mock.patch.object(hopper, "with_untiled_view", hopper.swizzled),
        mock.patch.multiple(hopper.Tiles, tiled=hopper.Tiles.views, untiled=hopper.Tiles.views),
        mock.patch.object(hopper, "take_ticket", take_ticket),
        mock.patch.object(hopper, "sum_columns", lambda x, scratch: x.sum(0)),
        mock.patch.object(partitioning, "_may_be_split", lambda x: False),
        mock.patch.object(plgpu, "async_prefetch", lambda source: None),
        mock.patch.object(plgpu, "copy_smem_to_gmem", store_or_add),
        mock.patch.object(core.WGMMAAbstractAccumulatorRef, "_setitem", set_accumulator),
        plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=detect_races)),
    ):
        yield
