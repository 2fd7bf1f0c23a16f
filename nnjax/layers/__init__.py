"""Layers: each is a frozen dataclass and its own parameter pytree, made by `init` and applied by calling it.

Weights are float32. A layer computes in the dtype of its input.
"""

from nnjax.layers.attention import CausalSelfAttention, MultiHeadAttention
from nnjax.layers.block import Block, GPTBlock, TransformerEncoderLayer
from nnjax.layers.embeddings import Embedding, PatchEmbedding, PositionalEncoding
from nnjax.layers.encoder import TransformerEncoder
from nnjax.layers.feed_forward import FeedForward
from nnjax.layers.linear import Linear
from nnjax.layers.norms import BatchNorm, LayerNorm, RMSNorm, Statistics
from nnjax.layers.pytree import layer, static

__all__ = [
    "BatchNorm",
    "Block",
    "CausalSelfAttention",
    "Embedding",
    "FeedForward",
    "GPTBlock",
    "LayerNorm",
    "Linear",
    "MultiHeadAttention",
    "PatchEmbedding",
    "PositionalEncoding",
    "RMSNorm",
    "Statistics",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "layer",
    "static",
]
