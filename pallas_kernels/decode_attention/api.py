"""The public call: check the arguments and choose a backend."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import backends
from pallas_kernels.decode_attention import reference
from pallas_kernels.decode_linear.api import decode_refusal
from pallas_kernels.transforms import hopper_or


def decode_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    first: jax.Array,
    slot: jax.Array | int,
    *,
    alibi_slopes: jax.Array | None = None,
    window: int | None = None,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Store one token of each row at `slot` of a cache, and attend from it to the slots from `first` to its own.

    The other slots must hold finite values, which change nothing. The Hopper kernel has no gradient.

    Args:
        q: `[batch, heads, width]`.
        k: `[batch, key heads, width]`. Head `h` reads key head `h // (heads // key heads)`.
        v: Shaped like `k`.
        keys: `[batch · key heads, capacity, width]`. Under `jit`, donate it to have it updated in place.
        values: Shaped like `keys`.
        first: Integers `[batch]`, from 0 to `slot`.
        slot: An integer below the capacity. With any other, the results mean nothing.
        alibi_slopes: `[heads]`. Adds `-slope · distance` to the scaled scores.
        window: Keep only the keys at a smaller distance.
        implementation: "hopper" or "reference"; None picks the fastest that serves the call.

    Returns:
        An array like `q`, and the new `keys` and `values`.
    """
    first, slot = jnp.asarray(first, jnp.int32), jnp.asarray(slot, jnp.int32)
    if (q.ndim, k.ndim, keys.ndim) != (3, 3, 3) or not k.size or q.shape[1] % k.shape[1]:
        raise ValueError(
            f"q, k and keys need three axes, and k's heads must divide q's: {q.shape}, {k.shape}, {keys.shape}."
        )
    (batch, heads, width), key_heads = q.shape, k.shape[1]
    new, cache = (batch, key_heads, width), (batch * key_heads, keys.shape[1], width)
    for name, x, shape in ("k", k, new), ("v", v, new), ("keys", keys, cache), ("values", values, cache):
        if (x.shape, x.dtype) != (shape, q.dtype):
            raise ValueError(f"{name} is {x.dtype}{list(x.shape)}, but must be {q.dtype}{list(shape)}.")
    if first.shape != (batch,) or slot.ndim or (alibi_slopes is not None and alibi_slopes.shape != (heads,)):
        raise ValueError(f"first must have shape [{batch}], slot must be a scalar, and alibi_slopes [{heads}] or None.")
    if window is not None and window < 1:
        raise ValueError(f"window is {window}, but must be at least 1.")

    refusal = decode_refusal(q, keys)
    if width not in (32, 64, 128, 256) or heads > 64 * key_heads:
        refusal = f"it needs a width of 32, 64, 128 or 256 and up to 64 heads to a key head, not {q.shape} to {k.shape}"
    window = min(window or cache[1], cache[1])
    function: Callable[..., Any] = functools.partial(reference.attend, window=window)
    if backends.choose(implementation, {"hopper": refusal}) == "hopper":
        from pallas_kernels.decode_attention import hopper

        function = hopper_or(functools.partial(hopper.attend, window=window), function, not implementation)
    return function(q, k, v, keys, values, first, slot, alibi_slopes)
