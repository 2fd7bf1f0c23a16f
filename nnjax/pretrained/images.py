"""A ViT's preprocessing, as transformers stores it."""

from typing import Any

import numpy as np
from PIL.Image import Resampling

from nnjax.data.images import Preprocessing
from nnjax.models import ViTConfig
from nnjax.pretrained.family import Settings, require
from nnjax.pretrained.files import Files
from nnjax.pretrained.vit import read_classes

_FILE = "preprocessor_config.json"


def read_preprocessing(files: Files, config: ViTConfig) -> Preprocessing | None:
    if not (settings := files.json(_FILE)):
        return None
    height, width, channels = config.image_shape
    sizes: tuple[Any, ...] = {"height": height, "width": width}, [height, width], *[height][: height == width]
    crop = bool(settings.get("do_center_crop"))
    try:
        require(settings, do_pad=(False,), resample=tuple(map(int, Resampling)))
        if crop:
            require(settings, do_resize=(True,))
            require({"size": 224} | settings, size=({"shortest_edge": max(height, width)},), crop_size=sizes)
        elif settings.get("do_resize", True):
            require({"size": 224} | settings, size=sizes)
        # Ours are moments on a scale of 0 to 1, whatever theirs is.
        white = 255 * (settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1)
        moments = [settings.get(name, 0.5) for name in ("image_mean", "image_std")]
        mean, std = (
            np.broadcast_to(x, channels) / white for x in (moments if settings.get("do_normalize", True) else (0, 1))
        )
    except (ValueError, TypeError) as error:
        raise ValueError(f"In {_FILE} of {files.name}: {error}") from None
    classes, resample = read_classes(files.json("config.json")), Resampling(settings.get("resample", 2)).name.lower()
    return Preprocessing(config.image_shape, mean.tolist(), std.tolist(), classes, crop, resample)


def write_preprocessing(preprocessing: Preprocessing) -> dict[str, Settings]:
    """The content of each file."""
    height, width, channels = preprocessing.shape
    size = {"height": height, "width": width}
    if preprocessing.crop and height != width:
        raise ValueError(f"image_size is [{height}, {width}], but transformers scales and crops to squares only.")
    cropped = {"size": {"shortest_edge": height}, "do_center_crop": True, "crop_size": size}
    settings = {
        "image_processor_type": "ViTImageProcessor",
        **(cropped if preprocessing.crop else {"size": size}),
        "resample": int(Resampling[preprocessing.resample.upper()]),
        "do_convert_rgb": channels == 3,
        "image_mean": preprocessing.mean,
        "image_std": preprocessing.std,
    }
    return {_FILE: settings}
