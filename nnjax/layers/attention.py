"""Attention layers: projections around `ops.attention`."""

from typing import ClassVar, NamedTuple, Self, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from nnjax import ops
from nnjax.checks import check_choice, check_positive, check_shape, check_sizes
from nnjax.layers.initializers import init_keys
from nnjax.layers.linear import Linear, input_width, project
from nnjax.layers.norms import RMSNorm
from nnjax.layers.pytree import layer, static


@layer
class MultiHeadAttention:
    """output(softmax(query(x)·key(context)ᵀ / √head_width)·value(context)), head by head."""

    query: Linear
    key: Linear
    value: Linear
    output: Linear
    num_heads: int = static()
    rope: ops.RopeLayout | None = static()
    rope_base: float = static()
    rope_scaling: ops.RopeScaling | None = static()
    alibi: bool = static()
    window: int | None = static()
    query_norm: RMSNorm | None = None
    key_norm: RMSNorm | None = None
    causal: ClassVar[bool] = False

    @classmethod
    def init(
        cls,
        key: PRNGKeyArray,
        d_model: int,
        num_heads: int,
        *,
        num_kv_heads: int | None = None,
        rope: ops.RopeLayout | None = None,
        rope_base: float = 10000.0,
        rope_scaling: ops.RopeScaling | None = None,
        alibi: bool = False,
        window: int | None = None,
        bias: bool = True,
        qkv_bias: bool | None = None,
        qk_norm: bool = False,
        fp8: bool = False,
    ) -> Self:
        """With fewer `num_kv_heads` than `num_heads`, neighbouring query heads share their keys and values.

        A `window` hides tokens that many positions away or more. `qkv_bias` overrides `bias` for all but the output.
        `qk_norm` puts an RMSNorm on each head of the queries and the keys, before any rotation.
        """
        kv_width = key_value_width(d_model, num_heads, num_kv_heads)
        check_rope(rope, rope_base, d_model // num_heads)
        check_window(window)
        keys, qkv_bias = init_keys(key, 4), bias if qkv_bias is None else qkv_bias
        return cls(
            query=Linear.init(keys[0], d_model, d_model, bias=qkv_bias, fp8=fp8),
            key=Linear.init(keys[1], d_model, kv_width, bias=qkv_bias, fp8=fp8),
            value=Linear.init(keys[2], d_model, kv_width, bias=qkv_bias, fp8=fp8),
            output=Linear.init(keys[3], d_model, d_model, bias=bias, fp8=fp8),
            num_heads=num_heads,
            rope=rope,
            rope_base=rope_base,
            rope_scaling=rope_scaling,
            alibi=alibi,
            window=window,
            query_norm=RMSNorm.init(d_model // num_heads) if qk_norm else None,
            key_norm=RMSNorm.init(d_model // num_heads) if qk_norm else None,
        )

    def __call__(
        self,
        x: Float[Array, "batch length d_model"],
        context: Float[Array, "batch context_length d_model"] | None = None,
        *,
        segment_ids: Int[Array, "batch length"] | None = None,
        positions: Int[Array, "*batch length"] | None = None,
        context_mask: Bool[Array, "batch context_length"] | None = None,
        residual: Float[Array, "batch length d_model"] | None = None,
    ) -> Float[Array, "batch length d_model"]:
        """Attend within `x`, or from `x` to the rows of `context` where `context_mask` holds.

        Within `x`, a token sees only those with its own segment id, and a negative id marks padding.
        RoPE reads `positions`. A `residual` is added to the result, which saves a pass over memory.
        """
        check_shape(f"{type(self).__name__}'s input", x.shape, "batch", "length", input_width(self.query))
        if context is None:
            if context_mask is not None:
                raise ValueError("context_mask needs a context. Mark padding in x with negative segment_ids.")
            heads = self._attend_within(*self._rotate(*self._project(x, x), positions), segment_ids)
        elif self.causal or self.rope or self.alibi or self.window or segment_ids is not None or positions is not None:
            raise ValueError(
                "A context shares no positions with x, so it rules out causality, RoPE, ALiBi, a window, positions "
                "and segment_ids. Use a plain MultiHeadAttention, and mark the context's padding with context_mask."
            )
        else:
            heads = self._attend_across(x, context, context_mask)
        return project(jax.lax.collapse(heads, 2), self.output, residual=residual)[0]

    @property
    def _slopes(self) -> Array | None:
        return ops.alibi_slopes(self.num_heads) if self.alibi else None

    def _rotate(self, q: Array, k: Array, v: Array, positions: Array | None) -> tuple[Array, Array, Array]:
        if self.rope:
            positions = ops.per_token(positions, *q.shape[:2])
            q, k = (ops.rope(part, positions, self.rope_base, self.rope, self.rope_scaling) for part in (q, k))
        return q, k, v

    def _attend_within(self, q: Array, k: Array, v: Array, segment_ids: Array | None) -> Array:
        return ops.attention(
            q, k, v, causal=self.causal, segment_ids=segment_ids, alibi_slopes=self._slopes, window=self.window
        )

    def _attend_across(self, x: Array, context: Array, mask: Array | None) -> Array:
        check_shape("context", context.shape, len(x), "context_length", input_width(self.key))
        context = context.astype(ops.float_dtype(x))
        if mask is None:
            return ops.attention(*self._project(x, context))
        check_shape("context_mask", mask.shape, *context.shape[:2])
        q, k, v = self._project(x, jnp.where(mask[..., None], context, 0))
        # The kernel's masks describe one sequence. Here one more feature sinks the scores of the hidden keys instead.
        visible, large, width = mask[:, :, None, None], 2.0**15, q.shape[-1]
        one_more = [(0, 0), (0, 0), (0, 0), (0, 8)]  # The GPU kernels take widths in steps of eight.
        hidden_key = jnp.zeros((1, 1, 1, width + 8), k.dtype).at[..., -1].set(-large)
        q = jnp.pad(q, one_more, constant_values=large)
        k = jnp.where(visible, jnp.pad(k, one_more), hidden_key)
        v = jnp.where(visible, jnp.pad(v, one_more), 0)
        return ops.attention(q, k, v, scale=width**-0.5)[..., :width]

    def _project(self, x: Array, context: Array) -> tuple[Array, Array, Array]:
        if context is x:
            return self._in_heads(*project(x, self.query, self.key, self.value))
        return self._in_heads(self.query(x), *project(context, self.key, self.value))

    def _in_heads(self, *parts: Array) -> tuple[Array, Array, Array]:
        width = parts[0].shape[2] // self.num_heads
        q, k, v = (part.reshape(*part.shape[:2], part.shape[2] // width, width) for part in parts)
        if self.query_norm or self.key_norm:  # Fused with RoPE's, the norms' gradients take XLA four times as long.
            normed = [norm(part) if norm else part for norm, part in ((self.query_norm, q), (self.key_norm, k))]
            q, k = jax.lax.optimization_barrier(normed)
        return q, k, v


class AttentionCache(NamedTuple):
    """What decoding computes once.

    Batch and heads share an axis: with an axis of length one, XLA copies the whole cache for every token.
    """

    keys: Float[Array, "batch*kv_heads capacity width"]
    values: Float[Array, "batch*kv_heads capacity width"]
    projection: Linear | None = None
    """Query, key and value side by side, if the block decodes through `decoding.fused_step`."""


@layer
class CausalSelfAttention(MultiHeadAttention):
    """Self-attention in which each token sees only itself and earlier ones."""

    causal: ClassVar[bool] = True

    def prefill(
        self, x: Float[Array, "batch length d_model"], positions: Int[Array, "batch length"], capacity: int
    ) -> tuple[Float[Array, "batch length d_model"], AttentionCache]:
        """The output, and a cache whose first slots hold `x`. A negative position marks padding."""
        if capacity < x.shape[1]:
            raise ValueError(f"capacity is {capacity}, but must be at least the length, {x.shape[1]}.")
        q, k, v = self._rotate(*self._project(x, x), positions)
        heads = self._attend_within(q, k, v, jnp.where(positions < 0, -1, 0))
        spare = [(0, 0), (0, capacity - x.shape[1]), (0, 0)]
        keys, values = (jnp.pad(_by_head(part), spare) for part in (k, v))
        return self.output(jax.lax.collapse(heads, 2)), AttentionCache(keys, values)

    def decode(
        self, x: Float[Array, "batch 1 d_model"], cache: AttentionCache, first: Int[Array, " batch"], slot: Array
    ) -> tuple[Float[Array, "batch 1 d_model"], AttentionCache]:
        """The output for one more token, which is stored at `slot`. Each row's tokens began at the slot `first`."""
        parts = project(x, self.query, self.key, self.value)
        heads, cache = self.attend_to_cache(*parts, cache=cache, first=first, slot=slot)
        return self.output(heads), cache

    def attend_to_cache(
        self, *parts: Array, cache: AttentionCache, first: Array, slot: Array
    ) -> tuple[Float[Array, "batch 1 d_model"], AttentionCache]:
        """What `decode` does between the results of `query`, `key` and `value` and the input of `output`."""
        q, k, v = (part.squeeze(1) for part in self._rotate(*self._in_heads(*parts), (slot - first)[:, None]))
        heads, keys, values = ops.decode_attention(
            q, k, v, cache.keys, cache.values, first, slot, alibi_slopes=self._slopes, window=self.window
        )
        return heads.reshape(parts[0].shape), cache._replace(keys=keys, values=values)


def _by_head(x: Float[Array, "batch length heads width"]) -> Float[Array, "batch*heads length width"]:
    return jax.lax.collapse(x.swapaxes(1, 2), 0, 2)


def key_value_width(d_model: int, num_heads: int, num_kv_heads: int | None) -> int:
    """The width of all key heads together. Raises if the heads do not divide evenly."""
    num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
    check_sizes(d_model=d_model, num_heads=num_heads, num_kv_heads=num_kv_heads)
    if d_model % num_heads:
        raise ValueError(f"d_model {d_model} does not split into num_heads {num_heads}. Make it a multiple of that.")
    if num_heads % num_kv_heads:
        raise ValueError(f"num_kv_heads {num_kv_heads} does not divide num_heads {num_heads}. Choose a divisor of it.")
    return d_model // num_heads * num_kv_heads


def check_window(window: int | None) -> None:
    if window is not None:
        check_sizes(window=window)


def check_rope(layout: ops.RopeLayout | None, base: float, head_width: int) -> None:
    check_choice("The RoPE layout", layout, (None, *get_args(ops.RopeLayout)))
    check_positive(rope_base=base)
    if layout and head_width % 2:
        raise ValueError(f"RoPE rotates pairs of features, but d_model / num_heads is {head_width}. Make it even.")
