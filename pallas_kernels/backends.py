"""The choice of a backend, shared by every operation."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, get_args

import jax

Target = Literal["hopper", "gpu", "tpu", "cpu"]

FUSE_FROM = (
    2**22
)  # elements of an input. Smaller ones stay in the L2 cache, and a kernel would not repay its compiling.
WARP_WIDTH = 1024  # the widest row that the registers of one warp hold, with its gradients
# For jit's `compiler_options`. On a GPU, XLA spends most of its time trying Triton kernels, which gain nothing on
# cuBLAS and its own in a transformer, except in decoding. Other devices ignore these.
WITHOUT_TRITON = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_experimental_enable_fusion_autotuner": False}

# Both switches are part of jit's cache key, so flipping one retraces.
_references = jax.make_user_context(False)
_assumed_target = jax.make_user_context(None)


def use_references() -> AbstractContextManager[None]:
    """Run every kernel's `jax.numpy` reference, which `jax.jvp` and `jax.hessian` can differentiate."""
    return _references(True)


def using_references() -> bool:
    return bool(_references.value)


def assume_target(name: Target) -> AbstractContextManager[None]:
    """Choose backends as if on another device, to lower, export or interpret a program without having one."""
    if name not in get_args(Target):
        raise ValueError(f"Unknown target {name!r}; choose from {', '.join(get_args(Target))}.")
    return _assumed_target(name)


def _default_device() -> Any:
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]  # None, or a platform


def cuda_capability() -> float:
    """The default device's compute capability, such as 9.0 for Hopper; 0 unless it is an NVIDIA GPU."""
    if _assumed_target.value is not None:
        return {"hopper": 9.0, "gpu": 8.0}.get(_assumed_target.value, 0)
    device = _default_device()
    return float(device.compute_capability) if "cuda" in device.client.platform_version else 0


def target() -> Target:
    """The kind of device that computations run on by default."""
    return _assumed_target.value or ("hopper" if cuda_capability() == 9 else _default_device().platform)


def hopper_refusal() -> str | None:
    """Why Mosaic GPU kernels for Hopper cannot run here, or None if they can."""
    return None if target() == "hopper" else "it needs a Hopper GPU (H100, H200)"


def fused_refusal(x: Any, implementation: str | None, widths: Sequence[int], multiple: int) -> str | None:
    """Why a fused Hopper kernel should not take the rows of `x`, if it needs `widths` that `multiple` divides."""
    if x.dtype != jax.numpy.bfloat16:
        return f"it needs bfloat16, not {x.dtype}"
    if unfit := [width for width in widths if width % multiple or not width]:
        return f"a width must be a positive multiple of {multiple}, not {unfit[0]}"
    if x.size < (FUSE_FROM if implementation is None else 1):
        return "the input is too small"
    return hopper_refusal()


def group_height(width: int) -> int:
    """How many rows a Hopper kernel takes at a time. Narrow ones must be many, to keep enough loads in flight."""
    return 32 if width < 256 else 4


def rows_refusal(rows: int, width: int) -> str | None:
    """Why a Hopper kernel cannot hold these rows in registers."""
    if width > 4 * WARP_WIDTH or width % (64 if width <= WARP_WIDTH else 256):
        return f"the width must be a multiple of 64 up to {WARP_WIDTH} or of 256 up to {4 * WARP_WIDTH}, not {width}"
    return f"it needs a multiple of {group_height(width)} rows, not {rows}" if rows % group_height(width) else None


def choose(implementation: str | None, refusals: Mapping[str, str | None]) -> str:
    """Pick a backend from `refusals`, which maps names, fastest first, to why they cannot serve the call (or None).

    `"reference"` serves every call and need not be listed.
    """
    refusals = {**refusals, "reference": None}
    if implementation is None:
        return "reference" if using_references() else next(name for name, why in refusals.items() if why is None)
    if implementation not in refusals:
        raise ValueError(f"Unknown implementation {implementation!r}; choose from {', '.join(refusals)}, or None.")
    if refusals[implementation] is not None:
        raise ValueError(f"implementation={implementation!r} cannot serve this call: {refusals[implementation]}.")
    return implementation
