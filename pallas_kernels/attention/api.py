"""The public call: check the arguments, describe the mask, and hand both to a backend."""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import backends
from pallas_kernels.attention import reference, transforms, xla
from pallas_kernels.attention.checks import Call
from pallas_kernels.attention.mask import Mask

# The kernels' modules, imported on first use, and the platform that each compiles for.
_KERNELS = {"hopper": ("hopper.passes", "cuda"), "cudnn": ("cudnn", "cuda"), "tpu": ("tpu", "tpu")}


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    causal: bool = False,
    segment_ids: jax.Array | None = None,
    alibi_slopes: jax.Array | None = None,
    window: int | None = None,
    scale: float | jax.Array | None = None,
    deterministic: bool = False,
    implementation: str | None = None,
) -> jax.Array:
    """`softmax(scale · q kᵀ + bias) v` over the keys that each query sees, in memory linear in the lengths.

    The queries are the last `Tq` positions of the keys. A query that sees no key gives zero, with zero gradients.

    Args:
        q: `[batch, Tq, heads, width]`.
        k: `[batch, Tk, key heads, width]`. Head `h` reads key head `h // (heads // key heads)`.
        v: Shaped like `k`.
        causal: Hide later keys.
        segment_ids: Integers `[batch, Tk]`. A query sees only keys with its own id; negative ids are padding.
        alibi_slopes: `[heads]`. Adds `-slope · |i - j|` to the scaled scores.
        window: Keep only keys with `|i - j| < window`.
        scale: `1 / √width` by default.
        deterministic: Give bitwise repeatable gradients, at some cost on long sequences.
        implementation: "hopper", "cudnn", "tpu", "xla" or "reference"; None picks the fastest that serves the call.

    Returns:
        An array like `q`.
    """
    backend = attention_backend(
        q, k, v, causal=causal, segment_ids=segment_ids, alibi_slopes=alibi_slopes, window=window, scale=scale,
        deterministic=deterministic, implementation=implementation,
    )  # fmt: skip
    if scale is None:
        scale = q.shape[3] ** -0.5
    elif isinstance(scale, jax.core.Tracer) or not float(scale) > 0:  # the folds take a positive constant
        q, scale = (q * scale).astype(q.dtype), 1.0
    window = None if window is None else int(window)
    options = bool(causal), window, float(scale), deterministic, backend, implementation is None
    return _attend(q, k, v, narrow_ids(segment_ids), alibi_slopes, *options)


def attention_backend(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    segment_ids: Any = None,
    alibi_slopes: Any = None,
    window: int | None = None,
    scale: Any = None,
    deterministic: bool = False,
    implementation: str | None = None,
) -> str:
    """The backend that `attention` uses for the same arguments, which may be `jax.ShapeDtypeStruct`s."""
    call = Call(q, k, v, causal, segment_ids, alibi_slopes, window, scale, deterministic)
    call.check()
    return backends.choose(implementation, call.refusals())


@functools.partial(jax.jit, static_argnums=range(5, 11))
def _attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segment_ids: jax.Array | None,
    slopes: jax.Array | None,
    causal: bool,
    window: int | None,
    scale: float,
    deterministic: bool,
    backend: str,
    automatic: bool,
) -> jax.Array:
    if q.size == 0 or k.size == 0:
        return jnp.zeros_like(q)
    if slopes is not None:
        slopes = jnp.asarray(slopes, jnp.promote_types(q.dtype, jnp.float32))
        slopes = jnp.broadcast_to(slopes[None], (q.shape[0], q.shape[2]))
    if segment_ids is not None:
        segment_ids = _as_int32(segment_ids, jnp)
    mask = Mask.describe(q.shape[1], k.shape[1], causal, window, segment_ids, slopes)

    attend = functools.partial((reference if backend == "reference" else xla).attend, scale=scale)
    if backend in _KERNELS:
        module, platform = _KERNELS[backend]
        attend = functools.partial(
            transforms.differentiable,
            importlib.import_module(f"{__package__}.{module}"),
            scale=scale,
            deterministic=deterministic,
            platform=platform if automatic else None,  # the arrays may yet be on the CPU of a machine with a GPU
        )
    return transforms.on_each_device(attend, q, k, v, mask)


def narrow_ids(ids: Any) -> Any:
    """Document ids that may pass into `jit`, which would wrap NumPy's 64-bit integers around."""
    return _as_int32(ids, np) if isinstance(ids, np.ndarray) and np.issubdtype(ids.dtype, np.integer) else ids


def _as_int32(ids: Any, xp: Any) -> Any:
    """Ids too wide for int32 are replaced by their ranks, which tell the same documents apart."""
    if np.can_cast(ids.dtype, np.int32):
        return ids.astype(np.int32)
    return xp.where(ids < 0, -1, xp.searchsorted(xp.sort(ids.ravel()), ids)).astype(np.int32)
