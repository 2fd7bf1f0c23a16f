"""A chunk's scores on Hopper: the product's epilogue stores exp(logit − offset), and no pass reads logits again.

bfloat16 has the range of float32, so the offset need only be near the row's largest logit, and the label's own logit
is known beforehand. Only if some row's loss exceeds `REACH` is the chunk computed again, from the true maxima.
"""

import dataclasses

import jax
import jax.numpy as jnp

from pallas_kernels.hopper_product import Operands, Product, Results
from pallas_kernels.linear_cross_entropy.chunks import Scores

REACH = 50.0  # nats; exp overflows at 88


def _exponentiate(operands: Operands) -> Results:
    logits = sum(operands.per_column, operands.products[0])
    weights = jnp.exp(logits - operands.per_row[0])
    return Results([weights], row_sums=[weights], row_maxima=[logits])


def score(hidden: jax.Array, table: jax.Array, bias: jax.Array | None, labels: jax.Array) -> Scores:
    own = (hidden.astype(jnp.float32) * table.at[labels].get(mode="clip").astype(jnp.float32)).sum(1)
    own = own if bias is None else own + bias.at[labels].get(mode="clip").astype(jnp.float32)
    product = Product(
        "head", _exponentiate, [hidden], [table], per_row=[own], per_column=[] if bias is None else [bias]
    )
    parts = product.overwrite(product.allocate(), True)

    peaks = product.reduce(parts).row_maxima[0]
    far = jnp.abs(peaks - own) > REACH
    offsets = jnp.where(far, peaks, own)
    results = product.reduce(dataclasses.replace(product, per_row=[offsets]).overwrite(parts, far.any()))

    weight = jnp.exp(jnp.minimum(own - offsets, 0))
    mass = jnp.maximum(results.row_sums[0], weight)
    chosen = results.matrices[0].at[jnp.arange(len(labels)), labels]
    slopes = chosen.set((weight - mass).astype(hidden.dtype), unique_indices=True, mode="clip")
    return Scores(jnp.log(mass) + jnp.maximum(offsets - own, 0), slopes, 1 / mass)
