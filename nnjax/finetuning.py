"""The model that fine-tuning starts from."""

import dataclasses
import math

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
    new_head = isinstance(preprocessor, Preprocessing) and any(
        getattr(old, name) != getattr(new, name)
        for name, old, new in (("classes", base_preprocessor, preprocessor), ("num_classes", base, config))
    )
    place = locate(source)
    stored = pretrained.read_model(place, head=not new_head) if isinstance(place, pretrained.Files) else place.load()[0]
    model, old = abstract_model(config), named_variables(stored)
    for name, variable in named_variables(model).items():
        if new_head and name == "head.kernel":
            variable.set_value(normal(jax.random.key(seed), variable.shape, std=0.02))
        elif new_head and name == "head.bias":
            variable.set_value(jnp.zeros(variable.shape, jnp.float32))
        else:
            array = old[name].get_value()
            variable.set_value(array[: variable.shape[0]] if name == _POSITIONS else array)
    return model


def _check_changes(source: Source, base: ModelConfig, config: ModelConfig) -> None:
    for name in "kind", *(field.name for field in dataclasses.fields(base)):
        if name not in _CHANGEABLE and (old := getattr(base, name)) != (new := getattr(config, name)):
            raise ValueError(f"model.{name} is {new!r}, but {source} has {old!r}. Leave it out.")
    learned = base.seq_len if isinstance(base, GPTConfig) and base.positions == "learned" else math.inf
    if isinstance(config, GPTConfig) and config.seq_len > learned:
        raise ValueError(f"model.seq_len is {config.seq_len}, but {source} has learned {learned} positions.")
