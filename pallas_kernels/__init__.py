"""Pallas kernels, each with one public function, a `jax.numpy` reference and an `implementation=` argument."""

from pallas_kernels.attention.adapter import flax_attention_fn
from pallas_kernels.attention.api import attention, attention_backend
from pallas_kernels.attention.online_softmax import finish_softmax, merge_softmax
from pallas_kernels.backends import assume_target, use_references
from pallas_kernels.symmetric_matmul.api import symmetric_matmul

__all__ = [
    "assume_target",
    "attention",
    "attention_backend",
    "finish_softmax",
    "flax_attention_fn",
    "merge_softmax",
    "symmetric_matmul",
    "use_references",
]
