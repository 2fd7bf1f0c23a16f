"""Opening a model by its name on the hub, its folder or its run."""

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnjax import pretrained
from nnjax.checks import check_choice
from nnjax.data.images import Preprocessing
from nnjax.data.tokenizer import SubwordTokenizer, Tokenizer
from nnjax.inference import Loaded
from nnjax.models import GPTConfig, ModelConfig

if TYPE_CHECKING:
    from nnjax.checkpoint import Run

Source = str | os.PathLike[str]


def load(source: Source, dtype: DTypeLike | None = None, *, best: bool = False) -> Loaded:
    """Open a model on the Hugging Face hub, a folder that transformers saved, or a run of `nnjax train`.

    `dtype`, float32 or bfloat16, is that of the weights and the activations. Without it the weights are float32, and
    the model's config chooses the activations'. `best` takes a run's best checkpoint in place of its latest.
    """
    if dtype is not None:
        dtype = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
        check_choice("dtype", dtype, ("float32", "bfloat16"))
    if isinstance(place := locate(source), pretrained.Files):
        if best:
            raise ValueError(f"best chooses among the checkpoints of a run, but {source} is no run.")
        preprocessor, model = _describe(place)[1], pretrained.read_model(place, dtype or "float32")
    else:
        model, preprocessor = place.load(best=best)
    if dtype is not None:
        model = jax.tree.map(lambda array: array.astype(dtype), model)
        model.config = dataclasses.replace(model.config, dtype=dtype)  # type: ignore[arg-type]
    return Loaded(model, preprocessor)


def describe(source: Source) -> tuple[ModelConfig, Tokenizer | Preprocessing]:
    """A model's config and what prepares its inputs, without reading its weights."""
    place = locate(source)
    config, preprocessor = _describe(place) if isinstance(place, pretrained.Files) else place.description()
    if preprocessor is None:
        raise ValueError(f"{source} has no {'tokenizer' if config.kind == 'gpt' else 'preprocessor_config'}.json.")
    return config, preprocessor


def load_tokenizer(source: Source) -> Tokenizer:
    """The tokenizer of a run, a tokenizer.json, or a model of any family."""
    if (path := Path(source).expanduser()).is_file():
        return SubwordTokenizer.from_json(path.read_text(encoding="utf-8-sig"))
    place = locate(source)
    found = pretrained.read_tokenizer(place) if isinstance(place, pretrained.Files) else place.description()[1]
    if not isinstance(found, Tokenizer):
        raise ValueError(f"{source} has no tokenizer.json.")
    return found


def locate(source: Source) -> "Run | pretrained.Files":
    if not ((folder := Path(source).expanduser()) / "run.json").exists():
        return pretrained.Files.open(source if isinstance(source, str) else Path(source))
    from nnjax.checkpoint import Run  # Orbax takes a second to import.

    return Run(folder)


def _describe(files: pretrained.Files) -> tuple[ModelConfig, Tokenizer | Preprocessing | None]:
    if isinstance(config := pretrained.read_config(files), GPTConfig):
        return config, pretrained.read_tokenizer(files)
    return config, pretrained.read_preprocessing(files, config)
