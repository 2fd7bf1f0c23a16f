"""Shortening the wait for Hopper kernels. XLA compiles them one after another, in about 0.7 s each."""

import functools
import os
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import jax
from jax.extend.mlir import ir

from pallas_kernels import backends

_MOSAIC_GPU = "mosaic_gpu_v2"
FEW_TOKENS = 256  # In a pass over so few, kernels save next to nothing, however often it is repeated.


def kernels_unless(brief: bool) -> AbstractContextManager[None]:
    """Kernels take seconds to lower, even from a warm cache, and a `brief` job does not repay that."""
    return backends.use_references() if brief and backends.target() == "hopper" else nullcontext()


def on_all_cores(jitted: Any) -> Callable[..., Any]:
    """`jitted`, with `compiling_kernels` around its first call, and again for each new value of a keyword `sizes`."""
    seen = set()

    @functools.wraps(jitted, updated=())
    def call(*arguments: Any, sizes: Hashable = None, **options: Any) -> Any:
        with nullcontext() if sizes in seen else compiling_kernels(jitted.lower(*arguments, **options)):
            seen.add(sizes)
            return jitted(*arguments, **options)  # which reuses the lowering

    return call


@contextmanager
def compiling_kernels(lowered: jax.stages.Lowered) -> Iterator[None]:
    """Compile the program inside this, and XLA finds its kernels in Mosaic's cache, which lasts for the process.

    A kernel that does not compile raises when XLA reaches it.
    """
    pool = ThreadPoolExecutor(os.cpu_count())
    for kernel in reversed(kernels_of(lowered)):  # With few cores, this and XLA meet in the middle.
        pool.submit(compile_alone, kernel, jax.local_devices()[0])
    try:
        yield
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # The persistent cache may have had the whole program.


def kernels_of(lowered: jax.stages.Lowered) -> list[dict[str, Any]]:
    """The attributes of the call to each distinct kernel, which hold its code."""
    kernels = {}

    def visit(operation: Any) -> ir.WalkResult:
        if operation.name == "stablehlo.custom_call" and operation.attributes["call_target_name"].value == _MOSAIC_GPU:
            kernel = {
                each.name: each.attr.value_bytes if isinstance(each.attr, ir.StringAttr) else each.attr.value
                for each in operation.attributes["mhlo.backend_config"]
            }
            kernels[kernel["kernel_hash"]] = kernel
        return ir.WalkResult.ADVANCE

    module: Any = lowered.compiler_ir()
    module.operation.walk(visit)
    return list(kernels.values())


def compile_alone(kernel: dict[str, Any], device: jax.Device) -> None:
    """As a program that is never run, and so needs no operands."""
    call = jax.ffi.ffi_call(_MOSAIC_GPU, jax.ShapeDtypeStruct((1,), "int32"))
    jax.jit(lambda: call(**kernel), out_shardings=jax.sharding.SingleDeviceSharding(device)).lower().compile()
