"""Math without parameters.

Features come last. Results have the input's dtype, and are computed in at least float32.
"""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nnjax.checks import check_choice, check_fraction, check_positive, check_shape, check_sizes
from pallas_kernels import (
    attention,
    attention_backend,
    decode_attention,
    finish_softmax,
    merge_softmax,
    residual_norm,
    use_references,
)
from pallas_kernels.attention.api import narrow_ids
from pallas_kernels.feed_forward.reference import ACTIVATIONS
from pallas_kernels.partitioning import under_explicit_axes

__all__ = [
    "RopeScaling",
    "alibi_slopes",
    "attention",
    "attention_backend",
    "decode_attention",
    "document_positions",
    "dropout",
    "finish_softmax",
    "gelu",
    "layer_norm",
    "log_softmax",
    "merge_softmax",
    "quick_gelu",
    "relu",
    "rms_norm",
    "rope",
    "silu",
    "sinusoids",
    "softmax",
    "swiglu",
    "use_references",
]

RopeLayout = Literal["interleaved", "half"]


@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """Llama 3's longer context, which slows the pairs that turn few times within `original_length` positions.

    Those with under `low_turns` turn `factor` times slower, those with over `high_turns` as before, and the rest blend.
    """

    factor: float
    original_length: int
    low_turns: float = 1.0
    high_turns: float = 4.0

    def __post_init__(self) -> None:
        check_sizes(original_length=self.original_length)
        check_positive(factor=self.factor, **{"high_turns − low_turns": self.high_turns - self.low_turns})

    def __call__(self, frequencies: np.ndarray) -> np.ndarray:
        turns = frequencies * self.original_length / (2 * math.pi)
        return frequencies * np.interp(turns, [self.low_turns, self.high_turns], [1 / self.factor, 1])


def float_dtype(x: Array) -> DTypeLike:
    """The dtype of a result computed from `x`: its own, or the default float for integers."""
    return jnp.result_type(x, float)


def widen(x: Array) -> Array:
    """`x` in at least float32."""
    return jnp.asarray(x, jnp.promote_types(float_dtype(x), jnp.float32))


def per_feature(vector: Float[Array, " width"], like: Float[Array, "... width"]) -> Array:
    """`vector` in the dtype and rank of `like`, to broadcast along its last axis."""
    return jnp.expand_dims(vector.astype(like.dtype), range(like.ndim - 1))


def take_rows(table: Array, ids: Int[Array, "..."]) -> Array:
    """`table[ids]`, and NaN for an id outside the table."""
    whole = "_" * table.ndim
    return under_explicit_axes(_take_rows, ("m", whole), "m" + whole[1:], ids, jnp.asarray(table))


def _take_rows(ids: Array, table: Array) -> Array:
    return table.at[ids].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)


def activate(name: str, x: Array) -> Array:
    """The activation with this name in a model's config."""
    return ACTIVATIONS[name](widen(x)).astype(float_dtype(x))


def relu(x: Array) -> Array:
    """max(x, 0), with gradient 0 at 0."""
    return ACTIVATIONS["relu"](x)


def quick_gelu(x: Array) -> Array:
    """x·σ(1.702x)."""
    return activate("quick_gelu", x)


def gelu(x: Array, approximate: bool = True) -> Array:
    """x·Φ(x), in GPT-2's tanh form, or with the exact erf if not `approximate`."""
    return activate("gelu_tanh" if approximate else "gelu_erf", x)


def silu(x: Array) -> Array:
    """x·σ(x)."""
    return activate("silu", x)


def swiglu(
    x: Float[Array, "... width"], gate_kernel: Float[Array, "width hidden"], up_kernel: Float[Array, "width hidden"]
) -> Float[Array, "... hidden"]:
    """silu(x·gate_kernel) ⊙ (x·up_kernel)."""
    check_shape("swiglu's gate_kernel", gate_kernel.shape, x.shape[-1], "hidden")
    check_shape("swiglu's up_kernel", up_kernel.shape, *gate_kernel.shape)
    dtype = float_dtype(x)
    return silu(jnp.dot(x, gate_kernel.astype(dtype))) * jnp.dot(x, up_kernel.astype(dtype))


def softmax(x: Array, axis: int = -1) -> Array:
    """exp(x) / Σ exp(x), without overflow. A row of only −inf gives zeros, with zero gradient."""
    shifted, total = _shifted_and_total(x, axis)
    return (jnp.exp(shifted) / total).astype(float_dtype(x))


def log_softmax(x: Array, axis: int = -1) -> Array:
    """x − log Σ exp(x), without overflow. A row of only −inf stays −inf."""
    shifted, total = _shifted_and_total(x, axis)
    return (shifted - jnp.log(total)).astype(float_dtype(x))


def _shifted_and_total(x: Array, axis: int) -> tuple[Array, Array]:
    x = widen(x)
    peak = jax.lax.stop_gradient(x.max(axis, keepdims=True))
    empty = peak == -jnp.inf
    shifted = x - jnp.where(empty, 0, peak)
    return shifted, jnp.where(empty, 1, jnp.exp(shifted).sum(axis, keepdims=True))


def layer_norm(
    x: Float[Array, "... width"], scale: Float[Array, " width"], bias: Float[Array, " width"], eps: float = 1e-5
) -> Float[Array, "... width"]:
    """scale·(x − mean) / √(variance + eps) + bias, over the last axis."""
    return stream_and_norm("layer_norm", x, scale, bias, eps, residual=False)[1]


def rms_norm(
    x: Float[Array, "... width"], scale: Float[Array, " width"], eps: float = 1e-6
) -> Float[Array, "... width"]:
    """scale·x / √(mean(x²) + eps), over the last axis."""
    return stream_and_norm("rms_norm", x, scale, None, eps, residual=False)[1]


