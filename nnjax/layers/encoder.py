"""The encoder of a vision transformer."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from nnjax import ops
from nnjax.checks import check_shape, check_sizes
from nnjax.layers.block import Block, BlockStatistics, TransformerEncoderLayer
from nnjax.layers.embeddings import Embedding, PositionalEncoding
from nnjax.layers.initializers import init_keys
from nnjax.layers.norms import Norm, NormName, Statistics, init_norm, initial_statistics, masked_mean, normalize
from nnjax.layers.pytree import layer, split_key


class EncoderStatistics(NamedTuple):
    blocks: list[BlockStatistics]
    final_norm: Statistics | None


@layer
class TransformerEncoder:
    """Adds positions, applies the blocks and a final norm, and pools each sequence into one vector.

    Pooling takes the mean of the tokens or, if there is a class token, its output.
    """

    class_embedding: Embedding | None
    position_embedding: PositionalEncoding
    blocks: list[TransformerEncoderLayer]
    final_norm: Norm | None

    @classmethod
    def init(
        cls,
        key: PRNGKeyArray,
        d_model: int,
        num_heads: int,
        d_ff: int,
        num_layers: int,
        *,
        norm: NormName = "layer",
        norm_eps: float | None = None,
        final_norm: bool = True,
        class_token: bool = False,
        learned_positions: int | None = None,
        **block_options: Any,
    ) -> Self:
        """Positions are sinusoids, unless `learned_positions` gives the longest input to learn them for.

        `block_options` go to `TransformerEncoderLayer.init`.
        """
        check_sizes(num_layers=num_layers)
        class_key, position_key, *block_keys = init_keys(key, num_layers + 2)
        block_options |= {"norm": norm, "norm_eps": norm_eps}
        return cls(
            class_embedding=Embedding.init(class_key, 1, d_model) if class_token else None,
            position_embedding=(
                PositionalEncoding.init(d_model)
                if learned_positions is None
                else PositionalEncoding.learned(position_key, d_model, learned_positions + class_token)
            ),
            blocks=[TransformerEncoderLayer.init(k, d_model, num_heads, d_ff, **block_options) for k in block_keys],
            final_norm=init_norm(norm, d_model, norm_eps) if final_norm else None,
        )

    def __call__(self, x: Float[Array, "batch length d_model"], **options: Any) -> Float[Array, "batch d_model"]:
        """The output of `forward`, without the statistics."""
        return self.forward(x, **options)[0]

    def initial_statistics(self) -> EncoderStatistics:
        blocks = [block.initial_statistics() for block in self.blocks]
        return EncoderStatistics(blocks, initial_statistics(self.final_norm))

    def forward(
        self,
        x: Float[Array, "batch length d_model"],
        statistics: EncoderStatistics | None = None,
        *,
        key: PRNGKeyArray | None = None,
        mask: Bool[Array, "batch length"] | None = None,
    ) -> tuple[Float[Array, "batch d_model"], EncoderStatistics]:
        """The pooled output, and the statistics for the next call, as in `Block.forward`.

        Tokens where `mask` is false are padding, and change nothing.
        """
        check_shape("TransformerEncoder's input", x.shape, "batch", "length", self.position_embedding.d_model)
        if mask is not None:
            check_shape("mask", mask.shape, *x.shape[:2])
            x = jnp.where(mask[..., None], x, 0)
        if self.class_embedding is not None:
            token = ops.take_rows(self.class_embedding.embedding, jnp.zeros((1, 1), int)).astype(ops.float_dtype(x))
            x = jnp.concatenate([jnp.where(True, token, x[:, :1]), x], axis=1)  # `where` gives it the sharding of x
            mask = None if mask is None else jnp.pad(mask, [(0, 0), (1, 0)], constant_values=True)
        segment_ids = None if mask is None else jnp.where(mask, 0, -1)
        x = self.position_embedding(x, None if mask is None else jnp.maximum(mask.cumsum(1) - 1, 0))

        before, final = (
            statistics if statistics and jax.tree.leaves(statistics) else ([(None, None)] * len(self.blocks), None)
        )
        after = []
        for block, own, block_key in zip(self.blocks, before, split_key(key, len(self.blocks)), strict=True):
            x, own = _apply(block, x, own, key=block_key, segment_ids=segment_ids)
            after.append(own)
        if self.final_norm is not None:
            _, x, final = normalize(self.final_norm, x, final, training=key is not None, segment_ids=segment_ids)

        if self.class_embedding is not None:
            return x[:, 0], EncoderStatistics(after, final)
        return (x.mean(1) if mask is None else masked_mean(x, mask, 1)), EncoderStatistics(after, final)


def _apply(block: Block, x: Array, statistics: BlockStatistics, **options: Any) -> tuple[Array, BlockStatistics]:
    if type(block).__call__ is Block.__call__:
        return block.forward(x, statistics, **options)
    if jax.tree.leaves(statistics):
        raise ValueError(
            f"{type(block).__name__} has its own __call__, which cannot return BatchNorm's statistics. "
            "Override forward instead."
        )
    return block(x, **options), statistics
