"""The norm of all gradients together, and clipping by it."""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import optax

from nnjax.ops import widen


def global_norm(tree: Any) -> jax.Array:
    """Squares of equal shape are added before they are reduced: one kernel for each shape, not two for each array."""
    squares = defaultdict(list)
    for leaf in jax.tree.leaves(tree):
        if jnp.issubdtype(leaf.dtype, jnp.inexact):
            squares[leaf.shape].append(jnp.square(widen(leaf)))
    return jnp.sqrt(sum(jnp.sum(sum(group)) for group in squares.values()))


def clip_by_global_norm(limit: float) -> optax.GradientTransformation:
    """Scale the gradients down to a norm of `limit`, if theirs is larger."""

    def clip(gradients: Any, _: Any) -> Any:
        factor = limit / jnp.maximum(global_norm(gradients), limit)
        return jax.tree.map(lambda gradient: (gradient * factor).astype(gradient.dtype), gradients)

    return optax.stateless(clip)
