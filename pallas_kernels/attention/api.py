"""The public call: check the arguments, describe the mask, and hand both to a backend."""

import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import backends
from pallas_kernels.attention import reference, xla
from pallas_kernels.attention.mask import Mask


def attention(q, k, v, *, causal=False, segment_ids=None, alibi_slopes=None, window=None, scale=None, implementation=None):
    backend = attention_backend(q, k, v, implementation=implementation)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return _attend(q, k, v, segment_ids, alibi_slopes, causal, window, scale, backend)


def attention_backend(q, k, v, *, implementation=None, **options):
    return backends.choose(implementation, {"xla": None})


@functools.partial(jax.jit, static_argnums=(5, 6, 7, 8))
def _attend(q, k, v, segment_ids, slopes, causal, window, scale, backend):
    if slopes is not None:
        slopes = jnp.broadcast_to(slopes, (q.shape[0], q.shape[2]))
    mask = Mask.describe(q.shape[1], k.shape[1], causal, window, segment_ids, slopes)
    return {"xla": xla, "reference": reference}[backend].attend(q, k, v, mask, scale)
