"""The formulas in NumPy float64, written without nnjax's code. A layer is only a source of weights and settings."""

import math

import numpy as np
from scipy import special


def softmax(x):
    visible = np.isfinite(x).any(-1, keepdims=True)
    return special.softmax(np.where(visible, x, 0), axis=-1) * visible


ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "relu_squared": lambda x: np.maximum(x, 0) ** 2,
    "quick_gelu": lambda x: x * special.expit(1.702 * x),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "gelu_erf": lambda x: x * special.ndtr(x),
    "silu": lambda x: x * special.expit(x),
}


def sinusoids(length, width):
    wave = [math.sin, math.cos]
    return np.array([[wave[i % 2](p / 10000 ** ((i - i % 2) / width)) for i in range(width)] for p in range(length)])


def rope(x, positions, base=10000.0, layout="interleaved"):
    """Each pair of features as a complex number, times exp(i·angle)."""
    half = x.shape[-1] // 2
    real, imaginary = (
        (np.s_[..., ::2], np.s_[..., 1::2]) if layout == "interleaved" else (np.s_[..., :half], np.s_[..., half:])
    )
    turns = np.exp(1j * np.asarray(positions)[..., None, None] / base ** (np.arange(half) / half))
    rotated, out = (x[real] + 1j * x[imaginary]) * turns, np.empty_like(x)
    out[real], out[imaginary] = rotated.real, rotated.imag
    return out


def linear(layer, x):
    return x @ layer.kernel + (0 if layer.bias is None else layer.bias)


def norm(layer, x):
    kind = type(layer).__name__
    if kind == "RMSNorm":
        return layer.scale * x / np.sqrt((x**2).mean(-1, keepdims=True) + layer.eps)
    axes = -1 if kind == "LayerNorm" else tuple(range(x.ndim - 1))
    return (
        layer.scale * (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + layer.eps) + layer.bias
    )


def feed_forward(layer, x):
    if layer.activation == "swiglu":
        return linear(layer.down, ACTIVATIONS["silu"](linear(layer.gate, x)) * linear(layer.up, x))
    return linear(layer.down, ACTIVATIONS[layer.activation](linear(layer.up, x)))


def attention(layer, x, context=None):
    """One head at a time, with the whole score matrix. ALiBi's slopes hold for a power of two of heads."""
    context = x if context is None else context
    width, index = x.shape[-1] // layer.num_heads, np.arange(x.shape[1])
    sources = (layer.query, x), (layer.key, context), (layer.value, context)
    q, k, v = (linear(part, source).reshape(*source.shape[:2], -1, width) for part, source in sources)
    if layer.query_norm:
        q, k = norm(layer.query_norm, q), norm(layer.key_norm, k)
    if layer.rope:
        q, k = (rope(part, index, layer.rope_base, layer.rope) for part in (q, k))
    heads = []
    for head in range(layer.num_heads):
        shared = head * k.shape[2] // layer.num_heads
        scores = q[:, :, head] @ k[:, :, shared].swapaxes(1, 2) / math.sqrt(width)
        if layer.alibi:
            scores -= 2 ** (-8 * (head + 1) / layer.num_heads) * abs(index[:, None] - index)
        if type(layer).__name__ == "CausalSelfAttention":
            scores = np.where(index[:, None] >= index, scores, -np.inf)
        if layer.window:
            scores = np.where(abs(index[:, None] - index) < layer.window, scores, -np.inf)
        heads.append(softmax(scores) @ v[:, :, shared])
    return linear(layer.output, np.concatenate(heads, -1))


def block(layer, x):
    x = x + attention(layer.attention, norm(layer.attention_norm, x))
    return x + feed_forward(layer.feed_forward, norm(layer.feed_forward_norm, x))


def positional_encoding(layer, x):
    return x + (sinusoids(*x.shape[1:]) if layer.table is None else layer.table.embedding[: x.shape[1]])


def patch_embedding(layer, images):
    side, (batch, height, width, _) = layer.patch_size, images.shape
    corners = [(y, x) for y in range(0, height, side) for x in range(0, width, side)]
    patches = [images[:, y : y + side, x : x + side].reshape(batch, -1) for y, x in corners]
    return linear(layer.projection, np.stack(patches, 1))


def encoder(layer, x):
    if layer.class_embedding is not None:
        x = np.concatenate([np.tile(layer.class_embedding.embedding, (len(x), 1, 1)), x], 1)
    x = positional_encoding(layer.position_embedding, x)
    for each in layer.blocks:
        x = block(each, x)
    x = x if layer.final_norm is None else norm(layer.final_norm, x)
    return x.mean(1) if layer.class_embedding is None else x[:, 0]


def gpt(model, tokens):
    x = model.token_embedding.embedding[tokens]
    x = x if model.position_embedding is None else positional_encoding(model.position_embedding, x)
    for each in model.blocks:
        x = block(each, x)
    x = norm(model.final_norm, x)
    return x @ model.token_embedding.embedding.T if model.head is None else linear(model.head, x)


def vit(model, images):
    return linear(model.head, encoder(model.encoder, patch_embedding(model.patch_embedding, images)))


def mlp(model, images):
    x = images.reshape(len(images), -1)
    for layer in model.hidden:
        x = ACTIVATIONS[model.config.activation](linear(layer, x))
    return linear(model.head, x)
