"""Models in the format of transformers: reading them from the hub or a folder, and writing them."""

from nnjax.pretrained.exporting import export
from nnjax.pretrained.families import read_config
from nnjax.pretrained.files import Files
from nnjax.pretrained.images import read_preprocessing
from nnjax.pretrained.tokenizer import read_tokenizer
from nnjax.pretrained.weights import read_model

__all__ = ["Files", "export", "read_config", "read_model", "read_preprocessing", "read_tokenizer"]
