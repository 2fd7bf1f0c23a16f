"""From any image to a model's input: one path for training and for classifying."""

import os
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from PIL import Image, ImageOps

ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray
Shape = tuple[int, int, int]


@dataclass(frozen=True)
class Preprocessing:
    """What a classifier was trained on: the shape, each channel's moments on a scale of 0 to 1, and the classes.

    Images of other proportions are cropped or, without `crop`, stretched. `resample` names one of Pillow's filters.
    """

    shape: Shape
    mean: tuple[float, ...]
    std: tuple[float, ...]
    classes: tuple[str, ...]
    crop: bool = True
    resample: str = "bicubic"

    def __post_init__(self) -> None:
        for name in "shape", "mean", "std", "classes":  # JSON gives lists, which jit cannot hash.
            object.__setattr__(self, name, tuple(getattr(self, name)))

    def pixels(self, source: ImageSource) -> np.ndarray:
        return load_pixels(source, self.shape, self.crop, self.resample)

    def normalize(self, pixels: Any) -> Any:
        """A batch of bytes as a model's input. It takes JAX arrays too, so that only bytes travel to the device."""
        mean, std = np.array([self.mean, self.std], np.float32).reshape(2, 1, 1, 1, -1)
        return (pixels.astype(np.float32) / 255 - mean) / std


def load_pixels(source: ImageSource, shape: Shape, crop: bool = True, resample: str = "bicubic") -> np.ndarray:
    """Bytes of `shape`: the image upright, on white, and scaled to cover the shape and cropped, or else stretched."""
    fit = partial(_fit, shape=shape, crop=crop, resample=Image.Resampling[resample.upper()])
    if isinstance(source, np.ndarray):
        if source.ndim != 2 and (source.ndim != 3 or source.shape[2] > 4):
            raise ValueError(
                f"An image has shape {list(source.shape)}, but must be [height, width] or have 1 to 4 channels last."
            )
        pixels = source if source.dtype == np.uint8 else as_bytes(source, "An image")
        return fit(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))
    if isinstance(source, Image.Image):
        return fit(source)
    try:
        with Image.open(source) as image:
            if crop:  # A large JPEG then decodes at a fraction of its size. Stretching keeps to transformers' pixels.
                image.draft(None, (2 * max(shape), 2 * max(shape)))
            return fit(image)
    except FileNotFoundError:
        raise FileNotFoundError(f"The image {source} does not exist.") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"{source} cannot be read as an image ({error}). Replace or remove it.") from None


def _fit(image: Image.Image, shape: Shape, crop: bool, resample: Image.Resampling) -> np.ndarray:
    height, width, channels = shape
    sixteen_bits = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    image = ImageOps.exif_transpose(image)
    if sixteen_bits:  # Pillow's own conversion clips at 255.
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    elif image.mode in ("I", "F"):
        image = Image.fromarray(as_bytes(np.asarray(image), "The image"))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    image = ImageOps.fit(image, (width, height), resample) if crop else image.resize((width, height), resample)
    return np.asarray(image).reshape(shape)


def as_bytes(pixels: np.ndarray, name: str) -> np.ndarray:
    """Pixels from 0 to 1, from 0 to 255, or of 16 bits, as bytes. The brightest pixel tells which."""
    if pixels.dtype.kind not in "buif":
        raise ValueError(f"{name} holds {pixels.dtype} values, but pixels must be numbers.")
    low, high = float(pixels.min()), float(pixels.max())
    # Resampling and rounding leave values a little outside their range.
    white = 1 if high < 1.5 else 65535 if high > 255 and pixels.dtype == np.uint16 else 255
    if not (low >= -0.01 * white and high < white + 0.5):
        raise ValueError(f"{name} has pixels from {low:g} to {high:g}. Give them unnormalised, in 0–1 or 0–255.")
    if white == 255 and pixels.dtype == np.uint8:
        return pixels
    return np.rint(pixels * np.float32(255 / white)).clip(0, 255).astype(np.uint8)
