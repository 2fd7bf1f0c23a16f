"""Attention and its gradients by their formulas, in NumPy float64, and random inputs for them."""

import jax.numpy as jnp
import numpy as np


def visible(q_length, k_length, causal=False, window=None, segment_ids=None):
    """Booleans `[batch or 1, queries, keys]`, and each pair's distance."""
    ahead = np.arange(k_length)[None] - np.arange(k_length - q_length, k_length)[:, None]
    seen = ((ahead <= 0) | (not causal))[None]
    if window is not None:
        seen = seen & (abs(ahead) < window)
    if segment_ids is not None:
        ids = np.asarray(segment_ids)
        seen = seen & (ids[:, -q_length:, None] == ids[:, None]) & (ids[:, None] >= 0)
    return seen, abs(ahead)


def oracle(q, k, v, d_out, *, alibi_slopes=None, scale=None, deterministic=False, **mask):
    """`(out, dq, dk, dv)`."""
    q, k, v, d_out = (np.asarray(x).astype(np.float64).swapaxes(1, 2) for x in (q, k, v, d_out))
    scale = q.shape[3] ** -0.5 if scale is None else scale
    seen, distance = visible(q.shape[2], k.shape[2], **mask)
    out, dq, dk, dv = (np.zeros_like(x) for x in (q, q, k, v))
    for head in range(q.shape[1]):
        key_head = head // (q.shape[1] // k.shape[1])
        scores = scale * q[:, head] @ k[:, key_head].mT
        if alibi_slopes is not None:
            scores = scores - float(alibi_slopes[head]) * distance
        scores = np.where(seen, scores, -1e300)
        weights = np.exp(scores - scores.max(-1, keepdims=True)) * seen
        weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
        d_weights = d_out[:, head] @ v[:, key_head].mT
        d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
        out[:, head] = weights @ v[:, key_head]
        dq[:, head] = scale * d_scores @ k[:, key_head]
        dk[:, key_head] += scale * d_scores.mT @ q[:, head]
        dv[:, key_head] += weights.mT @ d_out[:, head]
    return tuple(x.swapaxes(1, 2) for x in (out, dq, dk, dv))


def random_inputs(batch, q_length, k_length, heads, key_heads, width, dtype, seed=0):
    """`(q, k, v, d_out)`."""
    rng = np.random.default_rng(seed)
    queries, keys = (batch, q_length, heads, width), (batch, k_length, key_heads, width)
    return tuple(jnp.asarray(rng.standard_normal(shape).astype(dtype)) for shape in (queries, keys, keys, queries))


def random_ids(rng, batch, length, kind):
    """Packed documents with "sorted" or "shuffled" ids and padding at both ends, or ids "scattered" anywhere."""
    if kind == "scattered":
        return rng.integers(-2, 3, (batch, length), dtype=np.int32)
    ids = np.cumsum(rng.random((batch, length)) < 3 / length, axis=1, dtype=np.int32)
    if kind == "shuffled":
        ids = rng.integers(0, 2**31, length + 1, dtype=np.int32)[ids]
    position, margins = np.arange(length), rng.integers(0, length // 3 + 1, (2, batch, 1))
    return np.where((position < margins[0]) | (position >= length - margins[1]), -1, ids).astype(np.int32)


def relative_error(actual, expected):
    """In norm; where the right answer is zero, the root mean square."""
    difference = np.asarray(actual).astype(np.float64) - expected
    size = np.linalg.norm(expected)
    return np.linalg.norm(difference) / (size if size > 1e-9 else expected.size**0.5)
