"""A recipe's optimizer: clipping, an update rule and its schedule."""

import inspect
from dataclasses import dataclass
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import optax

from nnjax import optim
from nnjax.checks import check_choice, check_fraction, check_positive
from nnjax.training.clipping import clip_by_global_norm

Decay = Literal["linear", "cosine"]
_OPTIONS = "beta", "b1", "b2", "eps", "momentum", "nesterov", "ns_steps", "adamw_scale"


def foreign_options(name: str) -> set[str]:
    """The settings that belong only to optimizers other than `name`."""
    own = inspect.signature(optim.OPTIMIZERS[name]).parameters if name in optim.OPTIMIZERS else {}
    return {*_OPTIONS, "weight_decay"}.difference(own)


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """An option left at None keeps the optimizer's default."""

    name: str = "muon_adamw"
    learning_rate: float = 3e-3
    weight_decay: float | None = None
    clip_norm: float | None = 1.0
    warmup_fraction: float = 0.05
    decay_fraction: float = 1.0
    decay: Decay = "linear"
    beta: float | None = None
    b1: float | None = None
    b2: float | None = None
    eps: float | None = None
    momentum: float | None = None
    nesterov: bool | None = None
    ns_steps: int | None = None
    adamw_scale: float | None = None

    def __post_init__(self) -> None:
        check_positive(learning_rate=self.learning_rate, clip_norm=1 if self.clip_norm is None else self.clip_norm)
        check_fraction("warmup_fraction", self.warmup_fraction)
        check_fraction("decay_fraction", self.decay_fraction)
        check_choice("decay", self.decay, get_args(Decay))
        self.build(steps=1)  # The optimizer checks its own name and options.

    def build(self, steps: int) -> optax.GradientTransformation:
        """Weight decay spares biases and the norms' scales."""
        options: dict[str, Any] = {name: value for name in _OPTIONS if (value := getattr(self, name)) is not None}
        if "weight_decay" not in foreign_options(self.name):
            options["mask"] = optim.decay_mask
        optimizer = optim.create_optimizer(self.name, self.schedule(steps), self.weight_decay, **options)
        return optimizer if self.clip_norm is None else optax.chain(clip_by_global_norm(self.clip_norm), optimizer)

    def schedule(self, steps: int) -> optax.Schedule:
        """A linear rise over the first `warmup_fraction` of the steps, and a fall to 0 over the last `decay_fraction`.

        The fall never starts before the rise has ended.
        """
        rise = max(1.0, self.warmup_fraction * steps)
        fall = max(1.0, min(self.decay_fraction * steps, steps - rise + 1))

        def rate(done: Any) -> jax.Array:
            left = jnp.clip((steps - done) / fall, 0, 1)
            left = left if self.decay == "linear" else (1 - jnp.cos(jnp.pi * left)) / 2
            return self.learning_rate * jnp.minimum((done + 1) / rise, left)

        return rate
