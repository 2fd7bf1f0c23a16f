"""Finding images and their labels in each supported layout."""

import gzip
import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from nnjax.data.images.preprocessing import Shape, as_bytes
from nnjax.data.images.table import read_table

_TRAINING = ("train", "training")
_VALIDATION = ("val", "valid", "validation", "test", "testing", "t10k")
_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NPZ_NAMES = (("x", "y"), ("images", "labels"), ("image", "label"), ("data", "labels"), ("arr_0", "arr_1"))
_OTHER_PHOTO_SUFFIXES = (".heic", ".heif", ".jxl")  # Pillow cannot read these: report them, rather than skip them.


class Labelled(NamedTuple):
    images: np.ndarray
    """Bytes of shape [count, height, width, channels], or the paths of image files."""
    labels: np.ndarray


def read_images(path: Path, shape: Shape, channels_first: bool | None) -> list[Labelled]:
    """The images at `path`: those for training and, if the layout sets some apart, those for validation."""
    if path.is_dir() and not any(_idx_files(path, "images")):
        return [_read_classes(folder) for folder in _split_folders(path)]
    if path.is_dir():
        splits = _read_idx_folder(path)
    elif path.suffix.lower() == ".npz":
        splits = _read_npz(path)
    elif path.name.lower().removesuffix(".gz").endswith((".csv", ".tsv")):
        splits = [read_table(path)]
    else:
        raise ValueError(f"{path} is no .npz file, CSV file, folder of IDX files or folder of classes.")
    return [_from_arrays(*split, path, shape, channels_first) for split in splits]


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX", "@eaDir")))


def _split_folders(path: Path) -> list[Path]:
    folders = {folder.name.lower(): folder for folder in _visible(path) if folder.is_dir()}
    training = next((folders[name] for name in _TRAINING if name in folders), None)
    if training is None:
        return _loosely_named_splits(folders) or [path]
    if folders.keys() - {*_TRAINING, *_VALIDATION} and not any(map(Path.is_dir, _visible(training))):
        return [path]  # Beside other classes and with no folders of its own, "train" is the vehicle.
    return [training, *[folders[name] for name in _VALIDATION if name in folders][:1]]


def _loosely_named_splits(folders: dict[str, Path]) -> list[Path]:
    """Such as training_set and test_set, if both hold folders of the same classes."""

    def named(words: tuple[str, ...]) -> list[Path]:
        patterns = (re.compile(rf"(?<![a-z]){word}(set|data)?(?![a-z])") for word in words)
        return [folder for pattern in patterns for name, folder in folders.items() if pattern.search(name)]

    training, validation = named(_TRAINING), named(_VALIDATION)[:1]
    if len(training) != 1 or not validation or training == validation:
        return []
    first, second = ({entry.name for entry in _visible(split) if entry.is_dir()} for split in training + validation)
    return training + validation if first & second else []


def _read_classes(path: Path) -> Labelled:
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    suffixes.update(_OTHER_PHOTO_SUFFIXES)

    def image_files(folder: Path) -> Iterator[str]:
        for entry in _visible(folder):
            if entry.is_dir():
                yield from image_files(entry)
            elif entry.suffix.lower() in suffixes:
                yield str(entry)

    found = [(file, folder.name) for folder in _visible(path) if folder.is_dir() for file in image_files(folder)]
    if not found:
        raise ValueError(f"{path} has no images in folders. Give each class a folder, as in {path / 'cats' / '1.jpg'}.")
    files, labels = zip(*found, strict=True)
    return Labelled(np.array(files, object), np.array(labels))


def _idx_files(folder: Path, part: str, split: str = ".*") -> list[Path]:
    pattern = re.compile(rf"(.*[-_.])?{split}[-_.]{part}[-_.]idx\d[-_.]\w+(\.gz)?", re.IGNORECASE)
    return [path for path in _visible(folder) if path.is_file() and pattern.fullmatch(path.name)]


