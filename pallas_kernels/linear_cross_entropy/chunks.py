"""The loss and its gradients in one sweep over chunks of rows, so that no product is computed twice."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.linear_cross_entropy import reference
from pallas_kernels.partitioning import vary_together


class Scores(NamedTuple):
    """Each row's loss. Its gradient by the logits is its row of `slopes` times its `factor`."""

    losses: jax.Array
    slopes: jax.Array
    factors: jax.Array


Score = Callable[[jax.Array, jax.Array, jax.Array | None, jax.Array], Scores]


def score(hidden: jax.Array, table: jax.Array, bias: jax.Array | None, labels: jax.Array) -> Scores:
    every, own = reference.log_probabilities(reference.logits(hidden, table, bias), labels)
    chosen = jnp.arange(len(table))[None] == labels[:, None]
    return Scores(-own, (jnp.exp(every) - chosen).astype(hidden.dtype), jnp.ones_like(own))


def forward(
    hidden: jax.Array,
    table: jax.Array,
    bias: jax.Array | None,
    labels: jax.Array,
    score: Score,
    most_rows: int,
    class_multiple: int,
) -> tuple[jax.Array, tuple]:
    """The total loss, and its gradients by `hidden`, `table` and `bias`."""
    (rows, width), classes, wide = hidden.shape, len(table), jnp.promote_types(hidden.dtype, jnp.float32)
    chunks = -(-rows // most_rows)
    spare_rows, spare_classes = -rows % (chunks * (8 if chunks > 1 else 1)), -classes % class_multiple
    table, offsets = jnp.pad(table.astype(hidden.dtype), ((0, spare_classes), (0, 0))), bias
    if spare_classes:  # which can never be chosen
        offsets = jnp.zeros(classes, wide) if bias is None else bias.astype(wide)
        offsets = jnp.pad(offsets, (0, spare_classes), constant_values=-jnp.inf)

    def add_chunk(sums: tuple, chunk: tuple[jax.Array, jax.Array]) -> tuple[tuple, tuple]:
        (d_table, d_bias), (hidden, labels) = sums, chunk
        losses, slopes, factors = score(hidden, table, offsets, jnp.maximum(labels, 0))
        factors = jnp.where(labels < 0, 0, factors)[:, None]
        d_table += jnp.dot(slopes.T, (hidden * factors).astype(hidden.dtype), preferred_element_type=wide)
        d_bias = None if bias is None else d_bias + (slopes * factors).sum(0)
        d_hidden = jnp.dot(slopes, table, preferred_element_type=wide) * factors
        return (d_table, d_bias), (jnp.where(labels < 0, 0, losses).sum(), d_hidden.astype(hidden.dtype))

    zeros = jnp.zeros(table.shape, wide), None if bias is None else jnp.zeros(len(table), wide)
    pieces = (
        jnp.pad(hidden, ((0, spare_rows), (0, 0))).reshape(chunks, -1, width),
        jnp.pad(labels, (0, spare_rows), constant_values=-1).reshape(chunks, -1),
    )
    sums, (losses, d_hidden) = jax.lax.scan(add_chunk, vary_together(zeros, hidden), pieces)
    return losses.sum(), (d_hidden.reshape(-1, width)[:rows], *jax.tree.map(lambda x: x[:classes], sums))


def backward(saved: tuple, d_total: jax.Array, arguments: Any) -> tuple:
    return jax.tree.map(lambda gradient, x: (gradient * d_total).astype(x.dtype), saved, arguments)
