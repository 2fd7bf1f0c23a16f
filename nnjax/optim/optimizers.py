"""The named optimizers. In each rule p is a parameter, g its gradient and η the learning rate or its schedule."""

from collections.abc import Sequence
from typing import Any

import jax
import optax
from jax.typing import DTypeLike

from nnjax.optim.moments import scale_by_adam, scale_by_momentum
from nnjax.optim.orthogonal import COEFFICIENTS, Coefficients
from nnjax.optim.orthogonal_momentum import scale_by_muon
from nnjax.optim.roles import Matrices, Roles
from nnjax.optim.settings import Scalar, non_negative

type LearningRate = Scalar | optax.Schedule


def sgd(learning_rate: LearningRate) -> optax.GradientTransformation:
    """Stochastic gradient descent: `p ← p − η·g`."""
    return _descend(learning_rate)


def sgd_momentum(learning_rate: LearningRate, beta: Scalar = 0.9) -> optax.GradientTransformation:
    """SGD on averaged gradients: `v ← β·v + (1 − β)·g`, then `p ← p − η·v`.

    It equals `optax.sgd` with `momentum=β` at (1 − β) times the rate.
    """
    return _descend(learning_rate, scale_by_momentum(beta))


def adam(
    learning_rate: LearningRate, b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8
) -> optax.GradientTransformation:
    """Adam: `p ← p − η·m̂ / (√v̂ + ε)`, with the moments of `scale_by_adam`."""
    return _descend(learning_rate, scale_by_adam(b1, b2, eps))


def adamw(
    learning_rate: LearningRate,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.01,
    mask: Any = None,
) -> optax.GradientTransformation:
    """Adam with decoupled decay λ: `p ← (1 − η·λ)·p − η·m̂ / (√v̂ + ε)`.

    `mask` is a tree of booleans, or a function such as `decay_mask` that makes one; without it everything decays.
    """
    return _descend(learning_rate, scale_by_adam(b1, b2, eps), _decay(weight_decay, mask))


def muon(
    learning_rate: LearningRate,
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
    """Muon on every matrix, and momentum on the rest: `p ← p − η·u`, with the u and the options of `scale_by_muon`."""
    return _descend(
        learning_rate,
        scale_by_muon(
            momentum,
            nesterov,
            ns_steps,
            ns_eps,
            ns_coefficients=ns_coefficients,
            ns_dtype=ns_dtype,
            matrices=matrices,
            stacked=stacked,
        ),
    )


def muon_adamw(
    learning_rate: LearningRate,
    momentum: Scalar = 0.95,
    nesterov: bool = True,
    ns_steps: int | None = None,
    ns_eps: Scalar = 1e-7,
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    adamw_scale: Scalar = 1.0,
    weight_decay: Scalar = 0.01,
    mask: Any = None,
    ns_coefficients: Coefficients = COEFFICIENTS,
    ns_dtype: DTypeLike | None = None,
    matrices: Matrices | None = None,
    stacked: str | Sequence[str] = (),
) -> optax.GradientTransformation:
    """Muon on hidden matrices, and AdamW on embeddings, the head and vectors: `p ← (1 − η·λ)·p − η·u`.

    u comes from `scale_by_muon`, or is `adamw_scale` times that of `scale_by_adam`. One `mask` limits the decay on
    both halves. `parameter_groups` lists the halves, and `matrices` moves parameters between them.
    """
    roles = Roles(matrices, stacked, hidden_only=True)
    halves = {
        "muon": scale_by_muon(
            momentum,
            nesterov,
            ns_steps,
            ns_eps,
            ns_coefficients=ns_coefficients,
            ns_dtype=ns_dtype,
            matrices=matrices,
            stacked=stacked,
        ),
        "adamw": optax.chain(scale_by_adam(b1, b2, eps), optax.scale(non_negative("adamw_scale", adamw_scale))),
    }

    def labels(params: optax.Params) -> Any:
        return jax.tree.unflatten(jax.tree.structure(params), ["muon" if axes else "adamw" for axes in roles(params)])

    return _descend(learning_rate, optax.partition(halves, labels), _decay(weight_decay, mask))


def _decay(weight_decay: Scalar, mask: Any) -> optax.GradientTransformation:
    return optax.add_decayed_weights(non_negative("weight_decay", weight_decay), mask)


def _descend(learning_rate: LearningRate, *pieces: optax.GradientTransformation) -> optax.GradientTransformation:
    rate = learning_rate if callable(learning_rate) else non_negative("learning_rate", learning_rate)
    return optax.chain(*pieces, optax.scale_by_learning_rate(rate))
