"""A small image classifier of fully connected layers."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from nnjax import layers, ops
from nnjax.checks import check_choice, check_shape, check_sizes
from nnjax.layers.feed_forward import ACTIVATIONS
from nnjax.layers.pytree import split_key
from nnjax.models.common import ClassifierConfig, parameters, weights_dtype
from nnjax.printing import printed_as_tree


@dataclass(frozen=True, kw_only=True)
class MLPConfig(ClassifierConfig):
    kind: ClassVar[str] = "mlp"
    hidden_sizes: tuple[int, ...] = (256, 256)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "hidden_sizes", tuple(self.hidden_sizes))
        check_sizes(**{f"hidden_sizes[{index}]": size for index, size in enumerate(self.hidden_sizes)})
        check_choice("An MLP's activation", self.activation, [name for name in ACTIVATIONS if name != "swiglu"])

    @property
    def widths(self) -> tuple[int, ...]:
        """Of the flattened image, each hidden layer and the logits."""
        return math.prod(self.image_shape), *self.hidden_sizes, self.num_classes


@printed_as_tree
class MLP(nnx.Module):
    """Flattens each image, then applies hidden layers and a head."""

    def __init__(self, config: MLPConfig, *, rngs: nnx.Rngs) -> None:
        *hidden, head = (layers.Linear.init(rngs.params(), *shape) for shape in pairwise(config.widths))
        self.config = config
        self.hidden = parameters(hidden)
        self.head = parameters(head)

    def __call__(
        self, images: Float[Array, "batch height width channels"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "batch num_classes"]:
        """The logits of each class. A `key` makes it a training call, with dropout."""
        model, config = nnx.as_pure(self), self.config
        check_shape("The batch of images", images.shape, "batch", *config.image_shape)
        x = images.reshape(len(images), config.widths[0]).astype(config.compute_dtype(weights_dtype(model)))
        for linear, dropout_key in zip(model.hidden, split_key(key, len(model.hidden)), strict=True):
            x = ops.dropout(ACTIVATIONS[config.activation](linear(x)), config.dropout, dropout_key)
        return model.head(x)
