"""Hand-derived backward passes, against `jax.grad`."""

import jax
import numpy as np
import pytest
from scipy import special

from nnjax import layers, losses, ops
from tests import oracles
from tests.helpers import assert_close, jit, normal

X, G = normal(6, 8), normal(6, 8, seed=1)


def pullback(function, cotangent, *inputs):
    return jit(jax.grad(lambda inputs: (function(*inputs) * cotangent).sum()))(inputs)


def test_linear():
    kernel = normal(8, 8)
    layer, x = pullback(lambda layer, x: layer(x), G, layers.Linear(kernel, normal(8)), X)
    assert_close(x, G @ kernel.T)
    assert_close(layer.kernel, X.T @ G)
    assert_close(layer.bias, G.sum(0))


SIGMOID, SOFTMAX = special.expit(1.702 * X), special.softmax(X, -1)


@pytest.mark.parametrize(
    ("function", "gradient"),
    [
        (ops.relu, G * (X > 0)),
        (ops.quick_gelu, G * SIGMOID * (1 + 1.702 * X * (1 - SIGMOID))),
        (ops.softmax, SOFTMAX * (G - (SOFTMAX * G).sum(-1, keepdims=True))),
        (lambda x: layers.PositionalEncoding.init(8)(x[None])[0], G),
    ],
)
def test_layers_without_parameters(function, gradient):
    assert_close(pullback(function, G, X)[0], gradient)


def test_layer_norm():
    scale, deviation = normal(8), np.sqrt(X.var(-1, keepdims=True) + 1e-5)
    normalized, scaled = (X - X.mean(-1, keepdims=True)) / deviation, G * scale
    x, scale_gradient, bias = pullback(ops.layer_norm, G, X, scale, normal(8, seed=2))
    along = (scaled * normalized).mean(-1, keepdims=True)
    assert_close(x, (scaled - scaled.mean(-1, keepdims=True) - normalized * along) / deviation)
    assert_close(scale_gradient, (G * normalized).sum(0))
    assert_close(bias, G.sum(0))


def test_attention():
    q, k, v = (normal(6, 8, seed=seed) for seed in (2, 3, 4))
    weights = oracles.softmax(np.where(np.tri(6), q @ k.T / 8**0.5, -np.inf))
    scores = weights * (G @ v.T - (weights * (G @ v.T)).sum(-1, keepdims=True)) / 8**0.5
    gradients = pullback(lambda *qkv: ops.attention(*(x[None, :, None] for x in qkv), causal=True)[0, :, 0], G, q, k, v)
    assert_close(gradients, [scores @ k, scores.T @ q, weights.T @ G])


def test_mean_pooling_shares_the_gradient_evenly():
    encoder = layers.TransformerEncoder(None, layers.PositionalEncoding.init(8), blocks=[], final_norm=None)
    assert_close(pullback(encoder, G, normal(6, 4, 8))[0], np.repeat(G[:, None] / 4, 4, 1))


def test_embedding_adds_up_repeated_ids():
    ids, expected = np.array([1, 3, 1, 1, 0, 3]), np.zeros((5, 8))
    np.add.at(expected, ids, G)
    assert_close(pullback(lambda table: layers.Embedding(table)(ids), G, normal(5, 8))[0], expected)


def test_mse():
    assert_close(pullback(losses.mse, 1.0, X, G)[0], 2 * (X - G) / X.size)


def test_cross_entropy_divides_by_the_scored_labels():
    labels = np.array([0, 7, -100, 2, 2, -100])
    expected = (SOFTMAX - np.eye(8)[labels % 8]) * (labels >= 0)[:, None] / 4
    assert_close(pullback(lambda x: losses.cross_entropy(x, labels), 1.0, X)[0], expected)
