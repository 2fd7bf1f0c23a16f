"""One checklist for every op, loss and layer: oracle, dtypes, gradients, layouts, degenerate input and partition."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from nnjax import layers, losses, ops
from tests import oracles
from tests.helpers import assert_close, assert_gradient_matches_differences, cast, jit, normal, randomized

SEQUENCES = (2, 6, 8)
LABELS = np.arange(12).reshape(2, 6) % 8
DISTRIBUTIONS = special.softmax(normal(*SEQUENCES, seed=3), -1)


class Component(NamedTuple):
    apply: Callable
    oracle: Callable
    weights: Callable = lambda key: None
    shape: tuple[int, ...] = SEQUENCES
    separate_examples: bool = True


def op(function, oracle, **options):
    return Component(lambda _, x: function(x), lambda _, x: oracle(x), **options)


def layer(init, oracle, *sizes, shape=SEQUENCES, separate_examples=True, **options):
    return Component(lambda own, x: own(x), oracle, lambda key: init(key, *sizes, **options), shape, separate_examples)


def keyless(init):
    return lambda key, *sizes: init(*sizes)


def rope(layout):
    options = {"positions": np.array([0, 1, 2, 3, 9, 40]), "base": 100.0, "layout": layout}
    return op(partial(ops.rope, **options), partial(oracles.rope, **options), shape=(2, 6, 2, 8))


def loss(function, oracle):
    return op(function, oracle, separate_examples=False)


def mean_cross_entropy(logits, targets):
    return -(targets * special.log_softmax(logits, -1)).sum(-1).mean()


COMPONENTS = {
    "relu": op(ops.relu, oracles.ACTIVATIONS["relu"]),
    "quick_gelu": op(ops.quick_gelu, oracles.ACTIVATIONS["quick_gelu"]),
    "gelu_tanh": op(ops.gelu, oracles.ACTIVATIONS["gelu_tanh"]),
    "gelu_erf": op(partial(ops.gelu, approximate=False), oracles.ACTIVATIONS["gelu_erf"]),
    "silu": op(ops.silu, oracles.ACTIVATIONS["silu"]),
    "swiglu": Component(
        lambda kernels, x: ops.swiglu(x, *kernels),
        lambda kernels, x: oracles.ACTIVATIONS["silu"](x @ kernels[0]) * (x @ kernels[1]),
        lambda key: [jnp.ones((8, 5))] * 2,
    ),
    "softmax": op(ops.softmax, oracles.softmax),
    "log_softmax": op(partial(ops.log_softmax, axis=1), partial(special.log_softmax, axis=1)),
    "rope_interleaved": rope("interleaved"),
    "rope_half": rope("half"),
    "mse": loss(lambda x: losses.mse(x, DISTRIBUTIONS), lambda x: ((x - DISTRIBUTIONS) ** 2).mean()),
    "cross_entropy": loss(
        lambda x: losses.cross_entropy(x, LABELS), lambda x: mean_cross_entropy(x, np.eye(8)[LABELS])
    ),
    "cross_entropy_dense_smoothed": loss(
        lambda x: losses.cross_entropy(x, DISTRIBUTIONS[::-1], label_smoothing=0.2),
        lambda x: mean_cross_entropy(x, 0.8 * DISTRIBUTIONS[::-1] + 0.2 / 8),
    ),
    "Linear": layer(layers.Linear.init, oracles.linear, 8, 5),
    "LayerNorm": layer(keyless(layers.LayerNorm.init), oracles.norm, 8),
    "RMSNorm": layer(keyless(layers.RMSNorm.init), oracles.norm, 8),
    "BatchNorm": layer(keyless(layers.BatchNorm.init), oracles.norm, 8, separate_examples=False),
    "PositionalEncoding": layer(
        keyless(layers.PositionalEncoding.init), oracles.positional_encoding, 7, shape=(2, 6, 7)
    ),
    "PositionalEncoding_learned": layer(layers.PositionalEncoding.learned, oracles.positional_encoding, 8, 9),
    "PatchEmbedding": layer(
        layers.PatchEmbedding.init, oracles.patch_embedding, (4, 6), 2, 8, channels=3, shape=(2, 4, 6, 3)
    ),
    "FeedForward": layer(layers.FeedForward.init, oracles.feed_forward, 8, 12),
    "FeedForward_swiglu": layer(layers.FeedForward.init, oracles.feed_forward, 8, 12, activation="swiglu", bias=False),
    "MultiHeadAttention": layer(layers.MultiHeadAttention.init, oracles.attention, 8, 2, alibi=True),
    "MultiHeadAttention_cross": Component(
        lambda own, x: own(x[:, :4], x[:, 4:]),
        lambda own, x: oracles.attention(own, x[:, :4], x[:, 4:]),
        lambda key: layers.MultiHeadAttention.init(key, 8, 2, num_kv_heads=1),
    ),
    "CausalSelfAttention": layer(
        layers.CausalSelfAttention.init, oracles.attention, 8, 4, num_kv_heads=2, rope="interleaved"
    ),
    "TransformerEncoderLayer": layer(
        layers.TransformerEncoderLayer.init, oracles.block, 8, 2, 12, norm="batch", separate_examples=False
    ),
    "GPTBlock": layer(layers.GPTBlock.init, oracles.block, 8, 2, 12),
    "TransformerEncoder": layer(layers.TransformerEncoder.init, oracles.encoder, 8, 2, 12, 1, norm="rms"),
}

pytestmark = pytest.mark.parametrize("name", COMPONENTS)


@cache
def prepared(name):
    """The component, its compiled form, float32 weights and a float32 input."""
    component = COMPONENTS[name]
    weights = randomized(lambda: component.weights(jax.random.key(0)))
    return component, jit(component.apply), weights, normal(*component.shape).astype(np.float32)


def expected(component, weights, x):
    return component.oracle(*cast((weights, x), np.float64))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (jnp.bfloat16, 3e-2)])
def test_matches_the_oracle_in_the_inputs_dtype(name, dtype, tolerance):
    component, apply, weights, x = prepared(name)
    y = apply(weights, x.astype(dtype))
    assert y.dtype == (dtype if y.ndim else np.float32)
    assert_close(y, expected(component, weights, x.astype(dtype)), tolerance)


def test_float64_values_and_gradients(name):
    component, _, weights, x = prepared(name)
    point = cast((weights, x), np.float64)
    cotangent = normal(*np.shape(component.oracle(*point)), seed=5)

    def value_and_gradient(point):
        y, pullback = jax.vjp(component.apply, *point)
        return y, pullback(cotangent)

    with jax.enable_x64():
        y, gradient = jit(value_and_gradient)(point)
    assert_close(y, component.oracle(*point), 1e-13)
    assert_gradient_matches_differences(gradient, lambda at: np.sum(component.oracle(*at) * cotangent), point)


def test_transposed_and_strided_inputs(name):
    _, apply, weights, x = prepared(name)
    transposed, strided = np.asfortranarray(x), np.repeat(x[::-1], 2, -1)[::-1, ..., ::2]
    for view in transposed, strided:
        assert not view.flags.c_contiguous
        np.testing.assert_array_equal(apply(weights, view), apply(weights, x))


@pytest.mark.parametrize("constant", [0.0, 2.0])
def test_input_without_variance(name, constant):
    component, apply, weights, x = prepared(name)
    x = np.full_like(x, constant)
    assert_close(apply(weights, x), expected(component, weights, x), 1e-3)


def test_huge_input_stays_finite(name):
    _, apply, weights, x = prepared(name)
    assert np.isfinite(apply(weights, 1e4 * x)).all()


def test_parts_of_a_batch_add_up_unless_examples_interact(name):
    component, apply, weights, x = prepared(name)
    whole, first = apply(weights, x), apply(weights, np.stack([x[0], -x[0]]))
    if component.separate_examples:
        second = apply(weights, np.stack([x[1], -x[1]]))
        assert_close(np.stack([np.asarray(first)[0], np.asarray(second)[0]]), whole)
    else:
        assert not np.allclose(np.ravel(first)[0], np.ravel(whole)[0])
