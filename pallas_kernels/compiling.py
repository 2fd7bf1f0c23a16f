"""Compiling a program's Hopper kernels on all cores. XLA takes them one after another, in about 0.7 s each."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import jax
from jax.extend.mlir import ir

_MOSAIC_GPU = "mosaic_gpu_v2"


@contextmanager
def compiling_kernels(lowered: jax.stages.Lowered, device: jax.Device | None = None) -> Iterator[None]:
    """Compile the program inside this, and XLA finds its kernels in Mosaic's cache, which lasts for the process.

    A kernel that does not compile raises when XLA reaches it.
    """
    pool = ThreadPoolExecutor(os.cpu_count())
    for kernel in reversed(kernels_of(lowered)):  # With few cores, this and XLA meet in the middle.
        pool.submit(compile_alone, kernel, device or jax.local_devices()[0])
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
