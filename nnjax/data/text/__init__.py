"""Text from plain files, JSON Lines, Parquet and files of tokens."""

from nnjax.data.text.dataset import TextData, evaluation_batches
from nnjax.data.text.readers import read_text

__all__ = ["TextData", "evaluation_batches", "read_text"]
