"""Labelled images as batches for a classifier."""

import dataclasses
import hashlib
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from nnjax.data.batches import IGNORED, WHOLE, Batch, in_order, shuffled
from nnjax.data.cache import cache_folder
from nnjax.data.config import DataConfig
from nnjax.data.images.preprocessing import Preprocessing, Shape, load_pixels
from nnjax.data.images.readers import Labelled, read_images
from nnjax.data.progress import Track, untracked

_CHUNK = 64


@dataclasses.dataclass(frozen=True)
class ImageData:
    """Batches of bytes, for `preprocessing.normalize`, with class numbers as targets."""

    preprocessing: Preprocessing
    training: Batch
    validation: Batch
    config: DataConfig

    @classmethod
    def load(
        cls, config: DataConfig, shape: Shape, track: Track = untracked, given: Preprocessing | None = None
    ) -> Self:
        """Without validation images, a fixed random share of each class is held out.

        A pretrained model's preprocessing may be `given`: all of it is kept but the classes.
        """
        if config.tokenizer is not None or config.text_key != "text":
            raise ValueError("data.tokenizer and data.text_key are for text. Leave them out for images.")
        if shape[2] not in (1, 3):
            raise ValueError(f"model.channels is {shape[2]}, but images are read as grey (1) or colour (3).")
        if config.shift >= min(shape[:2]):
            raise ValueError(f"data.shift is {config.shift}, but must be below the image's side, {min(shape[:2])}.")
        path = config.location()
        read = partial(read_images, shape=shape, channels_first=config.channels_first)
        validation_path = config.validation_location()
        training, *held_out = read(path) if validation_path is None else _apart(path, validation_path, read)
        classes = sorted(np.unique(training.labels).tolist(), key=_numbers_first)
        if len(classes) < 2:
            raise ValueError(f"{path} has only the class {classes[0]!r}, but a classifier needs two or more.")
        training, validation = (training, *held_out) if held_out else _hold_out(training, config.validation_fraction)
        if not len(validation.labels):
            raise ValueError(f"{path} has one image in each class, which leaves none for validation. Add more.")
        if unseen := sorted(set(validation.labels.tolist()).difference(classes)):
            raise ValueError(f"The validation images have the classes {unseen[:5]}, which the training images lack.")

        numbers = {name: number for number, name in enumerate(classes)}
        decode = partial(load_pixels, shape=shape) if given is None else given.pixels
        splits = [
            Batch(_in_shape(images, shape, decode, track), np.array([numbers[n] for n in labels.tolist()], np.int32))
            for images, labels in (training, validation)
        ]
        preprocessing = given or Preprocessing(shape, *_moments(splits[0].inputs), tuple(classes))
        return cls(dataclasses.replace(preprocessing, classes=tuple(classes)), splits[0], splits[1], config)

    @property
    def fingerprint(self) -> str:
        """Tells this data from other data, by all labels and up to 1,000 evenly spaced images of each split."""
        digest = hashlib.sha256(repr(self.preprocessing.classes).encode())
        for images, labels in self.training, self.validation:
            for array in labels, *images[:: math.ceil(len(images) / 1000)]:
                digest.update(array.tobytes())
        return digest.hexdigest()

    @property
    def preprocessor(self) -> Preprocessing:
        return self.preprocessing

    @property
    def num_outputs(self) -> int:
        return len(self.preprocessing.classes)

    def __str__(self) -> str:
        training, validation = len(self.training.targets), len(self.validation.targets)
        names = ", ".join(map(repr, self.preprocessing.classes[:5])) + (", …" if self.num_outputs > 5 else "")
        sizes = f"{training:,} images for training and {validation:,} for validation"
        return f"{sizes}, in {self.num_outputs} classes: {names}"

    def training_batch(self, batch_size: int, seed: int, step: int, share: slice = WHOLE) -> Batch:
        chosen = shuffled(len(self.training.targets), batch_size, seed, step)[0][share]
        (images, labels), shift, flip = self.training, self.config.shift, self.config.flip
        if not (shift or flip):
            return Batch(images[chosen], labels[chosen])
        random = np.random.default_rng([seed, step, 1])  # Drawn for the whole batch, so that shares agree with it.
        moves = random.integers(2 * shift + 1, size=(batch_size, 2)) - shift
        mirrored = (random.random(batch_size) < 0.5) & flip
        return Batch(augment(images, chosen, moves[share], mirrored[share]), labels[chosen])

    def validation_batches(self, batch_size: int, share: slice = WHOLE) -> Iterator[Batch]:
        images, labels = self.validation
        for chosen in in_order(len(labels), batch_size, share):
            real = np.minimum(chosen, len(labels) - 1)
            yield Batch(images[real], np.where(chosen == real, labels[real], IGNORED))