def stream_and_norm(
    name: str, x: Array, scale: Array, bias: Array | None, eps: float, residual: bool = True
) -> tuple[Array, Array]:
    """`x` for a residual stream to continue from, and its layer norm, or without a bias its RMS norm."""
    check_shape(f"{name}'s scale", scale.shape, "width")
    check_shape(f"{name}'s input", x.shape, ..., *scale.shape)
    if bias is not None:
        check_shape(f"{name}'s bias", bias.shape, *scale.shape)
    return residual_norm(
        jnp.asarray(x, float_dtype(x)), scale, bias, eps=eps, centre=bias is not None, residual=residual
    )


def sinusoids(positions: Int[Array, "..."], width: int, dtype: DTypeLike = jnp.float32) -> Float[Array, "... width"]:
    """sin(position / 10000^(2i/width)) at feature 2i, and the cosine at 2i + 1. An odd width ends with a sine."""
    check_sizes(width=width)
    angles = _angles(positions, width, 10000.0, dtype)
    pairs = jnp.stack([jnp.sin(angles), jnp.cos(angles)], -1)
    return jax.lax.collapse(pairs, -2)[..., :width].astype(dtype)


def rope(
    x: Float[Array, "batch length heads width"],
    positions: Int[Array, "*batch length"],
    base: float = 10000.0,
    layout: RopeLayout = "interleaved",
    scaling: RopeScaling | None = None,
) -> Float[Array, "batch length heads width"]:
    """Rotate the i-th pair of features by position / base^(2i/width).

    That pair is (2i, 2i + 1) in the "interleaved" layout, and (i, i + width/2) in the "half" layout.
    """
    check_shape("rope's input", x.shape, "batch", "length", "heads", "width")
    check_choice("layout", layout, get_args(RopeLayout))
    check_positive(base=base)
    batch, length, _, width = x.shape
    if width % 2:
        raise ValueError(f"RoPE rotates pairs of features, but the heads are {width} wide. Choose an even width.")
    angles = _angles(per_token(positions, batch, length), width, base, float_dtype(x), scaling)[:, :, None]
    shape, axis = ((width // 2, 2), -1) if layout == "interleaved" else ((2, width // 2), -2)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    # In this form XLA makes one pass over memory, at its full speed, and computes the tables once for all heads.
    tables = [jax.lax.collapse(jnp.stack(pair, axis), 3) for pair in ((cos, cos), (-sin, sin))]
    own, partner = jax.lax.optimization_barrier(tables) if length > 1 else tables
    partners = jnp.flip(x.reshape(*x.shape[:-1], *shape), axis).reshape(x.shape)
    return (widen(x) * own + widen(partners) * partner).astype(float_dtype(x))


def per_token(positions: Int[Array, "*batch length"] | None, batch: int, length: int) -> Int[Array, "#batch length"]:
    """`positions` with a batch axis, counting from 0 if there are none."""
    positions = jnp.atleast_2d(jnp.arange(length) if positions is None else jnp.asarray(positions))
    check_shape("positions", positions.shape, 1 if len(positions) == 1 else batch, length)
    return positions


def _angles(positions: Array, width: int, base: float, dtype: DTypeLike, scaling: RopeScaling | None = None) -> Array:
    dtype = jnp.promote_types(dtype, jnp.float32)
    unscaled = base ** -(np.arange(0, width, 2) / width)
    frequencies = jnp.asarray(scaling(unscaled) if scaling else unscaled, dtype)
    positions = jnp.asarray(positions, dtype)[..., None]
    return positions * per_feature(frequencies, positions)


def document_positions(segment_ids: Int[Array, "batch length"]) -> Int[Array, "batch length"]:
    """Each token's position in its document: a count from 0 that restarts wherever the id changes.

    Padding, whose ids are negative, gets 0. It neither counts nor ends a document.
    """
    check_shape("segment_ids", segment_ids.shape, "batch", "length")
    ids = jnp.asarray(narrow_ids(segment_ids))
    real = ids >= 0
    latest = jnp.take_along_axis(ids, jax.lax.cummax(jnp.where(real, jnp.arange(ids.shape[1])[None], 0), axis=1), 1)
    earlier = real.cumsum(1) - real
    starts = jnp.where(latest != jnp.roll(latest, 1, axis=1), earlier, 0)
    return jnp.where(real, earlier - jax.lax.cummax(starts, axis=1), 0)


def alibi_slopes(heads: int) -> Float[Array, " heads"]:
    """The float32 slopes of Press et al. (2022): 2^(−8h/n) for h = 1 … n, the largest power of two up to `heads`.

    The remaining heads take every other slope of the series for 2n.
    """
    check_sizes(heads=heads)
    n = 2 ** int(math.log2(heads))
    steps = np.concatenate([np.arange(n) + 1, np.arange(heads - n) + 0.5])
    return jnp.asarray(2 ** (-8 * steps / n), jnp.float32)


def dropout(x: Array, rate: float, key: PRNGKeyArray | None) -> Array:
    """Zero each element with probability `rate`, and divide the rest by 1 − rate. Without a key, return `x`."""
    check_fraction("dropout", rate, below_one=True)
    if key is None or rate == 0:
        return x
    keep = _hashed_bits(key, x.shape) >= np.uint32(rate * 2**32)
    return jnp.where(keep, widen(x) * (1 / (1 - rate)), 0).astype(float_dtype(x))


def _hashed_bits(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    """MurmurHash3's finaliser over each element's index: a tenth of the arithmetic of `jax.random.bits`."""
    first_seed, second_seed = jax.random.bits(key, (2,), jnp.uint32)
    bits = jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape) + first_seed
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B) + second_seed
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
