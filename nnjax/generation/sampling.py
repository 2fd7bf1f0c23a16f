"""From logits to the next token."""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from nnjax import ops
from nnjax.checks import check_sizes
from nnjax.layers import layer, static


@layer
class Sampler:
    """Applies the penalty, the temperature, top-k and top-p in that order, and draws. A step that is `None` is skipped.

    The numbers are leaves, so that other values need no compiling.
    """

    key: PRNGKeyArray | None
    repetition_penalty: float | None
    temperature: float | None
    top_p: float | None
    top_k: int | None = static()

    @classmethod
    def init(
        cls,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        seed: int = 0,
    ) -> Self:
        if top_k is not None:
            check_sizes(top_k=top_k)
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature is {temperature}, but must be 0 or more.")
        if not 0 < top_p <= 1:
            raise ValueError(f"top_p is {top_p}, but must be above 0 and at most 1.")
        if not 0 < repetition_penalty < math.inf:
            raise ValueError(f"repetition_penalty is {repetition_penalty}, but must be above 0. 1 is no penalty.")
        greedy = temperature < np.finfo(np.float32).tiny
        sampler = cls(
            key=None if greedy else jax.random.key(seed),
            repetition_penalty=None if repetition_penalty == 1 else float(repetition_penalty),
            temperature=None if greedy else float(temperature),
            top_p=None if top_p == 1 else float(top_p),
            top_k=top_k,
        )
        return jax.device_put(sampler)

    def __call__(
        self, logits: Float[Array, "batch ids"], seen: Bool[Array, "batch ids"] | None, step: Int[Array, ""]
    ) -> Int[Array, " batch"]:
        """The `step`-th token of each row. The penalty falls on the ids that are `seen`."""
        logits = ops.widen(logits)
        if self.repetition_penalty is not None and seen is not None:
            penalised = jnp.where(logits < 0, logits * self.repetition_penalty, logits / self.repetition_penalty)
            logits = jnp.where(seen, penalised, logits)
        if self.key is None or self.temperature is None:
            return logits.argmax(-1).astype(jnp.int32)
        logits, ids = (logits - logits.max(-1, keepdims=True)) / self.temperature, None
        if self.top_k is not None and self.top_k < logits.shape[1]:
            logits, ids = jax.lax.top_k(logits, self.top_k)
        if self.top_p is not None:
            logits = jnp.where(_nucleus(jax.nn.softmax(logits), self.top_p), logits, -jnp.inf)
        choice = jax.random.categorical(jax.random.fold_in(self.key, step), logits).astype(jnp.int32)
        return choice if ids is None else ids[jnp.arange(len(ids)), choice]


def _nucleus(probabilities: Float[Array, "batch ids"], mass: float) -> Bool[Array, "batch ids"]:
    """The fewest likeliest ids that hold `mass`, with any that tie with the last.

    Positive floats are ordered like their bits, so the threshold is found digit by digit, far faster than by sorting.
    """
    on_cpu = jax.default_backend() == "cpu"
    digit = 1 if on_cpu else 3  # A CPU pays for each comparison, and an accelerator for each launch.
    # Summed in pieces, all of a digit's candidates share their launches.
    pieces = jnp.pad(probabilities, [(0, 0), (0, -probabilities.shape[1] % 512)]).reshape(len(probabilities), -1, 512)

    def bits(x: Array) -> Array:
        return x.astype(jnp.float32).view(jnp.int32)

    def refine(threshold: Array, unit: Array) -> tuple[Array, None]:
        excess = bits(pieces) - threshold[:, :, None]
        above = [jnp.where(excess >= count * unit, pieces, 0).sum(2) for count in range(1, 2**digit)]
        return threshold + unit * (jnp.stack(above, 1).sum(2) >= mass).sum(1, jnp.int32, keepdims=True), None

    units = 1 << jnp.arange(30 - digit, -1, -digit, jnp.int32)
    threshold, _ = jax.lax.scan(refine, jnp.zeros((len(pieces), 1), jnp.int32), units, unroll=not on_cpu)
    return bits(probabilities) >= threshold
