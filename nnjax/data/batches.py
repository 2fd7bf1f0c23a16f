"""The order in which examples are seen."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

IGNORED = -100
"""The target of padding, which the loss leaves out."""

WHOLE = slice(None)
"""The share of each batch's rows that a lone process reads."""


class Batch(NamedTuple):
    inputs: np.ndarray
    targets: np.ndarray


class PackedBatch(NamedTuple):
    """Rows that hold several documents, each with a segment id of its own."""

    inputs: np.ndarray
    targets: np.ndarray
    segment_ids: np.ndarray


def shuffled(count: int, batch_size: int, seed: int, step: int) -> tuple[np.ndarray, np.ndarray]:
    """The examples of a step and the epoch of each. Every epoch visits all `count` once, in an order of its own."""
    epochs, places = np.divmod(step * batch_size + np.arange(batch_size), count)
    examples = [_order(count, seed, epoch)[places[epochs == epoch]] for epoch in range(epochs[0], epochs[-1] + 1)]
    return np.concatenate(examples), epochs


@lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def in_order(count: int, batch_size: int, share: slice = WHOLE) -> Iterator[np.ndarray]:
    """All examples in batches of one size, so that nothing compiles twice. Numbers from `count` up are padding."""
    batch_size = min(batch_size, count) if share == WHOLE else batch_size
    return (start + np.arange(batch_size)[share] for start in range(0, count, batch_size))
