"""The definition in `jax.numpy`, which holds all logits. A negative label marks a row to leave out."""

import jax
import jax.numpy as jnp


def logits(hidden: jax.Array, table: jax.Array, bias: jax.Array | None) -> jax.Array:
    """In at least float32."""
    product = jnp.dot(hidden, table.T, preferred_element_type=jnp.promote_types(hidden.dtype, jnp.float32))
    return product if bias is None else product + bias[None].astype(product.dtype)


def log_probabilities(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Those of all classes, and those of the labels."""
    every = jax.nn.log_softmax(logits)
    return every, jnp.take_along_axis(every, labels[:, None], 1, mode="clip")[:, 0]


def total(hidden: jax.Array, table: jax.Array, bias: jax.Array | None, labels: jax.Array) -> jax.Array:
    own = log_probabilities(logits(hidden, table.astype(hidden.dtype), bias), jnp.maximum(labels, 0))[1]
    return jnp.where(labels < 0, 0, -own).sum()
