"""The models of the training benchmark, and what each contender makes of one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

LEARNING_RATE = 6e-4
PATCH = 16


@dataclass(frozen=True, kw_only=True)
class Case:
    """GPT-2 and ViT have LayerNorm, GELU, biases and learned positions; Llama has RMSNorm, SwiGLU and RoPE.

    Language models tie the head to the embedding. The ViT reads `length` patches, and pools them by their mean.
    """

    family: Literal["gpt2", "llama", "vit"]
    batch: int
    length: int
    width: int = 768
    heads: int = 12
    key_heads: int = 12
    hidden: int = 3072
    blocks: int = 12
    outputs: int

    @property
    def image_size(self) -> int:
        return round(self.length**0.5) * PATCH

    @property
    def padded_vocabulary(self) -> int:
        """What the peers use, since cuBLAS is slow on odd sizes."""
        return -(-self.outputs // 128) * 128

    def examples(self) -> tuple[np.ndarray, np.ndarray]:
        """Random inputs and their targets."""
        random = np.random.default_rng(0)
        if self.family == "vit":
            images = random.standard_normal((self.batch, self.image_size, self.image_size, 3), np.float32)
            return images, random.integers(self.outputs, size=self.batch, dtype=np.int32)
        tokens = random.integers(self.outputs, size=(self.batch, self.length + 1), dtype=np.int32)
        return tokens[:, :-1].copy(), tokens[:, 1:].copy()


CASES = {
    "gpt2-124m": Case(family="gpt2", batch=32, length=1024, outputs=50257),
    "vit-b16": Case(family="vit", batch=256, length=196, outputs=1000),
    "llama-1b": Case(
        family="llama", batch=4, length=4096, width=2048, heads=32, key_heads=8, hidden=8192, blocks=16, outputs=128256
    ),
    "gpt-1m": Case(
        family="gpt2", batch=32, length=256, width=128, heads=4, key_heads=4, hidden=512, blocks=5, outputs=256
    ),
    "cpu": Case(family="gpt2", batch=12, length=64, width=128, heads=4, key_heads=4, hidden=512, blocks=4, outputs=256),
}


class Step(NamedTuple):
    """A training step that has run once. `wait(call())` takes another, and returns its loss."""

    call: Callable[[], Any]
    wait: Callable[[Any], float]
    gib: float
    compile_seconds: float
