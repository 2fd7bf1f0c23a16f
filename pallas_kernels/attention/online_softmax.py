"""Softmax-weighted averages, block by block.

The state of some scores `s` and values `v` is `(maximum, mass, total)`: `m = max(s)`, `Σ exp(s - m)` and
`Σ exp(s - m) v`. The first two have shape `[..., 1]` and the last `[..., width]`. No scores give `(-inf, 0, 0)`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import checkify

State = tuple[jax.Array, jax.Array, jax.Array]


def exp_below(scores: jax.Array, maximum: jax.Array) -> jax.Array:
    """`exp(scores - maximum)`, which is 0 where both are -inf. A `where` would split a CPU's fused softmax."""
    return jnp.exp(scores - jnp.maximum(maximum, jnp.finfo(jnp.result_type(maximum, 0.0)).min))


def block_state(scores: jax.Array, weigh_values: Callable[[jax.Array], jax.Array]) -> State:
    """The state of one block of `scores`, along their last axis. `weigh_values(weights)` sums the values."""
    maximum = jax.lax.stop_gradient(scores).max(-1, keepdims=True)
    weights = exp_below(scores, maximum)
    return maximum, weights.sum(-1, keepdims=True), weigh_values(weights)


def merge_softmax(
    maximum1: jax.Array, mass1: jax.Array, total1: jax.Array, maximum2: jax.Array, mass2: jax.Array, total2: jax.Array
) -> State:
    """The state of two blocks together. Either or both may be empty."""
    maximum = jnp.maximum(maximum1, maximum2)
    weight1, weight2 = exp_below(maximum1, maximum), exp_below(maximum2, maximum)
    return maximum, weight1 * mass1 + weight2 * mass2, weight1 * total1 + weight2 * total2


def average(state: State) -> jax.Array:
    """The weighted average of the values; zero for an empty state."""
    _, mass, total = state
    return total / jnp.where(mass == 0, 1, mass)


def log_normalizer(state: State) -> jax.Array:
    """`log Σ exp(s)`, and +inf for an empty state, so that weights recomputed from it are 0."""
    maximum, mass, _ = state
    return jnp.where(mass == 0, jnp.inf, maximum + jnp.log(mass))


def finish_softmax(state: State) -> jax.Array:
    """The weighted average of the values.

    Under `checkify`, a mass that is not positive and finite, or a total that is not finite, is an error.
    Otherwise nothing is checked, and an empty state gives zero.
    """
    _, mass, total = state
    valid = jnp.all(jnp.isfinite(mass) & (mass > 0)) & jnp.all(jnp.isfinite(total))
    checkify.debug_check(valid, "a softmax state needs a positive, finite mass and a finite total")
    return average(state)
