"""A model that takes strings and image files."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from PIL import Image

from nnjax import generation, ops, pretrained
from nnjax.checks import check_sizes
from nnjax.data.images import ImageSource, Preprocessing
from nnjax.data.tokenizer import SubwordTokenizer, Tokenizer
from nnjax.generation.text import Conversation, decode_pieces, encode_end_token, encode_prompt
from nnjax.models import GPT, Model
from pallas_kernels.backends import WITHOUT_TRITON
from pallas_kernels.compiling import FEW_TOKENS, kernels_unless

Prompt = str | Conversation

_IMAGES_PER_BATCH = 64


class Prediction(NamedTuple):
    label: str
    probability: float


@dataclasses.dataclass(frozen=True)
class Loaded:
    """A model with the tokenizer or the image preprocessing that it was trained with, if its folder has them."""

    model: Model
    preprocessor: Tokenizer | Preprocessing | None

    def generate(self, prompts: Prompt | Sequence[Prompt], max_new_tokens: int = 200, **options: Any) -> list[str]:
        """The continuation of each prompt, without the prompt. A prompt that is a list of messages gets an answer.

        Args:
            chat: Take each string as a user's message, and answer it.
            temperature: 1 by default; 0 takes the likeliest tokens.
            top_k: Draw among this many likeliest tokens only.
            top_p: Draw among the fewest likeliest tokens that hold this probability.
            repetition_penalty: Above 1, makes the tokens of the prompt and the continuation less likely.
            end_tokens: Ids or strings to stop at, in place of the model's own.
            seed: The same seed gives the same text.
        """
        single = isinstance(prompts, str) or (len(prompts) and isinstance(next(iter(prompts)), Mapping))
        encoded, steps = self._stream([prompts] if single else list(prompts), max_new_tokens, **options)
        rows = (list(chain.from_iterable(pieces)) for pieces in zip(*steps, strict=True))
        return ["".join(decode_pieces(self.tokenizer, old, [new])) for old, new in zip(encoded, rows, strict=True)]

    def stream(self, prompt: Prompt, max_new_tokens: int = 200, **options: Any) -> Iterator[str]:
        """What `generate` returns for one prompt, in pieces as they are made."""
        [encoded], steps = self._stream([prompt], max_new_tokens, **options)
        return decode_pieces(self.tokenizer, encoded, (piece for [piece] in steps))

    def _stream(
        self,
        prompts: list[Any],
        max_new_tokens: int,
        *,
        chat: bool = False,
        end_tokens: str | int | Sequence[str | int] | None = None,
        **sampling: Any,
    ) -> tuple[list[list[int]], Iterator[list[list[int]]]]:
        model, tokenizer = self.model, self.tokenizer
        assert isinstance(model, GPT)
        encoded, seq_len = [encode_prompt(tokenizer, prompt, chat=chat) for prompt in prompts], model.config.seq_len
        subwords = isinstance(tokenizer, SubwordTokenizer)
        if subwords and (longest := max(map(len, encoded), default=0)) > seq_len:
            raise ValueError(f"The prompt has {longest:,} tokens, but the model reads at most {seq_len:,}. Shorten it.")
        ends = (
            [end_tokens] if isinstance(end_tokens, str | int) else self.end_tokens if end_tokens is None else end_tokens
        )
        return encoded, generation.stream(
            model,
            encoded,
            max_new_tokens,
            end_tokens=[encode_end_token(tokenizer, token) for token in ends],
            vocab_size=len(tokenizer),
            stride=max(1, seq_len // 4) if subwords else 1,
            **sampling,
        )

    def classify(self, images: ImageSource | Sequence[ImageSource], top_k: int = 5) -> list[list[Prediction]]:
        """The likeliest classes of each image, which may be a path, a Pillow image or an array."""
        preprocessing = self.preprocessing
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

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write a new folder that transformers loads, or raise with the settings that have no equivalent there."""
        pretrained.export(self.model, self.preprocessor, self.end_tokens, Path(folder).expanduser())

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """The ids at which generation stops."""
        if not isinstance(tokenizer := self.preprocessor, Tokenizer):
            return ()
        others = tokenizer.stop_tokens if isinstance(tokenizer, SubwordTokenizer) else ()
        return tuple(token for token in dict.fromkeys([tokenizer.end_token, *others]) if token is not None)

    @property
    def tokenizer(self) -> Tokenizer:
        if not isinstance(self.model, GPT):
            raise ValueError("This model classifies images, and generates no text. Use classify.")
        if self.preprocessor is None or isinstance(self.preprocessor, Preprocessing):
            raise ValueError("The model came without a tokenizer.json, so it takes token ids only.")
        return self.preprocessor

    @property
    def preprocessing(self) -> Preprocessing:
        if isinstance(self.model, GPT):
            raise ValueError("This model generates text, and classifies no images. Use generate.")
        if not isinstance(self.preprocessor, Preprocessing):
            raise ValueError("The model came without a preprocessor_config.json, so it takes normalised arrays only.")
        return self.preprocessor


def _as_list(images: ImageSource | Sequence[ImageSource]) -> list[ImageSource]:
    if isinstance(images, np.ndarray) and (images.ndim == 2 or (images.ndim == 3 and images.shape[2] <= 4)):
        return [images]
    return [images] if isinstance(images, str | os.PathLike | Image.Image) else list(images)


@partial(jax.jit, static_argnames=("graph", "preprocessing"), compiler_options=WITHOUT_TRITON)
def _probabilities(
    graph: nnx.GraphDef, weights: nnx.State, preprocessing: Preprocessing, pixels: jax.Array
) -> jax.Array:
    model = nnx.merge(graph, weights)
    with kernels_unless(len(pixels) * getattr(model.config, "num_patches", 1) <= FEW_TOKENS):
        logits = model(preprocessing.normalize(pixels))
    return ops.softmax(ops.widen(logits[:, : len(preprocessing.classes)]))
