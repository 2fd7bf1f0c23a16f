"""Where the data is, and how it is split and varied."""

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
    flip: bool = False
    shift: int = 0
    channels_first: bool | None = None

    def __post_init__(self) -> None:
        if self.dataset is not None:
            check_choice("dataset", self.dataset, DATASETS)
        if not 0 < self.validation_fraction < 1:
            raise ValueError(f"validation_fraction is {self.validation_fraction}, but must be above 0 and below 1.")
        if self.shift < 0:
            raise ValueError(f"shift is {self.shift}, but must be 0 or more pixels.")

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
    if not name or not path.exists():
        raise FileNotFoundError(f"{key} is {name!r}, which does not exist.")
    return path
