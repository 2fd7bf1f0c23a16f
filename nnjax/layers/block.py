"""The pre-norm block of both the encoder and the decoder."""

from functools import partial
from typing import Any, ClassVar, Self

import jax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nnjax import ops
from nnjax.checks import check_fraction
from nnjax.layers.attention import AttentionCache, CausalSelfAttention, MultiHeadAttention
from nnjax.layers.decoding import fused_step, join_projections
from nnjax.layers.feed_forward import Activation, FeedForward
from nnjax.layers.initializers import init_keys
from nnjax.layers.norms import Norm, NormName, Statistics, init_norm, initial_statistics, normalize
from nnjax.layers.pytree import check_decodes, layer, split_key, static, stock
from pallas_kernels.attention.api import narrow_ids

BlockStatistics = tuple[Statistics | None, Statistics | None]


@layer
class Block:
    """x += attention(norm(x)), then x += feed_forward(norm(x)), with dropout on both additions."""

    attention_norm: Norm
    attention: MultiHeadAttention
    feed_forward_norm: Norm
    feed_forward: FeedForward
    dropout: float = static()
    remat: bool = static(default=False)
    attention_type: ClassVar[type[MultiHeadAttention]] = MultiHeadAttention

    @classmethod
    def init(
        cls,
        key: PRNGKeyArray,
        d_model: int,
        num_heads: int,
        d_ff: int,
        *,
        norm: NormName = "layer",
        norm_eps: float | None = None,
        activation: Activation = "quick_gelu",
        dropout: float = 0.0,
        bias: bool = True,
        fp8: bool = False,
        remat: bool = False,
        **attention_options: Any,
    ) -> Self:
        """`attention_options` go to `MultiHeadAttention.init`.

        With `remat`, the backward pass recomputes the block from its input, which is all that is kept.
        """
        check_fraction("dropout", dropout, below_one=True)
        if cls.attention_type.causal:
            check_causal_norm(norm)
        attention_key, feed_forward_key = init_keys(key, 2)
        return cls(
            attention=cls.attention_type.init(
                attention_key, d_model, num_heads, bias=bias, fp8=fp8, **attention_options
            ),
            attention_norm=init_norm(norm, d_model, norm_eps),
            feed_forward=FeedForward.init(feed_forward_key, d_model, d_ff, activation=activation, bias=bias, fp8=fp8),
            feed_forward_norm=init_norm(norm, d_model, norm_eps),
            dropout=dropout,
            remat=remat,
        )

    def __call__(self, x: Float[Array, "batch length d_model"], **options: Any) -> Float[Array, "batch length d_model"]:
        """The output of `forward`, without the statistics."""
        return self.forward(x, segment_ids=narrow_ids(options.pop("segment_ids", None)), **options)[0]

    def initial_statistics(self) -> BlockStatistics:
        return initial_statistics(self.attention_norm), initial_statistics(self.feed_forward_norm)

    @jax.jit  # Equal blocks are then traced once, however many a model has.
    def forward(
        self,
        x: Float[Array, "batch length d_model"],
        statistics: BlockStatistics = (None, None),
        *,
        key: PRNGKeyArray | None = None,
        segment_ids: Int[Array, "batch length"] | None = None,
        positions: Int[Array, "*batch length"] | None = None,
    ) -> tuple[Float[Array, "batch length d_model"], BlockStatistics]:
        """The output, and BatchNorm's statistics for the next call.

        A `key` makes it a training call: dropout is drawn from it, and BatchNorm uses the batch's moments and updates
        `statistics`. Without `statistics`, BatchNorm always uses the batch's.
        """
        steps = jax.checkpoint(Block._steps) if self.remat else Block._steps
        return steps(self, x, statistics, key, segment_ids, positions)

    def _steps(
        self,
        x: Array,
        statistics: BlockStatistics,
        key: Array | None,
        segment_ids: Array | None,
        positions: Array | None,
    ) -> tuple[Array, BlockStatistics]:
        training, keys = key is not None, split_key(key, 2)
        x, y, first = normalize(self.attention_norm, x, statistics[0], training=training, segment_ids=segment_ids)
        x = self._add(x, partial(self.attention, y, segment_ids=segment_ids, positions=positions), keys[0])
        x, y, second = normalize(self.feed_forward_norm, x, statistics[1], training=training, segment_ids=segment_ids)
        return self._add(x, partial(self.feed_forward, y), keys[1]), (first, second)

    def _add(self, x: Array, branch: partial[Array], key: Array | None) -> Array:
        if stock(branch.func) and (key is None or not self.dropout):
            return branch(residual=x)
        return x + ops.dropout(branch(), self.dropout, key)


@layer
class TransformerEncoderLayer(Block):
    """The block in which every token sees every other."""


@layer
class GPTBlock(Block):
    """The block in which each token sees only itself and earlier ones."""

    attention: CausalSelfAttention
    attention_type: ClassVar[type[MultiHeadAttention]] = CausalSelfAttention

    @partial(jax.jit, static_argnames="capacity")
    def prefill(self, x: Array, positions: Array, capacity: int) -> tuple[Array, AttentionCache]:
        """The block around `CausalSelfAttention.prefill`."""
        check_decodes(self.attention)
        attended, cache = self.attention.prefill(self.attention_norm(x), positions, capacity)
        return self._feed_forward(x + attended), cache._replace(projection=join_projections(self))

    @jax.jit
    def decode(self, x: Array, cache: AttentionCache, first: Array, slot: Array) -> tuple[Array, AttentionCache]:
        """The block around `CausalSelfAttention.decode`."""
        if cache.projection is not None:
            x, cache = fused_step(self, x[:, 0], cache, first, slot)
            return x[:, None], cache
        attended, cache = self.attention.decode(self.attention_norm(x), cache, first, slot)
        return self._feed_forward(x + attended), cache

    def _feed_forward(self, x: Array) -> Array:
        return x + self.feed_forward(self.feed_forward_norm(x))


def check_causal_norm(norm: str) -> None:
    if norm == "batch":
        raise ValueError("norm is 'batch', which would leak later tokens into earlier ones. Choose 'layer' or 'rms'.")
