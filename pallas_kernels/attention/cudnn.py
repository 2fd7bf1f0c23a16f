"""cuDNN's fused attention, for the masks where it computes exactly ours."""

import functools

import jax

from pallas_kernels.attention.mask import Mask


def _attend(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, scale: float) -> jax.Array:
    window = None if mask.before is None else (mask.before, 0)
    return jax.nn.dot_product_attention(
        q, k, v, scale=scale, is_causal=mask.after == 0, local_window_size=window, implementation="cudnn"
    )


def forward(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, scale: float) -> tuple[jax.Array, tuple]:
    """Traced as under a gradient, so that XLA merges it with the identical call that `backward` makes."""
    return jax.vjp(functools.partial(_attend, mask=mask, scale=scale), q, k, v)[0], ()


def backward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    out: jax.Array,
    saved: tuple,
    d_out: jax.Array,
    scale: float,
    deterministic: bool,
) -> tuple[jax.Array, ...]:
    return jax.vjp(functools.partial(_attend, mask=mask, scale=scale), q, k, v)[1](d_out)
