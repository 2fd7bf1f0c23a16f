"""The compiled steps: plain `jax.jit` over nested dicts, which take little Python to call."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import optax
from flax import nnx

from nnjax.losses import Total
from nnjax.training.objectives import Objective


class Weights(NamedTuple):
    params: Any
    others: Any
    """The variables that are not trained, such as BatchNorm's statistics."""


def split(model: nnx.Module) -> tuple[nnx.GraphDef, Weights]:
    params, others = nnx.state(model, nnx.Param, ...)
    return nnx.graphdef(model), Weights(nnx.to_pure_dict(params), nnx.to_pure_dict(others))


def make_train_step(
    graph: nnx.GraphDef, optimizer: optax.GradientTransformation, objective: Objective, seed: int
) -> Callable[[Weights, optax.OptState, Any, int], tuple[Weights, optax.OptState, Total]]:
    """One update, which reuses the memory of the weights and the optimizer's state."""

    def mean_loss(params: Any, others: Any, batch: Any, key: jax.Array) -> tuple[jax.Array, tuple[Total, Any]]:
        model = nnx.merge(graph, params, others)
        loss = objective(model, batch, key)["loss"]
        return loss.mean, (loss, split(model)[1].others)

    @partial(jax.jit, donate_argnums=(0, 1))
    def train_step(
        weights: Weights, state: optax.OptState, batch: Any, step: int
    ) -> tuple[Weights, optax.OptState, Total]:
        key = jax.random.fold_in(jax.random.key(seed), step)
        gradients, (loss, others) = jax.grad(mean_loss, has_aux=True)(*weights, batch, key)
        updates, state = optimizer.update(gradients, state, weights.params)
        return Weights(optax.apply_updates(weights.params, updates), others), state, loss

    return train_step


def make_eval_step(graph: nnx.GraphDef, objective: Objective) -> Callable[[Weights, Any], dict[str, Total]]:
    return jax.jit(lambda weights, batch: objective(nnx.merge(graph, *weights), batch, None))
