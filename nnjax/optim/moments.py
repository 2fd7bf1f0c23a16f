"""Moving averages of gradients, kept in at least float32."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from nnjax.optim.roles import name_of
from nnjax.optim.settings import Scalar, decay_rate, non_negative


class MomentumState(NamedTuple):
    velocity: optax.Updates


class AdamState(NamedTuple):
    steps: jax.Array
    mean: optax.Updates
    mean_square: optax.Updates


def zero_moments(params: optax.Params) -> optax.Updates:
    """Zeros with the shapes and shardings of `params`, in at least float32."""

    def zeros(path: jax.tree_util.KeyPath, param: jax.Array) -> jax.Array:
        dtype = jnp.result_type(param)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(
                f"Parameter {name_of(path)!r} is {dtype}, and only real floating-point parameters can be trained. "
                "Cast it, or leave it out of the tree that the optimizer gets."
            )
        return jnp.zeros_like(param, jnp.promote_types(dtype, jnp.float32))

    return jax.tree.map_with_path(zeros, params)


def accumulate(
    moments: optax.Updates, grads: optax.Updates, keep: Scalar, add: Scalar, power: int = 1
) -> optax.Updates:
    """`keep·moment + add·gradᵖᵒʷᵉʳ` for each leaf, in the moment's dtype."""
    return jax.tree.map(
        lambda m, g: (keep * m + add * jnp.asarray(g, m.dtype) ** power).astype(m.dtype), moments, grads
    )


def cast_like(updates: optax.Updates, grads: optax.Updates) -> optax.Updates:
    """Give updates their gradients' dtypes, as wrappers that choose between the two need."""
    return jax.tree.map(lambda u, g: u.astype(jnp.result_type(g)), updates, grads)


def scale_by_momentum(beta: Scalar = 0.9) -> optax.GradientTransformation:
    """Replace the gradient g with its moving average `v ← β·v + (1 − β)·g`."""
    beta = decay_rate("beta", beta)

    def update(
        updates: optax.Updates, state: MomentumState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, MomentumState]:
        velocity = accumulate(state.velocity, updates, beta, 1 - beta)
        return cast_like(velocity, updates), MomentumState(velocity)

    return optax.GradientTransformation(lambda params: MomentumState(zero_moments(params)), update)


def scale_by_adam(b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8) -> optax.GradientTransformation:
    """Replace the gradient g at step t with `m̂ / (√v̂ + ε)` (Kingma and Ba, 2015).

    m ← β₁·m + (1 − β₁)·g      m̂ = m / (1 − β₁ᵗ)
    v ← β₂·v + (1 − β₂)·g²     v̂ = v / (1 − β₂ᵗ)
    """
    b1, b2, eps = decay_rate("b1", b1), decay_rate("b2", b2), non_negative("eps", eps)

    def init(params: optax.Params) -> AdamState:
        return AdamState(jnp.zeros((), jnp.int32), zero_moments(params), zero_moments(params))

    def update(
        updates: optax.Updates, state: AdamState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, AdamState]:
        steps = jnp.asarray(optax.safe_increment(state.steps))
        mean = accumulate(state.mean, updates, b1, 1 - b1)
        mean_square = accumulate(state.mean_square, updates, b2, 1 - b2, power=2)
        # 1 − βᵗ, without the cancellation that costs float32 four digits at β = 0.999.
        weight1, weight2 = (-jnp.expm1(steps * jnp.log1p(b - 1)) for b in (b1, b2))
        # XLA merges the kernels of leaves with equal shapes if they read one array that is not a scalar.
        factors = jnp.stack([jnp.sqrt(weight2) / weight1, jnp.sqrt(weight2) * eps])
        gain, floor = jax.lax.optimization_barrier(factors)

        def direction(m: jax.Array, v: jax.Array) -> jax.Array:
            least = jnp.maximum(floor.astype(m.dtype), jnp.finfo(m.dtype).tiny)
            return gain.astype(m.dtype) * m / (jnp.sqrt(v) + least)

        return cast_like(jax.tree.map(direction, mean, mean_square), updates), AdamState(steps, mean, mean_square)

    return optax.GradientTransformation(init, update)
