"""Muon's direction: momentum, orthogonalised."""

import math
from collections.abc import Sequence

import jax
import numpy as np
import optax

from nnjax.optim.moments import MomentumState, accumulate, cast_like, zero_moments
from nnjax.optim.orthogonal import newton_schulz
from nnjax.optim.roles import Axes, Matrices, Roles
from nnjax.optim.settings import Scalar, decay_rate, non_negative


def scale_by_muon(
    momentum: Scalar = 0.95,
    nesterov: bool = True,
    ns_steps: int = 5,
    ns_eps: Scalar = 1e-7,
    *,
    matrices: Matrices | None = None,
    stacked: str | Sequence[str] = (),
) -> optax.GradientTransformation:
    """Replace the gradient g of an m × n matrix with `0.2·√max(m, n)·newton_schulz(u)`, and any other with u."""
    momentum, ns_eps = decay_rate("momentum", momentum), non_negative("ns_eps", ns_eps)
    if ns_steps < 1:
        raise ValueError(f"ns_steps must be 1 or more, but it is {ns_steps}.")
    roles = Roles(matrices, stacked)

    def orthogonalise(direction: jax.Array, axes: Axes) -> jax.Array:
        groups = [[i for i, axis in enumerate(axes) if axis == kind] for kind in ("stack", "in", "out")]
        order = [i for group in groups for i in group]
        moved = direction.transpose(order)
        folded = moved.reshape([math.prod(direction.shape[i] for i in group) for group in groups])
        result = 0.2 * math.sqrt(max(folded.shape[1:])) * newton_schulz(folded, ns_steps, ns_eps)
        return result.reshape(moved.shape).transpose(np.argsort(order))

    def init(params: optax.Params) -> MomentumState:
        roles(params)
        return MomentumState(zero_moments(params))

    def update(
        updates: optax.Updates, state: MomentumState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, MomentumState]:
        velocity = accumulate(state.velocity, updates, momentum, 1.0)
        leaves, tree = jax.tree.flatten(accumulate(velocity, updates, momentum, 1.0) if nesterov else velocity)
        leaves = [orthogonalise(x, axes) if axes else x for x, axes in zip(leaves, roles(updates), strict=True)]
        return cast_like(tree.unflatten(leaves), updates), MomentumState(velocity)

    return optax.GradientTransformation(init, update)
