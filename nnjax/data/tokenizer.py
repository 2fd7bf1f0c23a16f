"""Text to token ids and back."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

_CHUNK = 2**20


@dataclass(frozen=True)
class CharTokenizer:
    """One token for each character: its index in `characters`."""

    kind: ClassVar[str] = "characters"
    characters: str

    @classmethod
    def fit(cls, *texts: str) -> Self:
        return cls("".join(sorted(set().union(*texts))))

    def __len__(self) -> int:
        return len(self.characters)

    def encode(self, text: str) -> np.ndarray:
        if unknown := sorted(set(text).difference(self.characters)):
            raise ValueError(
                f"The model has no token for {', '.join(map(repr, unknown[:10]))}, which its training text lacked. "
                "Leave those characters out."
            )
        known = _code_points(self.characters)
        ids = np.zeros(known.max() + 1, np.min_scalar_type(len(self)))
        ids[known] = np.arange(len(self))
        # Chunks keep the four bytes of each code point from piling up.
        return np.concatenate([ids[_code_points(text[at : at + _CHUNK])] for at in range(0, len(text) + 1, _CHUNK)])

    def decode(self, tokens: ArrayLike) -> str:
        ids = np.asarray(tokens).tolist()
        if unknown := [token for token in ids if not 0 <= token < len(self)]:
            raise ValueError(f"There is no token {unknown[0]}: ids run from 0 to {len(self) - 1}.")
        return "".join(self.characters[token] for token in ids)


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
