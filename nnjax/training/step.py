"""The compiled steps: plain `jax.jit` over nested dicts, which take little Python to call."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from nnjax.losses import Total
from nnjax.sharding import Layout
from nnjax.training.clipping import global_norm
from nnjax.training.objectives import Objective
from pallas_kernels.backends import WITHOUT_TRITON


class Weights(NamedTuple):
    params: Any
    others: Any
    """The variables that are not trained, such as BatchNorm's statistics."""


class State(NamedTuple):
    weights: Weights
    optimizer: optax.OptState


class Outcome(NamedTuple):
    loss: Total
    applied: jax.Array
    """False if the loss or a gradient was not finite, in which case the state is unchanged."""


def split(model: nnx.Module) -> tuple[nnx.GraphDef, Weights]:
    params, others = nnx.state(model, nnx.Param, ...)
    return nnx.graphdef(model), Weights(nnx.to_pure_dict(params), nnx.to_pure_dict(others))


def make_train_step(
    graph: nnx.GraphDef,
    optimizer: optax.GradientTransformation,
    objective: Objective,
    layout: Layout,
    *,
    seed: int = 0,
    accumulate: int = 1,
) -> jax.stages.Wrapped:
    """One update, from `(state, batch, step)` to `(state, outcome)`, which reuses the memory of the state."""

    def gradient(weights: Weights, batch: Any, key: jax.Array) -> tuple[Any, Total, Any]:
        def score(params: Any) -> tuple[jax.Array, tuple[Total, Any]]:
            model = nnx.merge(graph, params, weights.others)
            loss = _checked(objective(model, batch, key), "loss")["loss"]
            return loss.mean, (loss, split(model)[1].others)

        gradients, (loss, others) = jax.grad(score, has_aux=True)(layout.gathered(weights.params))
        return layout.scattered(gradients), loss, others

    def accumulated(weights: Weights, batch: Any, key: jax.Array) -> tuple[Any, Total, Any]:
        """Each part weighs as much as its count. Its mean is differentiated, since a sum may overflow float16."""

        def add(carry: tuple[Any, Any], index: jax.Array) -> tuple[tuple[Any, Any], Total]:
            sums, others = carry
            part = jax.tree.map(partial(_part, index, accumulate), batch)
            gradients, loss, others = gradient(Weights(weights.params, others), part, jax.random.fold_in(key, index))
            return (jax.tree.map(lambda s, g: s + g.astype(s.dtype) * loss.count, sums, gradients), others), loss

        zeros = jax.tree.map(lambda p: jnp.zeros_like(p, jnp.promote_types(p.dtype, jnp.float32)), weights.params)
        (sums, others), losses = jax.lax.scan(add, (layout.scattered(zeros), weights.others), jnp.arange(accumulate))
        loss = jax.tree.map(jnp.sum, losses)
        means = jax.tree.map(lambda total, p: Total(total, loss.count).mean.astype(p.dtype), sums, weights.params)
        return means, loss, others

    @partial(jax.jit, donate_argnums=0, compiler_options=_compiler_options())
    def train_step(state: State, batch: Any, step: int) -> tuple[State, Outcome]:
        differentiate = accumulated if accumulate > 1 else gradient
        gradients, loss, others = differentiate(state.weights, batch, jax.random.fold_in(jax.random.key(seed), step))
        update = optax.with_extra_args_support(optimizer).update
        updates, optimizer_state = update(gradients, state.optimizer, state.weights.params, value=loss.mean)
        updated = State(Weights(optax.apply_updates(state.weights.params, updates), others), optimizer_state)
        finite = jnp.isfinite(loss.sum) & has_finite_norm(gradients)
        return layout.scattered(jax.tree.map(partial(jnp.where, finite), updated, state)), Outcome(loss, finite)

    return train_step


def make_eval_step(
    graph: nnx.GraphDef, objective: Objective, layout: Layout
) -> Callable[[Weights, Any], dict[str, Total]]:
    def eval_step(weights: Weights, batch: Any) -> dict[str, Total]:
        return _checked(objective(nnx.merge(graph, *layout.gathered(weights)), batch, None))

    return jax.jit(eval_step, compiler_options=_compiler_options())


def _checked(measures: Any, *needed: str) -> dict[str, Total]:
    if not isinstance(measures, Mapping) or not all(name in measures for name in needed):
        raise TypeError("The objective must return a dict such as {'loss': losses.Total(errors.sum(), errors.size)}.")
    if plain := [name for name, measure in measures.items() if not isinstance(measure, Total)]:
        raise TypeError(f"The objective's {plain[0]!r} must be a losses.Total(sum, count), so that batches add up.")
    return dict(measures)


def _compiler_options() -> dict[str, bool] | None:
    return {
        "gpu": WITHOUT_TRITON,
        # Otherwise XLA copies each weight and moment before it updates them in place.
        "cpu": {"xla_cpu_copy_insertion_use_region_analysis": True},
    }.get(jax.default_backend())


def has_finite_norm(tree: Any) -> jax.Array:
    """Also false where squares overflow, as they would in Adam. Clipping needs the same sum, so it is taken once."""
    return jnp.isfinite(global_norm(tree))


def _part(index: jax.Array, parts: int, array: jax.Array) -> jax.Array:
    """Every `parts`-th row from `index` on, so that each device keeps the rows that it has."""
    if not array.ndim:
        return array
    if len(array) % parts:
        raise ValueError(f"A batch of {len(array)} does not split into accumulate={parts} parts. Choose a divisor.")
    return jax.lax.dynamic_index_in_dim(array.reshape(-1, parts, *array.shape[1:]), index, 1, keepdims=False)
