"""The decoder-only transformer."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nnjax import layers, ops
from nnjax.checks import check_choice, check_shape, check_sizes
from nnjax.layers.attention import AttentionCache, check_rope, check_window
from nnjax.layers.block import check_causal_norm
from nnjax.layers.initializers import init_keys
from nnjax.layers.norms import init_norm, normalize
from nnjax.layers.pytree import check_decodes, split_key
from nnjax.models.common import TransformerConfig, parameters
from nnjax.printing import printed_as_tree
from pallas_kernels.attention.api import narrow_ids

Positions = Literal["learned", "sinusoidal", "rope", "alibi"]


@dataclass(frozen=True, kw_only=True)
class GPTConfig(TransformerConfig):
    kind: ClassVar[str] = "gpt"
    vocab_size: int
    seq_len: int
    positions: Positions = "learned"
    rope_layout: ops.RopeLayout = "interleaved"
    rope_base: float = 10000.0
    rope_scaling: ops.RopeScaling | None = None
    window: int | None = None
    tied_head: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sizes(vocab_size=self.vocab_size, seq_len=self.seq_len)
        check_choice("positions", self.positions, get_args(Positions))
        check_rope(self.rope, self.rope_base, self.head_width)
        check_window(self.window)
        check_causal_norm(self.norm)
        if isinstance(self.rope_scaling, dict):  # As JSON holds it.
            object.__setattr__(self, "rope_scaling", ops.RopeScaling(**self.rope_scaling))

    @property
    def rope(self) -> ops.RopeLayout | None:
        return self.rope_layout if self.positions == "rope" else None


class Cache(NamedTuple):
    """The tokens so far, padded on the left: those of each row fill the slots from its `first` to before `end`."""

    blocks: list[AttentionCache]
    first: Int[Array, " batch"]
    end: Int[Array, ""]


@printed_as_tree
class GPT(nnx.Module):
    """Token embeddings, positions, causal blocks, a final norm and a head."""

    def __init__(self, config: GPTConfig, *, rngs: nnx.Rngs) -> None:
        token_key, position_key, head_key, *block_keys = init_keys(rngs.params(), config.num_layers + 3)
        position_embedding = None
        if config.positions == "learned":
            position_embedding = layers.PositionalEncoding.learned(position_key, config.d_model, config.seq_len)
        elif config.positions == "sinusoidal":
            position_embedding = layers.PositionalEncoding.init(config.d_model)
        options = config.block_options
        options.update(rope=config.rope, rope_base=config.rope_base, rope_scaling=config.rope_scaling)
        options.update(alibi=config.positions == "alibi", window=config.window)

        self.config = config
        self.token_embedding = parameters(layers.Embedding.init(token_key, config.vocab_size, config.d_model))
        self.position_embedding = parameters(position_embedding)
        self.blocks = parameters([layers.GPTBlock.init(key, **options) for key in block_keys])
        self.final_norm = parameters(init_norm(config.norm, config.d_model, config.norm_eps))
        self.head = parameters(
            None
            if config.tied_head
            else layers.Linear.init(head_key, config.d_model, config.vocab_size, bias=config.has_head_bias)
        )

    def __call__(
        self,
        tokens: Int[Array, "batch length"],
        *,
        key: PRNGKeyArray | None = None,
        segment_ids: Int[Array, "batch length"] | None = None,
        positions: Int[Array, "*batch length"] | None = None,
    ) -> Float[Array, "batch length vocab_size"]:
        """The logits of each next token. See `hidden_states` for the options."""
        return self.output_layer()(self.hidden_states(tokens, key=key, segment_ids=segment_ids, positions=positions))

    def hidden_states(
        self,
        tokens: Int[Array, "batch length"],
        *,
        key: PRNGKeyArray | None = None,
        segment_ids: Int[Array, "batch length"] | None = None,
        positions: Int[Array, "*batch length"] | None = None,
    ) -> Float[Array, "batch length d_model"]:
        """What the head reads.

        A `key` makes it a training call, with dropout. A token sees only earlier ones with its own segment id, and a
        negative id marks padding. Unless `positions` are given, they count from 0 in each segment.
        """
        model, tokens, segment_ids = nnx.as_pure(self), jnp.asarray(tokens), narrow_ids(segment_ids)
        check_shape("tokens", tokens.shape, "batch", "length")
        if segment_ids is not None:
            check_shape("segment_ids", segment_ids.shape, *tokens.shape)
            positions = ops.document_positions(segment_ids) if positions is None else positions
            # Padding may hold anything, and an id outside an embedding's table would give NaN.
            tokens = jnp.where(segment_ids < 0, 0, tokens)
            positions = jnp.where(segment_ids < 0, 0, ops.per_token(positions, *tokens.shape))

        x = model._embed(tokens, positions)
        random = any(getattr(part, "dropout", True) for part in (self.config, *model.blocks))
        input_key, *block_keys = split_key(key if random else None, len(model.blocks) + 1)
        x = ops.dropout(x, self.config.dropout, input_key)
        for block, block_key in zip(model.blocks, block_keys, strict=True):
            x = block(x, key=block_key, segment_ids=segment_ids, positions=positions)
        return normalize(model.final_norm, x, None, training=False, segment_ids=None)[1]  # by the blocks' kernels

    def output_layer(self) -> layers.Linear:
        """The map from hidden states to logits: the head, or the transposed token embedding if they are tied."""
        if self.head is None:
            return layers.Linear(nnx.as_pure(self.token_embedding).embedding.T, None)
        return nnx.as_pure(self.head)

    def prefill(
        self, tokens: Int[Array, "batch length"], first: Int[Array, " batch"], end: Int[Array, ""], capacity: int
    ) -> tuple[Float[Array, "batch vocab_size"], Cache]:
        """The logits that follow each `tokens[row, first[row]:end]`, and a cache of `capacity` slots for `decode`."""
        model, slots = nnx.as_pure(self), jnp.arange(tokens.shape[1])[None]
        for part in self, *model.blocks:
            check_decodes(part)
        positions = jnp.where(slots < end, slots - first[:, None], -1)
        x, caches = model._embed(jnp.where(positions < 0, 0, tokens), jnp.maximum(positions, 0)), []
        for block in model.blocks:
            x, cache = block.prefill(x, positions, capacity)
            caches.append(cache)
        return model._next_logits(jax.lax.dynamic_index_in_dim(x, end - 1, 1)), Cache(caches, first, jnp.asarray(end))

    def decode(self, tokens: Int[Array, " batch"], cache: Cache) -> tuple[Float[Array, "batch vocab_size"], Cache]:
        """The logits that follow one more token in each row, and the cache with it. A full cache gives NaN."""
        model, (before, first, slot) = nnx.as_pure(self), cache
        x, after = model._embed(tokens[:, None], (slot - first)[:, None]), []
        for block, own in zip(model.blocks, before, strict=True):
            x, own = block.decode(x, own, first, slot)
            after.append(own)
        return model._next_logits(jnp.where(slot < own.keys.shape[1], x, jnp.nan)), Cache(after, first, slot + 1)

    def _embed(self, tokens: Array, positions: Array | None) -> Array:
        x = self.token_embedding(tokens)
        x = x.astype(self.config.compute_dtype(x.dtype))
        return x if self.position_embedding is None else self.position_embedding(x, positions)

    def _next_logits(self, x: Float[Array, "batch 1 d_model"]) -> Float[Array, "batch vocab_size"]:
        hidden = self.final_norm(x[:, 0])
        if self.head is not None:
            return self.head(hidden)
        # For a few rows, a CPU takes up to six times as long with the table on the right, where XLA would move it.
        table, in_place = self.token_embedding.embedding.astype(hidden.dtype), jax.lax.optimization_barrier
        return jax.lax.platform_dependent(
            cpu=lambda: in_place(table @ in_place(hidden.T)).T, default=lambda: hidden @ table.T
        )