def augment(images: np.ndarray, chosen: np.ndarray, moves: np.ndarray, mirrored: np.ndarray) -> np.ndarray:
    """The `chosen` images, each moved up and left by its pair in `moves` over black, and then perhaps mirrored.

    Each pixel is copied once: a batch of photos must be ready in less time than an accelerator's step takes.
    """
    _, height, width, channels = images.shape
    batch = np.zeros((len(chosen), height, width, channels), images.dtype)
    for target, index, (y, x), mirror in zip(batch, chosen.tolist(), moves.tolist(), mirrored.tolist(), strict=True):
        source = images[index, max(y, 0) : height + y, max(x, 0) : width + x]
        target = (target[:, ::-1] if mirror else target)[max(-y, 0) : height - y, max(-x, 0) : width - x]
        for channel in range(channels) if mirror else [slice(None)]:  # NumPy is slow to reverse whole pixels.
            target[..., channel] = source[..., channel]
    return batch


def _numbers_first(name: str) -> tuple[float, str]:
    return (int(name) if name.isdecimal() else np.inf), name


def _apart(path: Path, validation_path: Path, read: Callable[[Path], list[Labelled]]) -> list[Labelled]:
    """The training and validation images. A file that is in both paths is for validation."""
    (training, *own), validation = read(path), read(validation_path)[-1]
    kept = np.full(len(training.labels), bool(own) or not path.samefile(validation_path))
    if training.images.dtype == validation.images.dtype == object:
        held_out = set(map(os.path.realpath, validation.images))
        kept = np.array([os.path.realpath(file) not in held_out for file in training.images])
    if not kept.any():
        raise ValueError(f"All of {path} is also in {validation_path}, but training and validation must not overlap.")
    return [training if kept.all() else Labelled(training.images[kept], training.labels[kept]), validation]


def _hold_out(data: Labelled, fraction: float) -> tuple[Labelled, Labelled]:
    _, classes, sizes = np.unique(data.labels, return_inverse=True, return_counts=True)
    order = np.lexsort([np.random.default_rng(0).random(len(classes)), classes])
    held = np.zeros(len(classes), bool)
    for members in np.split(order, sizes.cumsum()[:-1]):
        held[members[: min(max(1, round(fraction * len(members))), len(members) - 1)]] = True
    return Labelled(data.images[~held], data.labels[~held]), Labelled(data.images[held], data.labels[held])


def _in_shape(images: np.ndarray, shape: Shape, decode: Callable[..., np.ndarray], track: Track) -> np.ndarray:
    """Decode and resize once, into a temporary file: memory is no limit, and a damaged image shows before training."""
    if images.shape[1:] == shape:
        return np.ascontiguousarray(images)
    needed, folder = len(images) * math.prod(shape), cache_folder()
    if needed > (free := shutil.disk_usage(folder).free):
        raise OSError(
            f"{len(images):,} images of {shape[0]}×{shape[1]} need {needed / 1e9:,.1f} GB in {folder}, which has "
            f"{free / 1e9:,.1f} GB free. Lower model.image_size, or point XDG_CACHE_HOME at a larger disk."
        )
    with tempfile.TemporaryFile(dir=folder) as file, ThreadPoolExecutor(os.cpu_count()) as pool:
        for start in track("Reading images", ((at / len(images), at) for at in range(0, len(images), _CHUNK))):
            for pixels in pool.map(decode, images[start : start + _CHUNK]):
                file.write(pixels.tobytes())
        file.flush()
        return np.asarray(np.memmap(file, np.uint8, "r", shape=(len(images), *shape)))


def _moments(images: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and standard deviation, over at most 32×32 pixels of 2,000 evenly spaced images."""
    count, height, width, _ = images.shape
    sample = images[:: math.ceil(count / 2000), :: math.ceil(height / 32), :: math.ceil(width / 32)]
    channels = [sample[..., channel] / 255 for channel in range(images.shape[-1])]
    return tuple(float(c.mean()) for c in channels), tuple(max(float(c.std()), 1 / 255) for c in channels)