def _read_idx_folder(folder: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    def find(part: str, names: tuple[str, ...]) -> Path:
        files = _idx_files(folder, part, f"({'|'.join(names)})")
        if len({file.name.lower().removesuffix(".gz") for file in files}) != 1:
            raise ValueError(
                f"{folder} must hold one file named like {names[0]}-{part}-idx*-ubyte, "
                f"but holds {[file.name for file in files] or 'none'}."
            )
        return files[0]

    splits = [_TRAINING, _VALIDATION] if _idx_files(folder, "images", f"({'|'.join(_VALIDATION)})") else [_TRAINING]
    return [(_read_idx(find("images", names)), _read_idx(find("labels", names))) for names in splits]


def _read_idx(path: Path) -> np.ndarray:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
        dtype, rank = _IDX_DTYPES[content[2]], content[3]
        return np.frombuffer(content, dtype, offset=4 + 4 * rank).reshape(
            np.frombuffer(content, ">u4", rank, 4).tolist()
        )
    except (gzip.BadGzipFile, EOFError, zlib.error, LookupError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or no IDX file ({error}). Replace it.") from None


def _read_npz(path: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    try:
        with path.open("rb") as file:
            arrays = {name.lower(): array for name, array in np.lib.npyio.NpzFile(file).items()}
    except (zipfile.BadZipFile, EOFError, zlib.error, ValueError) as error:
        raise ValueError(f"{path} is damaged, or no .npz file of plain arrays ({error}). Replace it.") from None

    def find(*splits: str) -> list[tuple[np.ndarray, np.ndarray]]:
        """The first pair of arrays named like x_train and y_train, or train_x and train_y. The split "" is x and y."""
        for split, (x, y), form in product(splits, _NPZ_NAMES, ("{0}_{1}", "{1}_{0}")):
            images, labels = (form.format(name, split).strip("_") for name in (x, y))
            if images in arrays and labels in arrays:
                return [(arrays[images], arrays[labels])]
        return []

    if not (training := find(*_TRAINING, "")):
        raise ValueError(f"{path} holds {sorted(arrays)}. Name the arrays images and labels, or x_train and y_train.")
    return training + find(*_VALIDATION)


def _from_arrays(
    images: np.ndarray, labels: np.ndarray, path: Path, shape: Shape, channels_first: bool | None
) -> Labelled:
    if images.ndim not in (2, 3, 4) or not images.size or labels.shape[:1] != images.shape[:1]:
        raise ValueError(
            f"{path} has images of shape {list(images.shape)} and labels of shape {list(labels.shape)}. "
            "Give [count, height, width] or [count, height, width, channels], and one label for each."
        )
    if images.ndim == 2:
        images = _unflatten(images, path, shape, channels_first)
    elif images.ndim == 3:
        images = images[..., None]
    elif channels_first or (channels_first is None and images.shape[1] <= 4 < images.shape[3]):
        images = images.transpose(0, 2, 3, 1)
    if images.shape[3] > 4:
        raise ValueError(f"{path} has images with {images.shape[3]} channels, but they must have 1 to 4.")
    return Labelled(as_bytes(images, str(path)), _label_names(labels, path))


def _unflatten(rows: np.ndarray, path: Path, shape: Shape, channels_first: bool | None) -> np.ndarray:
    size = rows.shape[1]
    candidates = [shape, *((side := math.isqrt(size // channels), side, channels) for channels in (1, 3))]
    if not (fitting := [candidate for candidate in candidates if math.prod(candidate) == size]):
        raise ValueError(
            f"{path} has {size} pixel values in a row, which make neither a square image nor the model's "
            f"{'×'.join(map(str, shape))}. Give a label and then pixels alone, or set model.image_size=[HEIGHT,WIDTH]."
        )
    height, width, channels = fitting[0]
    if channels > 1 and channels_first is None:
        raise ValueError(
            f"{path} has rows of colour pixels, in an order that it does not state. Set data.channels_first=true if "
            "all the red values come first, as in CIFAR's files, or false if they run red, green, blue, red."
        )
    if channels_first:
        return rows.reshape(-1, channels, height, width).transpose(0, 2, 3, 1)
    return rows.reshape(-1, height, width, channels)


def _label_names(labels: np.ndarray, path: Path) -> np.ndarray:
    """Class numbers, names or one-hot rows as strings, so that 3 and 3.0 are one class."""
    labels = labels.reshape(len(labels), -1)
    if labels.shape[1] != 1:
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
            raise ValueError(f"{path} has {labels.shape[1]} labels for each image. Give one class for each.")
        return labels.argmax(1).astype(str)
    try:
        numbers = labels[:, 0].astype(float)
    except ValueError:
        return labels[:, 0].astype(str)
    if (odd := numbers[~np.isfinite(numbers) | (numbers != np.rint(numbers))]).size:
        raise ValueError(
            f"{path} has the label {odd[0]:g}. Labels must be whole numbers or names, and come first in a row."
        )
    return numbers.astype(int).astype(str)
