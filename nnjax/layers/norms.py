"""Normalisation layers."""

import math
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from nnjax import ops
from nnjax.checks import check_choice, check_fraction, check_positive, check_shape, check_sizes
from nnjax.layers.pytree import layer, static


def _unit_scale(width: int, eps: float) -> Array:
    check_sizes(width=width)
    check_positive(eps=eps)
    return jnp.ones(width, jnp.float32)


@layer
class LayerNorm:
    """`ops.layer_norm` with a learned scale and bias."""

    scale: Float[Array, " width"]
    bias: Float[Array, " width"]
    eps: float = static()

    @classmethod
    def init(cls, width: int, *, eps: float = 1e-5) -> Self:
        return cls(_unit_scale(width, eps), jnp.zeros(width, jnp.float32), eps)

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        return ops.layer_norm(x, self.scale, self.bias, self.eps)


@layer
class RMSNorm:
    """`ops.rms_norm` with a learned scale."""

    scale: Float[Array, " width"]
    eps: float = static()

    @classmethod
    def init(cls, width: int, *, eps: float = 1e-6) -> Self:
        return cls(_unit_scale(width, eps), eps)

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        return ops.rms_norm(x, self.scale, self.eps)


class Statistics(NamedTuple):
    """BatchNorm's running estimates for each feature."""

    mean: Float[Array, " width"]
    variance: Float[Array, " width"]


@layer
class BatchNorm:
    """Normalises each feature over all other axes, leaving out the rows where `mask` is false.

    In training, `norm(x)` uses the batch's own moments and `norm.update(statistics, x)` tracks them.
    Afterwards `norm(x, statistics)` uses the tracked ones.
    """

    scale: Float[Array, " width"]
    bias: Float[Array, " width"]
    eps: float = static()
    momentum: float = static()

    @classmethod
    def init(cls, width: int, *, eps: float = 1e-5, momentum: float = 0.1) -> Self:
        """`momentum` is the weight of each new batch in the running statistics."""
        check_fraction("momentum", momentum)
        return cls(_unit_scale(width, eps), jnp.zeros(width, jnp.float32), eps, momentum)

    def initial_statistics(self) -> Statistics:
        return Statistics(jnp.zeros_like(ops.widen(self.scale)), jnp.ones_like(ops.widen(self.scale)))

    def __call__(
        self,
        x: Float[Array, "... width"],
        statistics: Statistics | None = None,
        *,
        mask: Bool[Array, "..."] | None = None,
    ) -> Float[Array, "... width"]:
        check_shape("BatchNorm's input", x.shape, ..., *self.scale.shape)
        wide = ops.widen(x)
        mean, variance = self._moments(x, mask)[0] if statistics is None else statistics
        centre, drift = _constant_and_rest(mean.astype(wide.dtype))
        gain = jax.lax.rsqrt(variance.astype(wide.dtype) + self.eps) * self.scale
        centre, gain, offset = (ops.per_feature(vector, wide) for vector in (centre, gain, self.bias - drift * gain))
        if mask is not None:  # A NaN in another row would reach every gradient.
            wide = jnp.where(mask[..., None] | jnp.isfinite(wide), wide, 0)
        return ((wide - centre) * gain + offset).astype(ops.float_dtype(x))

    def update(
        self, statistics: Statistics, x: Float[Array, "... width"], *, mask: Bool[Array, "..."] | None = None
    ) -> Statistics:
        """Move `statistics` towards the mean and the unbiased variance of `x`."""
        (mean, variance), count = self._moments(jax.lax.stop_gradient(x), mask)
        batch = Statistics(mean, variance * count / jnp.maximum(count - 1, 1))
        weight = jnp.where(count > 0, self.momentum, 0)
        return jax.tree.map(lambda old, new: (old + weight * (new - old)).astype(old.dtype), statistics, batch)

    def _moments(self, x: Array, mask: Array | None) -> tuple[Statistics, Array]:
        check_shape("BatchNorm's batch", x.shape, ..., "batch", *self.scale.shape)
        x, axes, rows = ops.widen(x), tuple(range(x.ndim - 1)), math.prod(x.shape[:-1])
        if mask is not None:
            check_shape("BatchNorm's mask", mask.shape, *x.shape[:-1])

        def average(values: Array) -> Array:
            return values.sum(axes) / max(rows, 1) if mask is None else masked_mean(values, mask, axes)

        centre, drift = _constant_and_rest(mean := average(x))
        centred = x - ops.per_feature(centre, x)
        centred = centred if mask is None else jnp.where(mask[..., None], centred, 0)
        variance = average(jnp.square(centred)) - jnp.square(drift)
        return Statistics(mean, variance), jnp.asarray(rows) if mask is None else mask.sum()


def _constant_and_rest(mean: Array) -> tuple[Array, Array]:
    """`mean` as a constant, and a zero with its derivatives. Centring on the first spares the backward pass a sum."""
    constant = jax.lax.stop_gradient(mean)
    return constant, mean - constant


def masked_mean(x: Float[Array, "... width"], mask: Bool[Array, "..."], axis: int | tuple[int, ...]) -> Array:
    """The mean of the rows where `mask` holds, or 0 if there are none."""
    mask = mask[..., None]
    return (jnp.where(mask, ops.widen(x), 0).sum(axis) / jnp.maximum(mask.sum(axis), 1)).astype(x.dtype)


Norm = LayerNorm | RMSNorm | BatchNorm
NormName = Literal["layer", "rms", "batch"]
NORMS: dict[NormName, type[Norm]] = {"layer": LayerNorm, "rms": RMSNorm, "batch": BatchNorm}


def init_norm(name: NormName, width: int, eps: float | None = None) -> Norm:
    check_choice("norm", name, NORMS)
    return NORMS[name].init(width) if eps is None else NORMS[name].init(width, eps=eps)


def initial_statistics(norm: Norm | None) -> Statistics | None:
    return norm.initial_statistics() if isinstance(norm, BatchNorm) else None


def normalize(
    norm: Norm, x: Array, statistics: Statistics | None, *, training: bool, segment_ids: Array | None
) -> tuple[Array, Array, Statistics | None]:
    """`x` for a residual stream to continue from, a norm of any kind of it, and the statistics for the next call."""
    if type(norm) is LayerNorm:
        return *ops.stream_and_norm("layer_norm", x, norm.scale, norm.bias, norm.eps), None
    if type(norm) is RMSNorm:
        return *ops.stream_and_norm("rms_norm", x, norm.scale, None, norm.eps), None
    if not isinstance(norm, BatchNorm):
        return x, norm(x), None
    mask = None if segment_ids is None else segment_ids >= 0
    if training and statistics is not None:
        return x, norm(x, mask=mask), norm.update(statistics, x, mask=mask)
    return x, norm(x, statistics, mask=mask), statistics
