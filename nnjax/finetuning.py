"""The model that fine-tuning starts from."""

import dataclasses
import math
from collections import Counter

import jax
import jax.numpy as jnp

from nnjax import pretrained
from nnjax.data.images import Preprocessing
from nnjax.data.tokenizer import Tokenizer
from nnjax.layers.initializers import normal
from nnjax.loading import Source, describe, locate
from nnjax.models import GPTConfig, Model, ModelConfig, abstract_model
from nnjax.models.common import named_variables

__all__ = ["describe", "start_from"]

_CHANGEABLE = "seq_len", "dropout", "dtype", "num_classes", "remat", "fp8"
_POSITIONS = "position_embedding.table.embedding"


def start_from(source: Source, config: ModelConfig, preprocessor: Tokenizer | Preprocessing, seed: int = 0) -> Model:
    """The model of `config` with the weights of `source`, and a new head unless `preprocessor` has the same classes."""
    base, base_preprocessor = describe(source)
    _check_changes(source, base, config)
    order = _class_order(_outputs(base, base_preprocessor), _outputs(config, preprocessor))
    new_head = order is None
    place = locate(source)
    stored = pretrained.read_model(place, head=not new_head) if isinstance(place, pretrained.Files) else place.load()[0]
    model, old = abstract_model(config), named_variables(stored)
    for name, variable in named_variables(model).items():
        if new_head and name == "head.kernel":
            variable.set_value(normal(jax.random.key(seed), variable.shape, std=0.02))
        elif new_head and name == "head.bias":
            variable.set_value(jnp.zeros(variable.shape, jnp.float32))
        elif order and name.startswith("head."):
            variable.set_value(old[name].get_value()[..., jnp.array(order)])
        else:
            array = old[name].get_value()
            variable.set_value(array[: variable.shape[0]] if name == _POSITIONS else array)
    return model


def _outputs(config: ModelConfig, preprocessor: Tokenizer | Preprocessing) -> list[str | int]:
    """A classifier's classes, then the numbers of any outputs without a name. A language model has none."""
    if isinstance(config, GPTConfig) or not isinstance(preprocessor, Preprocessing):
        return []
    return [*preprocessor.classes, *range(len(preprocessor.classes), config.num_classes)]


def _class_order(old: list[str | int], new: list[str | int]) -> list[int] | None:
    """The old number of each new output, if they are the same in some order. Two classes may share a name."""
    if old == new:
        return list(range(len(old)))
    numbers = {name: number for number, name in enumerate(old)}
    return [numbers[name] for name in new] if len(numbers) == len(old) and Counter(old) == Counter(new) else None


def _check_changes(source: Source, base: ModelConfig, config: ModelConfig) -> None:
    for name in "kind", *(field.name for field in dataclasses.fields(base)):
        if name not in _CHANGEABLE and (old := getattr(base, name)) != (new := getattr(config, name)):
            raise ValueError(f"model.{name} is {new!r}, but {source} has {old!r}. Leave it out.")
    learned = base.seq_len if isinstance(base, GPTConfig) and base.positions == "learned" else math.inf
    if isinstance(config, GPTConfig) and config.seq_len > learned:
        raise ValueError(f"model.seq_len is {config.seq_len}, but {source} has learned {learned} positions.")
