"""A block's step of decoding as five launches, since those are what a token costs an accelerator."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from nnjax.layers.attention import AttentionCache
from nnjax.layers.linear import Linear
from nnjax.layers.norms import Norm
from nnjax.layers.pytree import stock
from pallas_kernels import decode_linear

if TYPE_CHECKING:
    from nnjax.layers.block import GPTBlock


def join_projections(block: "GPTBlock") -> Linear | None:
    """Query, key and value side by side, if `fused_step` may stand in for the block's layers. A CPU would not gain."""
    attention, network = block.attention, block.feed_forward
    if jax.default_backend() == "cpu" or not stock(attention, network, block.attention_norm, block.feed_forward_norm):
        return None
    projections = attention.query, attention.key, attention.value
    if not stock(*projections, attention.output, network.gate, network.up, network.down):
        return None
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), *projections)


def fused_step(
    block: "GPTBlock", x: Float[Array, "batch d_model"], cache: AttentionCache, first: Array, slot: Array
) -> tuple[Float[Array, "batch d_model"], AttentionCache]:
    attention, norm, network = block.attention, block.feed_forward_norm, block.feed_forward
    assert cache.projection is not None
    joined = decode_linear(x, cache.projection.weights, norm=_weights(block.attention_norm))
    d_model, kv_width = attention.key.kernel.shape
    parts = (part[:, None] for part in jnp.split(joined, [d_model, d_model + kv_width], 1))
    heads, cache = attention.attend_to_cache(*parts, cache=cache, first=first, slot=slot)
    x = decode_linear(heads[:, 0], attention.output.weights, residual=x)
    hidden = decode_linear(
        x,
        network.up.weights,
        norm=_weights(norm),
        activation="silu" if network.activation == "swiglu" else network.activation,
        gate=None if network.gate is None else network.gate.weights,
    )
    return decode_linear(hidden, network.down.weights, residual=x), cache


def _weights(norm: Norm) -> tuple[Array, Array | None, float]:
    return norm.scale, getattr(norm, "bias", None), norm.eps
