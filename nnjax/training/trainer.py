"""A model in training: its state on the devices, and its way to and from a checkpoint."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from nnjax.checkpoint import Checkpoints
from nnjax.metrics import Metrics
from nnjax.sharding import Layout, snapshot
from nnjax.training.objectives import Objective
from nnjax.training.step import Outcome, State, Weights, has_finite_norm, make_eval_step, make_train_step, split
from pallas_kernels.compiling import on_all_cores


class Trainer:
    """Call `start` or `restore` first. Steps use up the model's arrays, and `update_model` gives it new ones."""

    def __init__(
        self,
        model: nnx.Module,
        optimizer: optax.GradientTransformation,
        objective: Objective,
        layout: Layout,
        *,
        seed: int,
        accumulate: int,
    ) -> None:
        _check_boxed(model)
        self._model, self._layout, self._init = model, layout, jax.jit(optimizer.init)
        graph = nnx.graphdef(model)
        self._train_step = on_all_cores(
            make_train_step(graph, optimizer, objective, layout, seed=seed, accumulate=accumulate)
        )
        self._eval_step = on_all_cores(make_eval_step(graph, objective, layout))

    def start(self) -> None:
        # Copies, since a clone or another block may share the arrays. Placing alone may share them too.
        weights = self._layout.place(split(self._model)[1])
        weights = jax.device_put(weights, self._layout.shardings(weights), may_alias=False)
        nnx.update(self._model, *weights)  # which frees the originals
        self._state = State(weights, self._layout.compute(self._init, weights.params))

    def restore(self, checkpoints: Checkpoints, step: int) -> None:
        like = self._layout.abstract(jax.eval_shape(lambda arrays: arrays, self._arrays()))  # Some may be numbers.
        nnx.update(self._model, checkpoints.restore(step, "model", like))
        weights = split(self._model)[1]
        like = self._layout.abstract(jax.eval_shape(self._init, weights.params))
        self._state = State(weights, checkpoints.restore(step, "optimizer", like))

    def step(self, batch: Any, step: int) -> Outcome:
        """Returns before the devices have finished. `Layout.share_out` must have placed the batch."""
        self._state, outcome = self._train_step(self._state, batch, step)
        return outcome

    def evaluate(self, batches: Iterable[Any]) -> Metrics:
        return _means(self._eval_step, self._state.weights, map(self._layout.share_out, batches))

    def has_finite_weights(self) -> bool:
        return bool(_are_sound(self._state.weights))

    def update_model(self) -> None:
        nnx.update(self._model, *self._state.weights)

    def save(self, checkpoints: Checkpoints, step: int, progress: dict[str, Any]) -> None:
        self.update_model()
        checkpoints.save(step, {"model": self._arrays(), "optimizer": self._state.optimizer}, progress)

    def _arrays(self) -> dict[Any, Any]:
        return nnx.to_pure_dict(nnx.state(self._model))


@jax.jit
def _are_sound(weights: Weights) -> jax.Array:
    """A variable that is not trained, such as a mask, may well be infinite."""
    floats = [leaf for leaf in jax.tree.leaves(weights.others) if jnp.issubdtype(leaf.dtype, jnp.inexact)]
    return has_finite_norm(weights.params) & ~jnp.array([jnp.isnan(leaf).any() for leaf in floats], bool).any()


def _check_boxed(model: nnx.Module) -> None:
    """A layer is frozen, so it can take new values only through NNX's variables."""
    for path, node in nnx.iter_graph(model):
        if dataclasses.is_dataclass(node) and not (isinstance(node, nnx.Pytree) or jax.tree_util.all_leaves([node])):
            for name, value in vars(node).items():
                if isinstance(value, jax.Array | np.ndarray):
                    raise ValueError(
                        f"{'.'.join(map(str, (*path, name)))} is a plain array, which cannot be trained. Use "
                        "jax.tree.map(nnx.Param, layer), or nnx.Variable to keep that layer fixed."
                    )


def evaluate(model: nnx.Module, objective: Objective, batches: Iterable[Any]) -> Metrics:
    """The mean of each of the objective's measures over all the batches."""
    graph, weights = split(model)
    return _means(on_all_cores(make_eval_step(graph, objective, Layout())), weights, map(snapshot, batches))


def _means(eval_step: Any, weights: Weights, batches: Iterable[Any]) -> Metrics:
    totals = jax.device_get([eval_step(weights, batch) for batch in batches])
    added = jax.tree.map(lambda *terms: sum(map(float, terms)), *totals) if totals else {}
    return {name: total.mean for name, total in added.items()}
