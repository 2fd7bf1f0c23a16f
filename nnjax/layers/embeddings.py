"""Layers that turn tokens, positions and images into vectors."""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nnjax import ops
from nnjax.checks import check_shape, check_sizes
from nnjax.layers.initializers import normal
from nnjax.layers.linear import Linear
from nnjax.layers.pytree import layer, static


@layer
class Embedding:
    """A table with one learned vector for each id. An id outside it gives NaN, never another id's vector."""

    embedding: Float[Array, "ids width"]

    @classmethod
    def init(cls, key: PRNGKeyArray, num_embeddings: int, d_model: int) -> Self:
        """Vectors drawn from N(0, 0.02²)."""
        check_sizes(num_embeddings=num_embeddings, d_model=d_model)
        return cls(normal(key, (num_embeddings, d_model), std=0.02))

    def __call__(self, ids: Int[Array, "..."]) -> Float[Array, "... width"]:
        ids = jnp.asarray(ids)
        if not jnp.issubdtype(ids.dtype, jnp.integer):
            raise ValueError(f"Embedding's ids are {ids.dtype}, but must be integers.")
        return ops.take_rows(self.embedding, ids)


@layer
class PositionalEncoding:
    """Adds each position's vector to the input: fixed sinusoids, or the rows of a learned `table`."""

    table: Embedding | None
    d_model: int = static()

    @classmethod
    def init(cls, d_model: int) -> Self:
        """Sinusoids, which have no parameters and no longest length."""
        check_sizes(d_model=d_model)
        return cls(None, d_model)

    @classmethod
    def learned(cls, key: PRNGKeyArray, d_model: int, max_len: int) -> Self:
        return cls(Embedding.init(key, max_len, d_model), d_model)

    def __call__(
        self, x: Float[Array, "batch length width"], positions: Int[Array, "*batch length"] | None = None
    ) -> Float[Array, "batch length width"]:
        check_shape("PositionalEncoding's input", x.shape, "batch", "length", self.d_model)
        batch, length, _ = x.shape
        dtype = ops.float_dtype(x)
        if self.table is None:
            return x + ops.sinusoids(ops.per_token(positions, batch, length), self.d_model, dtype)
        if positions is None and length > (learned := len(self.table.embedding)):
            raise ValueError(
                f"The input has length {length}, but only {learned} positions are learned. "
                "Shorten it, or build the model for a greater length."
            )
        return x + self.table(ops.per_token(positions, batch, length)).astype(dtype)


@layer
class PatchEmbedding:
    """Cuts images into square patches, row by row, and projects each one, flattened as [row, column, channel]."""

    projection: Linear
    image_shape: tuple[int, int, int] = static()
    patch_size: int = static()

    @classmethod
    def init(
        cls, key: PRNGKeyArray, image_size: int | tuple[int, int], patch_size: int, d_model: int, *, channels: int = 1
    ) -> Self:
        """`image_size` is the side of a square, or (height, width)."""
        shape = image_shape(image_size, channels)
        count_patches(shape, patch_size)
        return cls(Linear.init(key, patch_size**2 * channels, d_model), shape, patch_size)

    def __call__(self, images: Float[Array, "batch height width channels"]) -> Float[Array, "batch patches d_model"]:
        check_shape("The batch of images", images.shape, "batch", *self.image_shape)
        (batch, height, width, channels), side = images.shape, self.patch_size
        # One axis at a time: explicit mesh axes allow no more in a reshape.
        bands = images.reshape(batch, height // side, side, width, channels)
        grid = bands.reshape(batch, height // side, side, width // side, side, channels).swapaxes(2, 3)
        return self.projection(jax.lax.collapse(jax.lax.collapse(grid, 3), 1, 3))


def image_shape(image_size: int | tuple[int, int], channels: int) -> tuple[int, int, int]:
    height, width = image_size if isinstance(image_size, tuple | list) else (image_size, image_size)
    check_sizes(image_size=min(height, width), channels=channels)
    return height, width, channels


def count_patches(shape: tuple[int, int, int], patch_size: int) -> int:
    check_sizes(patch_size=patch_size)
    height, width, _ = shape
    if height % patch_size or width % patch_size:
        raise ValueError(
            f"patch_size {patch_size} does not divide images of {height}×{width}. Choose a divisor of both sides."
        )
    return height * width // patch_size**2
