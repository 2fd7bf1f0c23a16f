"""Scoring a loaded model on data."""

import math
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path

import numpy as np

from nnjax import training
from nnjax.checks import check_sizes
from nnjax.data.batches import IGNORED, Batch, in_order
from nnjax.data.images import Preprocessing
from nnjax.data.images.readers import read_images
from nnjax.data.progress import Track, untracked
from nnjax.data.text import evaluation_batches
from nnjax.inference import Loaded
from nnjax.models import GPTConfig
from pallas_kernels.compiling import kernels_unless

_LONGEST_DEFAULT = 1024
_TOKENS_PER_BATCH = 1024
_IMAGES_PER_BATCH = 32
_FEW_BATCHES = 256


def evaluate(
    loaded: Loaded,
    data: str | Path,
    *,
    seq_len: int | None = None,
    text_key: str = "text",
    channels_first: bool | None = None,
    track: Track = untracked,
) -> dict[str, float]:
    """The `loss` in nats, with the `perplexity` of text or the `accuracy` on images. Both are read as for training.

    Text is scored in adjacent windows of `seq_len` tokens. Of images in several splits, the held-out one is scored.
    """
    config = loaded.model.config
    if not isinstance(config, GPTConfig):
        if seq_len is not None or text_key != "text":
            raise ValueError("seq_len and text_key are for text. Leave them out for images.")
        images = _image_batches(Path(data).expanduser(), loaded.preprocessing, channels_first, track)
        return training.evaluate(loaded.model, training.classification(loaded.preprocessing.normalize), images)

    seq_len = min(config.seq_len, _LONGEST_DEFAULT) if seq_len is None else seq_len
    check_sizes(seq_len=seq_len)
    if seq_len > config.seq_len:
        raise ValueError(f"seq_len is {seq_len:,}, but the model reads at most {config.seq_len:,} tokens.")
    batch_size = math.ceil(_TOKENS_PER_BATCH / seq_len)
    batches = evaluation_batches(data, loaded.tokenizer, seq_len, batch_size, config.vocab_size, text_key, track)
    ahead = list(islice(batches, _FEW_BATCHES))
    with kernels_unless(len(ahead) < _FEW_BATCHES and seq_len <= _TOKENS_PER_BATCH):
        loss = training.evaluate(loaded.model, training.next_token(), chain(ahead, batches))["loss"]
    return {"loss": loss, "perplexity": float(np.exp(loss))}


def _image_batches(
    path: Path, preprocessing: Preprocessing, channels_first: bool | None, track: Track
) -> Iterator[Batch]:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    images, names = read_images(path, preprocessing.shape, channels_first)[-1]
    labels = _class_numbers(names.tolist(), preprocessing.classes)
    batches = ((chosen[0] / len(labels), chosen) for chosen in in_order(len(labels), _IMAGES_PER_BATCH))
    with ThreadPoolExecutor() as pool:
        for chosen in track("Scoring", batches):
            real = np.minimum(chosen, len(labels) - 1)
            pixels = np.stack(list(pool.map(preprocessing.pixels, images[real])))
            yield Batch(pixels, np.where(chosen == real, labels[real], IGNORED))


def _class_numbers(names: list[str], classes: tuple[str, ...]) -> np.ndarray:
    """By name, unless two classes share it. A model whose classes are words also takes their numbers."""
    counts = Counter(classes)
    numbers = {name: number for number, name in enumerate(classes) if counts[name] == 1}
    if not any(map(str.isdecimal, classes)):
        numbers |= {str(number): number for number in range(len(classes))}
    if unknown := sorted(set(names).difference(numbers)):
        raise ValueError(f"The data has the classes {unknown[:5]}, but the model's are named like {list(classes[:3])}.")
    return np.array([numbers[name] for name in names], np.int32)
