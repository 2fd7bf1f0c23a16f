"""The loop around the steps."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import optax
from flax import nnx

from nnjax.checks import check_fraction, check_sizes
from nnjax.losses import Total
from nnjax.training.objectives import Objective
from nnjax.training.step import make_eval_step, make_train_step, split

Metrics = dict[str, float]


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    steps: int = 1000
    batch_size: int = 32
    seed: int = 0
    log_every: int = 10
    eval_every: int = 500
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        check_sizes(steps=self.steps, batch_size=self.batch_size, log_every=self.log_every, eval_every=self.eval_every)
        check_fraction("label_smoothing", self.label_smoothing)
        if not 0 <= self.seed < 2**32:
            raise ValueError(f"seed is {self.seed}, but must be from 0 to 2³² − 1.")


def fit(
    model: nnx.Module,
    optimizer: optax.GradientTransformation,
    objective: Objective,
    batch_at: Callable[[int], Any],
    *,
    steps: int,
    validation: Callable[[], Iterable[Any]] | None = None,
    eval_every: int = 500,
    log_every: int = 10,
    seed: int = 0,
    report: Callable[[Metrics], None] = lambda metrics: None,
) -> list[Metrics]:
    """Train `model` in place on `batch_at(0)` … `batch_at(steps - 1)`, and return all that was reported.

    The first step, the last and every `log_every`-th report `step`, `seconds` and the mean `loss` since the report
    before. Only these wait for the device. The last and every `eval_every`-th add each of the objective's measures over
    `validation()`, as `val_loss` and so on; `model` holds the current weights during those reports, and at the end.
    A loss that is not finite raises `FloatingPointError` instead of being reported.
    """
    check_sizes(steps=steps, eval_every=eval_every, log_every=log_every)
    start = time.perf_counter()
    graph, weights = split(model)
    state = jax.jit(optimizer.init)(weights.params)
    train_step, eval_step = make_train_step(graph, optimizer, objective, seed), make_eval_step(graph, objective)
    history, losses = [], []
    try:
        for step in range(1, steps + 1):
            weights, state, loss = train_step(weights, state, batch_at(step - 1), step)
            losses.append(loss)
            evaluating = step % eval_every == 0 or step == steps
            if not (evaluating or step % log_every == 0 or step == 1):
                continue
            measures, losses = {"loss": _mean(losses)}, []
            if evaluating:
                nnx.update(model, *weights)
                totals = [eval_step(weights, batch) for batch in (validation() if validation else ())]
                measures |= {f"val_{name}": _mean([each[name] for each in totals]) for name in next(iter(totals), {})}
            if not all(map(math.isfinite, measures.values())):
                raise FloatingPointError(f"The loss is not finite at step {step}. Try a lower learning rate.")
            history.append({"step": step, "seconds": round(time.perf_counter() - start, 3), **measures})
            report(history[-1])
    finally:
        nnx.update(model, *weights)  # The model's own arrays were donated, so it needs these even after an error.
    return history


def _mean(totals: list[Total]) -> float:
    sums, counts = zip(*jax.device_get(totals), strict=True)
    return sum(map(float, sums)) / max(sum(map(float, counts)), 1)
