"""The vision transformer."""

from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

import jax
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from nnjax import layers
from nnjax.checks import check_choice
from nnjax.layers.embeddings import count_patches
from nnjax.layers.initializers import init_keys
from nnjax.models.common import ClassifierConfig, TransformerConfig, parameters, weights_dtype
from nnjax.printing import printed_as_tree

Positions = Literal["sinusoidal", "learned"]


@dataclass(frozen=True, kw_only=True)
class ViTConfig(TransformerConfig, ClassifierConfig):
    kind: ClassVar[str] = "vit"
    patch_size: int
    positions: Positions = "sinusoidal"
    class_token: bool = False
    final_norm: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        count_patches(self.image_shape, self.patch_size)
        check_choice("positions", self.positions, get_args(Positions))

    @property
    def num_patches(self) -> int:
        return count_patches(self.image_shape, self.patch_size)

    @property
    def seq_len(self) -> int:
        return self.num_patches + self.class_token


@printed_as_tree
class ViT(nnx.Module):
    """Patch embeddings, a `TransformerEncoder` and a head."""

    def __init__(self, config: ViTConfig, *, rngs: nnx.Rngs) -> None:
        patch_key, encoder_key, head_key = init_keys(rngs.params(), 3)
        patch_embedding = layers.PatchEmbedding.init(
            patch_key, config.image_size, config.patch_size, config.d_model, channels=config.channels
        )
        encoder = layers.TransformerEncoder.init(
            encoder_key,
            num_layers=config.num_layers,
            final_norm=config.final_norm,
            class_token=config.class_token,
            learned_positions=config.num_patches if config.positions == "learned" else None,
            **config.block_options,
        )
        head = layers.Linear.init(head_key, config.d_model, config.num_classes, bias=config.has_head_bias)
        self.config = config
        self.patch_embedding = parameters(patch_embedding)
        self.encoder = parameters(encoder)
        self.head = parameters(head)
        self.statistics = nnx.data(jax.tree.map(nnx.BatchStat, encoder.initial_statistics()))

    def __call__(
        self, images: Float[Array, "batch height width channels"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "batch num_classes"]:
        """The logits of each class. See `hidden_states` for `key`."""
        return nnx.as_pure(self.head)(self.hidden_states(images, key=key))

    def hidden_states(
        self, images: Float[Array, "batch height width channels"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "batch d_model"]:
        """What the head reads.

        A `key` makes it a training call: dropout is on, and BatchNorm uses the batch's moments and updates the
        model's `nnx.BatchStat` variables.
        """
        model = nnx.as_pure(self)
        patches = model.patch_embedding(images.astype(self.config.compute_dtype(weights_dtype(model.patch_embedding))))
        pooled, statistics = model.encoder.forward(patches, model.statistics, key=key)
        if key is not None and jax.tree.leaves(statistics):
            jax.tree.map(lambda value, variable: variable.set_value(value), statistics, self.statistics)
        return pooled
