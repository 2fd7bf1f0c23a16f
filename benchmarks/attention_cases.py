"""The problems that the attention benchmark times."""

from typing import NamedTuple

import numpy as np


class Case(NamedTuple):
    batch: int
    length: int
    heads: int
    key_heads: int
    width: int
    mask: str  # "none", "causal", or "documents" or "alibi", which are causal too

    def __str__(self) -> str:
        return f"{self.batch}×{self.length}×{self.heads}/{self.key_heads}×{self.width} | {self.mask}"

    @property
    def causal(self) -> bool:
        return self.mask != "none"

    def shapes(self) -> list[tuple[int, int, int, int]]:
        """Of q, k, v and the output's gradient."""
        return [(self.batch, self.length, h, self.width) for h in (self.heads, *[self.key_heads] * 2, self.heads)]

    def documents(self) -> np.ndarray:
        """Sorted ids. Each token after the first starts a document with probability 8 / length."""
        new = np.random.default_rng(0).random((self.batch, self.length)) < 8 / self.length
        return (np.cumsum(new, axis=1) - new[:, :1]).astype(np.int32)

    def slopes(self) -> np.ndarray:
        return np.geomspace(2 ** (-8 / self.heads), 2**-8, self.heads, dtype=np.float32)


# The block sizes were tuned on these.
HEADLINE = [
    *(Case(32, 1024, 12, 12, 64, mask) for mask in ("causal", "documents", "alibi")),
    *(Case(4, 4096, 32, 8, 128, mask) for mask in ("none", "causal", "documents", "alibi")),
    *(Case(1, 16384, 16, 16, 128, mask) for mask in ("causal", "documents")),
    Case(256, 197, 12, 12, 64, "none"),
]

OTHERS = [
    Case(1, 50, 8, 8, 64, "none"),
    Case(1024, 50, 12, 12, 64, "none"),
    Case(512, 77, 8, 8, 64, "causal"),
    Case(128, 128, 16, 16, 128, "causal"),
    Case(64, 256, 6, 6, 64, "causal"),
    Case(64, 257, 16, 16, 80, "none"),
    Case(48, 512, 16, 1, 128, "causal"),
    Case(32, 577, 16, 16, 64, "none"),
    Case(1, 1024, 12, 12, 64, "causal"),
    Case(16, 1500, 20, 20, 64, "none"),
    Case(7, 2047, 24, 8, 96, "causal"),
    Case(8, 2048, 16, 16, 32, "none"),
    Case(1, 3000, 32, 1, 128, "causal"),
    Case(2, 4096, 8, 4, 256, "causal"),
    Case(3, 5001, 10, 10, 128, "none"),
    Case(1, 8192, 32, 8, 128, "causal"),
    Case(2, 8192, 14, 2, 64, "causal"),
    Case(1, 20000, 5, 5, 64, "none"),
    Case(1, 32768, 8, 1, 128, "causal"),
    Case(1, 65536, 2, 2, 128, "causal"),
]
