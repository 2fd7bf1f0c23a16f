"""Muon's direction: momentum, orthogonalised."""

import math
from collections.abc import Sequence

import jax
import optax
from jax.typing import DTypeLike

from nnjax.optim.batching import folded_shape, orthogonalise
from nnjax.optim.moments import MomentumState, accumulate, cast_like, zero_moments
from nnjax.optim.orthogonal import COEFFICIENTS, Coefficients, Iteration
from nnjax.optim.roles import Matrices, Roles
from nnjax.optim.settings import Scalar, decay_rate


def scale_by_muon(
    momentum: Scalar = 0.95,
    nesterov: bool = True,
    ns_steps: int | None = None,
    ns_eps: Scalar = 1e-7,
    *,
    ns_coefficients: Coefficients = COEFFICIENTS,
    ns_dtype: DTypeLike | None = None,
    matrices: Matrices | None = None,
    stacked: str | Sequence[str] = (),
) -> optax.GradientTransformation:
    """Replace each gradient g with its momentum, orthogonalised if it is a matrix (Jordan et al., 2024).

        v ← μ·v + g
        u = g + μ·v with `nesterov`, else v
        u ← 0.2·√max(m, n)·newton_schulz(u) for an m × n matrix with m, n > 1

    Args:
        ns_steps, ns_eps, ns_coefficients, ns_dtype: the arguments of `newton_schulz`. There are 5 steps by default.
        matrices: how kernels of higher rank fold into matrices, such as `{"conv/kernel": "in in in out"}`. None in
            place of the axes leaves a parameter out. Each key is a shell-style pattern for parts of a name, and the
            first that matches counts.
        stacked: a pattern, or several, for parameters whose first axis counts blocks.
    """
    momentum = decay_rate("momentum", momentum)
    iteration = Iteration.create(ns_steps, ns_eps, ns_coefficients, ns_dtype)
    roles = Roles(matrices, stacked)

    def init(params: optax.Params) -> MomentumState:
        roles(params)  # raises for a kernel that needs `matrices`
        return MomentumState(zero_moments(params))

    def update(
        updates: optax.Updates, state: MomentumState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, MomentumState]:
        velocity = accumulate(state.velocity, updates, momentum, 1.0)
        leaves, tree = jax.tree.flatten(accumulate(velocity, updates, momentum, 1.0) if nesterov else velocity)
        chosen = {i: axes for i, axes in enumerate(roles(updates)) if axes}
        results = orthogonalise([leaves[i] for i in chosen], tuple(chosen.values()), iteration)
        for (i, axes), result in zip(chosen.items(), results, strict=True):
            leaves[i] = 0.2 * math.sqrt(max(folded_shape(result.shape, axes)[1:])) * result
        return cast_like(jax.tree.unflatten(tree, leaves), updates), MomentumState(velocity)

    return optax.GradientTransformation(init, update)
