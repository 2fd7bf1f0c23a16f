"""A text file as batches for a language model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from nnjax.data.batches import IGNORED, Batch, in_order, shuffled
from nnjax.data.config import DataConfig
from nnjax.data.tokenizer import CharTokenizer

_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True)
class TextData:
    """Windows of `seq_len` tokens, with the tokens that follow them as targets."""

    tokenizer: CharTokenizer
    training: np.ndarray
    validation: np.ndarray
    seq_len: int

    @classmethod
    def load(cls, config: DataConfig, seq_len: int) -> Self:
        """Without a validation file, the end of the text is held out."""
        if config.flip or config.shift or config.channels_first is not None:
            raise ValueError("data.flip, data.shift and data.channels_first are for images. Leave them out for text.")
        path, validation_path = config.location(), config.validation_location()
        training = read_text(path)
        if validation_path is None:
            cut = int(len(training) * (1 - config.validation_fraction))
            training, validation = training[:cut], training[cut:]
        else:
            validation = read_text(validation_path)
        if len(training) <= seq_len or len(validation) < 2:
            raise ValueError(
                f"The text of {path} is too short: it leaves {len(training)} characters for training and "
                f"{len(validation)} for validation, where model.seq_len={seq_len} needs {seq_len + 1} and 2. "
                "Give more text, or lower model.seq_len."
            )
        tokenizer = CharTokenizer.fit([training, validation])
        return cls(tokenizer, tokenizer.encode(training), tokenizer.encode(validation), seq_len)

    @property
    def num_outputs(self) -> int:
        return len(self.tokenizer)

    def __str__(self) -> str:
        training, validation = len(self.training), len(self.validation)
        return f"{training:,} tokens for training and {validation:,} for validation, {self.num_outputs} distinct"

    def training_batch(self, batch_size: int, seed: int, step: int) -> Batch:
        """Each epoch cuts the text into windows at other places, and visits them in another order."""
        last_start = len(self.training) - self.seq_len - 1
        windows, epochs = shuffled(last_start // self.seq_len + 1, batch_size, seed, step)
        offsets = (epochs * _GOLDEN_RATIO % 1 * self.seq_len).astype(int)
        starts = (windows * self.seq_len + offsets) % (last_start + 1)
        return self._windows(self.training, starts)

    def validation_batches(self, batch_size: int) -> Iterator[Batch]:
        """Adjacent windows, in which every held-out token but the first is a target exactly once."""
        for windows in in_order(math.ceil((len(self.validation) - 1) / self.seq_len), batch_size):
            yield self._windows(self.validation, windows * self.seq_len)

    def _windows(self, tokens: np.ndarray, starts: np.ndarray) -> Batch:
        places = starts[:, None] + np.arange(self.seq_len + 1)
        windows = tokens.take(places, mode="clip").astype(np.int32)
        return Batch(windows[:, :-1], np.where(places < len(tokens), windows, IGNORED)[:, 1:])


def read_text(path: Path) -> str:
    if path.is_dir():
        raise ValueError(f"{path} is a folder, but a GPT trains on one text file.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text ({error.reason} at byte {error.start}). Save it as UTF-8."
        ) from None
    if not text.strip():
        raise ValueError(f"{path} is empty.")
    return text
