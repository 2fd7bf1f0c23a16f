"""A chunk's scores on Hopper: the product's epilogue stores exp(logit − offset), and no pass reads logits again.

bfloat16 has the range of float32, so the offset need only be near the row's largest logit, and the label's own logit
is known beforehand. Only if some row's loss exceeds `REACH` is the chunk computed again, from the true maxima.
"""

import dataclasses

import jax
import jax.numpy as jnp

from pallas_kernels.linear_cross_entropy.chunks import Scores
from pallas_kernels.product.api import Product
from pallas_kernels.product.epilogue import Operands, Results

REACH = 50.0  # nats; exp overflows at 88


def _exponentiate(operands: Operands) -> Results:
    """Leaves out the label's own class, so that a small loss is not the difference of two large numbers."""
    (product,), _, (offsets, labels), (classes, *bias) = operands
    logits = jnp.where(classes == labels, -jnp.inf, sum(bias, product))
    weights = jnp.exp(logits - offsets)
    return Results([weights], row_sums=[weights], row_maxima=[logits])


def score(hidden: jax.Array, table: jax.Array, bias: jax.Array | None, labels: jax.Array, fp8: bool) -> Scores:
    own = (hidden.astype(jnp.float32) * table.at[labels].get(mode="clip").astype(jnp.float32)).sum(1)
    own = own if bias is None else own + bias.at[labels].get(mode="clip").astype(jnp.float32)
    per_column = [jnp.arange(len(table)), *([] if bias is None else [bias])]
    product = Product("head", _exponentiate, [hidden], [table], per_row=[own, labels], per_column=per_column, fp8=fp8)
    parts = product.overwrite(product.allocate(), True)

    peaks = product.reduce(parts).row_maxima[0]
    far = peaks - own > REACH
    offsets = jnp.where(far, peaks, own)
    results = product.reduce(dataclasses.replace(product, per_row=[offsets, labels]).overwrite(parts, far.any()))

    others = results.row_sums[0]
    chosen = results.matrices[0].at[jnp.arange(len(labels)), labels]
    slopes = chosen.set(-others.astype(hidden.dtype), unique_indices=True, mode="clip")
    losses = jnp.where(far, jnp.log(others) + offsets - own, jnp.log1p(others))
    return Scores(losses, slopes, 1 / (others + ~far))
