"""Pallas kernels, each with one public function, a `jax.numpy` reference and an `implementation=` argument."""

from pallas_kernels.attention.adapter import flax_attention_fn
from pallas_kernels.attention.api import attention, attention_backend
from pallas_kernels.attention.online_softmax import finish_softmax, merge_softmax
from pallas_kernels.backends import assume_target, use_references
from pallas_kernels.decode_attention.api import decode_attention
from pallas_kernels.decode_linear.api import decode_linear
from pallas_kernels.feed_forward.api import feed_forward
from pallas_kernels.linear.api import linear
from pallas_kernels.linear_cross_entropy.api import linear_cross_entropy
from pallas_kernels.norm.api import residual_norm
from pallas_kernels.symmetric_matmul.api import symmetric_matmul

__all__ = [
    "assume_target",
    "attention",
    "attention_backend",
    "decode_attention",
    "decode_linear",
    "feed_forward",
    "finish_softmax",
    "flax_attention_fn",
    "linear",
    "linear_cross_entropy",
    "merge_softmax",
    "residual_norm",
    "symmetric_matmul",
    "use_references",
]
