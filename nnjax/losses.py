"""Losses, computed in at least float32."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Real

import pallas_kernels
from nnjax.checks import check_fraction, check_shape
from nnjax.ops import float_dtype, take_rows, widen
from nnjax.value_checks import checked_positive
from pallas_kernels.partitioning import under_explicit_axes

__all__ = ["Total", "cross_entropy", "cross_entropy_total", "linear_cross_entropy", "linear_cross_entropy_total", "mse"]


class Total(NamedTuple):
    """A sum and the number of its terms, or the sum of their weights. Add batches' totals, and then take the mean."""

    sum: Float[Array, ""]
    count: Real[Array, ""]  # type: ignore[assignment]  # Hides tuple.count.

    def __add__(self, other: "Total") -> "Total":  # type: ignore[override]
        return Total(self.sum + other.sum, self.count + other.count)

    @property
    def mean(self) -> Float[Array, ""]:
        """sum / count, or 0 if there are no terms."""
        return self.sum / (self.count + (self.count == 0))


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
    return Total(total.sum, checked_positive(total.count, "cross_entropy has no label to score: all are ignored.")).mean


def cross_entropy_total(
    logits: Float[Array, "... classes"],
    labels: Int[Array, "..."] | Float[Array, "... classes"],
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Total:
    """The sum and the count whose quotient is `cross_entropy`."""
    check_fraction("label_smoothing", label_smoothing)
    check_shape("logits", logits.shape, ..., "classes")
    logits, labels = widen(logits), jnp.asarray(labels)
    dense = labels.shape == logits.shape
    if not dense and (labels.shape != logits.shape[:-1] or not jnp.issubdtype(labels.dtype, jnp.integer)):
        raise ValueError(
            f"The labels are {labels.dtype} of shape {list(labels.shape)}, but logits of shape {list(logits.shape)} "
            f"need integers of shape {list(logits.shape[:-1])}, or a distribution of shape {list(logits.shape)}."
        )
    labels = labels.astype(logits.dtype) if dense else labels.astype(int)[..., None]
    scored = (labels != (0 if dense else ignore_index)).any(-1, keepdims=True)

    # Ignored rows are cleared before any arithmetic that would carry their NaNs into the gradient.
    peak = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    shifted = jnp.where(scored, logits - peak, 0) if dense else _cleared_if_differentiated(scored, logits - peak)
    log_total = jnp.log(jnp.exp(shifted).sum(-1, keepdims=True))
    if dense:
        ruled_out = (labels == 0) & (shifted == -jnp.inf)  # 0·log 0 is 0.
        losses = (labels * (log_total - jnp.where(ruled_out, 0, shifted))).sum(-1, keepdims=True)
    else:
        own = under_explicit_axes(jnp.take_along_axis, "m_", "m_", logits, labels, axis=-1, mode="clip")
        losses = log_total - (own - peak)
        losses *= jnp.where(scored & ((labels < 0) | (labels >= logits.shape[-1])), jnp.nan, 1)
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + label_smoothing * (log_total - shifted.mean(-1, keepdims=True))
    return Total(jnp.where(scored, losses, 0).sum(), scored.sum())


@jax.custom_jvp
def _cleared_if_differentiated(kept: Array, x: Array) -> Array:
    """Clearing splits a CPU's fused softmax, which doubles the time of the loss alone."""
    return x


@_cleared_if_differentiated.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    kept, x = primals
    return jnp.where(kept, x, 0), jnp.where(kept, tangents[1], 0)


def linear_cross_entropy(
    hidden: Float[Array, "... width"],
    kernel: Float[Array, "width classes"],
    labels: Int[Array, "..."],
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    *,
    bias: Float[Array, " classes"] | None = None,
    fp8: bool = False,
) -> Float[Array, ""]:
    """`cross_entropy(hidden @ kernel + bias, labels)` for integer labels, holding one chunk of the logits at a time.

    The products are in the dtype of `hidden`, or with `fp8` as in `layers.Linear`.
    If every row is ignored, the loss is 0.
    """
    return linear_cross_entropy_total(hidden, kernel, labels, ignore_index, label_smoothing, bias=bias, fp8=fp8).mean


def linear_cross_entropy_total(
    hidden: Float[Array, "... width"],
    kernel: Float[Array, "width classes"],
    labels: Int[Array, "..."],
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    *,
    bias: Float[Array, " classes"] | None = None,
    fp8: bool = False,
) -> Total:
    """The sum and the count whose quotient is `linear_cross_entropy`."""
    check_fraction("label_smoothing", label_smoothing)
    check_shape("kernel", kernel.shape, "width", "classes")
    hidden, labels = jnp.asarray(hidden, float_dtype(hidden)), jnp.asarray(labels)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise ValueError(f"The labels are {labels.dtype}, but must be integers. For distributions, use cross_entropy.")
    labels = labels.astype(int)
    scored = labels != ignore_index
    labels = jnp.where(scored, jnp.where(labels < 0, kernel.shape[1], labels), -1)  # Out of range, they give NaN.
    total = pallas_kernels.linear_cross_entropy(hidden, kernel, labels, bias=bias, fp8=fp8)
    if label_smoothing:  # adds that share of the gap between the label's logit and the mean logit
        table = widen(kernel).T
        gaps = (jnp.where(scored[..., None], widen(hidden), 0) * _above_mean(table, labels)).sum(-1)
        gaps = gaps if bias is None else gaps + _above_mean(widen(bias), labels)
        total += label_smoothing * jnp.where(scored, gaps, 0).sum()
    return Total(total, scored.sum())


def _above_mean(table: Array, labels: Array) -> Array:
    return take_rows(table - table.mean(0, keepdims=True), jnp.maximum(labels, 0))
