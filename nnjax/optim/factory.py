"""Optimizers by name, for configuration files."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax

from nnjax.optim.optimizers import LearningRate, adam, adamw, muon, muon_adamw, sgd, sgd_momentum
from nnjax.optim.roles import Roles, name_of

OPTIMIZERS: Mapping[str, Callable[..., optax.GradientTransformation]] = {
    "sgd": sgd,
    "sgd_momentum": sgd_momentum,
    "adam": adam,
    "adamw": adamw,
    "muon": muon,
    "muon_adamw": muon_adamw,
}


def create_optimizer(
    name: str = "adam", learning_rate: LearningRate = 1e-3, weight_decay: float | None = None, **options: Any
) -> optax.GradientTransformation:
    """Build the optimizer called `name`, with any of its own options.

    `weight_decay=None` keeps the optimizer's default. An unknown name or option raises a `ValueError`, as does a
    decay other than 0 for an optimizer that has none.
    """
    accepted = _options_of(name)
    if weight_decay is not None and ("weight_decay" in accepted or weight_decay != 0):
        options["weight_decay"] = weight_decay
    for option in options:
        if option not in accepted:
            others = [other for other in OPTIMIZERS if option in _options_of(other)]
            mend = f"Remove it, or choose {' or '.join(others)}." if others else f"It takes {', '.join(accepted)}."
            raise ValueError(f"The optimizer {name!r} has no option {option!r}. {mend}")
    return OPTIMIZERS[name](learning_rate, **options)


def parameter_groups(params: optax.Params, name: str = "muon_adamw", **options: Any) -> dict[str, list[str]]:
    """The names of the parameters that each update rule gets from `create_optimizer(name, **options)`.

    For example `{"muon": ["blocks/0/up/kernel", ...], "adamw": ["head/kernel", ...]}`. Only shapes are read, so
    `params` may come from `jax.eval_shape`.
    """
    create_optimizer(name, **options)  # raises for an unknown name or option
    names = [name_of(path) for path, _ in jax.tree.leaves_with_path(params)]
    if name not in ("muon", "muon_adamw"):
        return {name: names}
    hidden_only = name == "muon_adamw"
    axes = Roles(options.get("matrices"), options.get("stacked", ()), hidden_only)(params)
    return {
        "muon": [name for name, own in zip(names, axes, strict=True) if own],
        "adamw" if hidden_only else "momentum": [name for name, own in zip(names, axes, strict=True) if not own],
    }


def _options_of(name: str) -> list[str]:
    if name not in OPTIMIZERS:
        raise ValueError(f"There is no optimizer {name!r}. Choose one of {', '.join(OPTIMIZERS)}.")
    return list(inspect.signature(OPTIMIZERS[name]).parameters)
