"""Labelled images from IDX folders, `.npz` files, CSV files and folders of classes."""

from nnjax.data.images.dataset import ImageData
from nnjax.data.images.preprocessing import ImageSource, Preprocessing

__all__ = ["ImageData", "ImageSource", "Preprocessing"]
