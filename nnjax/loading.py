"""Saved models that take strings and image files."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from PIL import Image

from nnjax import generation, ops
from nnjax.checkpoint import Preprocessor, Run
from nnjax.checks import check_sizes
from nnjax.data.images import ImageSource, Preprocessing
from nnjax.data.tokenizer import CharTokenizer
from nnjax.models import GPT, Model

_IMAGES_PER_BATCH = 64


class Prediction(NamedTuple):
    label: str
    probability: float


@dataclass(frozen=True)
class Loaded:
    """A model with the tokenizer or the image preprocessing that it was trained with."""

    model: Model
    preprocessor: Preprocessor

    def generate(
        self,
        prompts: str | Sequence[str],
        max_new_tokens: int = 200,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        seed: int = 0,
    ) -> list[str]:
        """The continuation of each prompt, without the prompt. A temperature of 0 takes the likeliest tokens."""
        model, tokenizer = self.model, self.preprocessor
        if not (isinstance(model, GPT) and isinstance(tokenizer, CharTokenizer)):
            raise ValueError("This model classifies images, and generates no text. Use classify.")
        encoded = [tokenizer.encode(prompt) for prompt in ([prompts] if isinstance(prompts, str) else prompts)]
        tokens = generation.generate(
            model, encoded, max_new_tokens, temperature=temperature, top_k=top_k, seed=seed, vocab_size=len(tokenizer)
        )
        return [tokenizer.decode(row) for row in tokens]

    def classify(self, images: ImageSource | Sequence[ImageSource], top_k: int = 5) -> list[list[Prediction]]:
        """The likeliest classes of each image, which may be a path, a Pillow image or an array."""
        preprocessing = self.preprocessor
        if not isinstance(preprocessing, Preprocessing):
            raise ValueError("This model generates text, and classifies no images. Use generate.")
        check_sizes(top_k=top_k)
        sources = _as_list(images)
        classes, predictions = preprocessing.classes, []
        for start in range(0, len(sources), _IMAGES_PER_BATCH):
            pixels = np.stack([preprocessing.pixels(image) for image in sources[start : start + _IMAGES_PER_BATCH]])
            for row in np.asarray(_probabilities(*nnx.split(self.model), preprocessing, pixels)):
                predictions.append(
                    [Prediction(classes[index], float(row[index])) for index in np.argsort(-row)[:top_k]]
                )
        return predictions


def _as_list(images: ImageSource | Sequence[ImageSource]) -> list[ImageSource]:
    if isinstance(images, np.ndarray) and (images.ndim == 2 or (images.ndim == 3 and images.shape[2] <= 4)):
        return [images]
    return [images] if isinstance(images, str | os.PathLike | Image.Image) else list(images)


@partial(jax.jit, static_argnames=("graph", "preprocessing"))
def _probabilities(
    graph: nnx.GraphDef, weights: nnx.State, preprocessing: Preprocessing, pixels: jax.Array
) -> jax.Array:
    logits = nnx.merge(graph, weights)(preprocessing.normalize(pixels))
    return ops.softmax(ops.widen(logits[:, : len(preprocessing.classes)]))


def load(run: str | os.PathLike[str]) -> Loaded:
    """Open the folder that `nnjax train` wrote."""
    return Loaded(*Run(Path(run).expanduser()).load())
