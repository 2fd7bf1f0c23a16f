"""Losses, computed in at least float32."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import checkify
from jaxtyping import Array, Float, Int

from nnjax.checks import check_fraction, check_shape
from nnjax.ops import log_softmax, widen

__all__ = ["Total", "cross_entropy", "cross_entropy_total", "mse"]


class Total(NamedTuple):
    """A sum and the number of its terms. Add the totals of batches, then take the mean, to weigh all terms alike."""

    sum: Float[Array, ""]
    count: Int[Array, ""]  # type: ignore[assignment]  # Hides tuple.count.

    def __add__(self, other: "Total") -> "Total":  # type: ignore[override]
        return Total(self.sum + other.sum, self.count + other.count)

    @property
    def mean(self) -> Float[Array, ""]:
        """sum / count, or 0 if there are no terms."""
        return self.sum / jnp.maximum(self.count, 1)


def mse(prediction: Array, target: Array) -> Float[Array, ""]:
    """The mean of (prediction − target)² over all elements. The shapes must be equal: nothing is broadcast."""
    check_shape("mse's target", jnp.shape(target), *jnp.shape(prediction))
    return jnp.square(widen(prediction) - widen(target)).mean()


def cross_entropy(
    logits: Float[Array, "... classes"],
    labels: Int[Array, "..."] | Float[Array, "... classes"],
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Float[Array, ""]:
    """The mean of −Σ target·log_softmax(logits) over the rows that are not ignored.

    `labels` holds class numbers, or a distribution shaped like the logits. A row is ignored, whatever its logits hold,
    if its label is `ignore_index` or its distribution is all zero. Any other label out of range gives NaN.
    Smoothing by ε moves that share of each target evenly onto all classes.

    If every row is ignored, the loss is 0, or an error under `jax.experimental.checkify`.
    """
    total = cross_entropy_total(logits, labels, ignore_index, label_smoothing)
    checkify.debug_check(total.count > 0, "cross_entropy has no label to score: all are ignored.")
    return total.mean


def cross_entropy_total(
    logits: Float[Array, "... classes"],
    labels: Int[Array, "..."] | Float[Array, "... classes"],
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Total:
    """The sum and the count whose quotient is `cross_entropy`."""
    check_fraction("label_smoothing", label_smoothing)
    check_shape("logits", logits.shape, ..., "classes")
    labels = jnp.asarray(labels)
    if labels.shape == logits.shape:
        targets, scored, in_range = labels, (labels != 0).any(-1), jnp.array(True)
    elif labels.shape == logits.shape[:-1] and jnp.issubdtype(labels.dtype, jnp.integer):
        labels = labels.astype(int)  # An unsigned dtype cannot hold `ignore_index`.
        targets = labels[..., None] == jax.lax.broadcasted_iota(labels.dtype, logits.shape, labels.ndim)
        scored, in_range = labels != ignore_index, (labels >= 0) & (labels < logits.shape[-1])
    else:
        raise ValueError(
            f"The labels are {labels.dtype} of shape {list(labels.shape)}, but logits of shape {list(logits.shape)} "
            f"need integers of shape {list(logits.shape[:-1])}, or a distribution of shape {list(logits.shape)}."
        )
    log_probabilities = log_softmax(jnp.where(scored[..., None], widen(logits), 0))
    targets = targets.astype(log_probabilities.dtype)
    if label_smoothing:
        targets = (1 - label_smoothing) * targets + label_smoothing / logits.shape[-1]
    ruled_out = (targets == 0) & (log_probabilities == -jnp.inf)  # 0·log 0 is 0.
    losses = -(targets * jnp.where(ruled_out, 0, log_probabilities)).sum(-1)
    weights = jnp.where(scored, jnp.where(in_range, 1, jnp.nan), 0)
    return Total((losses * weights).sum(), scored.sum())
