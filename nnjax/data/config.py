"""Where the data is, and how it is split and varied."""

import glob
from dataclasses import dataclass
from pathlib import Path

from nnjax.checks import check_choice
from nnjax.data.datasets import DATASETS


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    path: str | None = None
    dataset: str | None = None
    validation_path: str | None = None
    validation_fraction: float = 0.1
    tokenizer: str | None = None
    vocab_size: int | None = None
    text_key: str = "text"
    flip: bool = False
    shift: int = 0
    channels_first: bool | None = None

    def __post_init__(self) -> None:
        if self.dataset is not None:
            check_choice("dataset", self.dataset, DATASETS)
        if not 0 < self.validation_fraction < 1:
            raise ValueError(f"validation_fraction is {self.validation_fraction}, but must be above 0 and below 1.")
        if (self.vocab_size is None) == (self.tokenizer == "bpe"):
            raise ValueError("tokenizer=bpe and vocab_size go together. Give both, as with data.vocab_size=4096.")
        if self.vocab_size is not None and self.vocab_size < 257:
            raise ValueError(f"vocab_size is {self.vocab_size}, but the bytes and the end token alone take 257.")
        if self.shift < 0:
            raise ValueError(f"shift is {self.shift}, but must be 0 or more pixels.")

    @property
    def pretrained_tokenizer(self) -> str | None:
        return None if self.tokenizer in ("characters", "bytes", "bpe") else self.tokenizer

    def location(self) -> Path:
        """`path` if there is one, or else the named dataset, which may be downloaded."""
        if self.path is not None:
            return _existing("data.path", self.path)
        if self.dataset is None:
            raise ValueError("There is no data to train on. Give data.path=FILE_OR_FOLDER.")
        return DATASETS[self.dataset].fetch()

    def validation_location(self) -> Path | None:
        return None if self.validation_path is None else _existing("data.validation_path", self.validation_path)


def _existing(key: str, name: str) -> Path:
    path = Path(name).expanduser()
    if not name or not (path.exists() or any(glob.iglob(str(path), recursive=True))):
        raise FileNotFoundError(f"{key} is {name!r}, which does not exist.")
    return path
