"""Masks, state, initial weights and error messages."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nnjax import layers, losses, ops
from nnjax.layers import pytree
from tests import oracles
from tests.helpers import assert_close, cast, jit, normal, randomized

KEY = jax.random.key(0)
X = normal(2, 6, 8).astype(np.float32)
VALID = np.array([[0, 0, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0]], bool)


def test_initial_weights():
    linear = layers.Linear.init(KEY, 200, 300)
    kernel, limit = np.asarray(linear.kernel), (6 / 500) ** 0.5
    assert 0.999 * limit < abs(kernel).max() <= limit
    assert kernel.std() == pytest.approx(limit / 3**0.5, rel=0.01)
    assert not np.any(linear.bias)
    table = np.asarray(layers.Embedding.init(KEY, 200, 300).embedding)
    assert table.std() == pytest.approx(0.02, rel=0.01)
    assert np.mean(abs(table) > 0.04) == pytest.approx(0.0455, rel=0.06)
    attention = layers.MultiHeadAttention.init(KEY, 8, 2)
    assert len({np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(attention) if leaf.ndim == 2}) == 4


def test_a_layer_is_a_frozen_pytree_that_vmaps():
    ensemble = jit(jax.vmap(lambda key: layers.Linear.init(key, 8, 3)))(jax.random.split(KEY, 2))
    outputs = jit(jax.vmap(lambda layer: layer(X)))(ensemble)
    assert_close(outputs, [X @ kernel for kernel in np.asarray(ensemble.kernel)])
    with pytest.raises(dataclasses.FrozenInstanceError):
        ensemble.bias = None


def test_integer_input_does_not_round_the_weights():
    linear, x = randomized(lambda: layers.Linear.init(KEY, 3, 2)), np.array([[1, 2, 3]])
    assert_close(jit(lambda layer: layer(x))(linear), oracles.linear(linear, x))


def test_id_outside_an_embedding_gives_nan():
    vectors = np.asarray(jit(lambda ids: layers.Embedding(normal(4, 2))(ids))(np.array([3, 4, -1])))
    np.testing.assert_array_equal(np.isnan(vectors).all(-1), [False, True, True])


@pytest.mark.parametrize("kind", [layers.MultiHeadAttention, layers.CausalSelfAttention])
def test_attention_on_one_token_with_one_key_head(kind):
    layer = randomized(lambda: kind.init(KEY, 8, 4, num_kv_heads=1, rope="half"))
    assert_close(jit(lambda layer: layer(X[:, :1]))(layer), oracles.attention(layer, X[:, :1]))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 1e-2), (jnp.bfloat16, 3e-2)])
def test_masked_context_equals_a_shorter_one(dtype, tolerance):
    layer, x = randomized(lambda: layers.MultiHeadAttention.init(KEY, 8, 2)), normal(2, 3, 8).astype(dtype)
    context = np.where(VALID[..., None], X, 1e3).astype(dtype)

    def attend(context):
        y, pullback = jax.vjp(lambda context: layer(x, context, context_mask=VALID), context)
        return y, *pullback(y)

    y, gradient = cast(jit(attend)(context), np.float64)
    assert_close(y[:1], oracles.attention(layer, *cast((x[:1], context[:1, 2:]), np.float64)), tolerance)
    assert_close(y[1], np.tile(layer.output.bias, (3, 1)), tolerance)
    assert np.isfinite(gradient).all()
    assert not gradient[~VALID].any()


@pytest.mark.parametrize(
    "options", [{"norm": "batch"}, {"class_token": True, "learned_positions": 6, "final_norm": False}]
)
def test_encoder_ignores_padding(options):
    encoder = randomized(lambda: layers.TransformerEncoder.init(KEY, 8, 2, 12, 1, **options))
    pooled = np.asarray(jit(lambda x: encoder(x, mask=VALID))(np.where(VALID[..., None], X, 50)))
    assert_close(pooled[:1], oracles.encoder(encoder, X[:1, 2:].astype(np.float64)))
    assert np.isfinite(pooled).all()


def test_batch_norm_tracks_and_then_uses_running_statistics():
    norm, rows = randomized(lambda: layers.BatchNorm.init(8)), X[VALID]
    update = jit(lambda mask: norm.update(norm.initial_statistics(), X, mask=mask))
    statistics = mean, variance = cast(update(VALID), np.float64)
    assert_close(mean, 0.1 * rows.mean(0))
    assert_close(variance, 0.9 + 0.1 * rows.var(0, ddof=1))
    assert_close(jit(lambda x: norm(x, statistics))(X), norm.scale * (X - mean) / np.sqrt(variance + 1e-5) + norm.bias)
    assert_close(update(np.zeros_like(VALID)), [np.zeros(8), np.ones(8)])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: layers.Linear.init(KEY, 0, 3), "in_features is 0, but must be a whole number of 1 or more"),
        (lambda: layers.Linear.init(KEY, 7, 3)(X), "has shape [2, 6, 8], but must have shape [..., 7]"),
        (lambda: layers.LayerNorm.init(1)(X), "has shape [2, 6, 8], but must have shape [..., 1]"),
        (lambda: layers.RMSNorm.init(8, eps=0), "eps is 0, but must be above 0"),
        (lambda: layers.BatchNorm.init(8)(X[0, 0]), "must have shape [..., batch, 8]"),
        (lambda: layers.Embedding.init(KEY, 4, 2)(X), "ids are float32, but must be integers"),
        (lambda: layers.MultiHeadAttention.init(KEY, 8, 3), "d_model 8 does not split into num_heads 3"),
        (lambda: layers.MultiHeadAttention.init(KEY, 8, 4, num_kv_heads=3), "num_kv_heads 3 does not divide"),
        (lambda: layers.MultiHeadAttention.init(KEY, 6, 2, rope="half"), "num_heads is 3. Make it even"),
        (lambda: layers.MultiHeadAttention.init(KEY, 8, 2)(X[0]), "must have shape [batch, length, 8]"),
        (lambda: layers.MultiHeadAttention.init(KEY, 8, 2)(X, X[:1]), "must have shape [2, context_length, 8]"),
        (lambda: layers.MultiHeadAttention.init(KEY, 8, 2)(X, X, segment_ids=VALID), "with context_mask"),
        (lambda: layers.CausalSelfAttention.init(KEY, 8, 2)(X, X), "rules out causality"),
        (lambda: layers.FeedForward.init(KEY, 8, 8, activation="gelu"), "is 'gelu'. Choose one of 'quick_gelu'"),
        (lambda: layers.GPTBlock.init(KEY, 8, 2, 8, norm="batch"), "would leak later tokens"),
        (lambda: layers.GPTBlock.init(KEY, 8, 2, 8, dropout=1), "dropout is 1, but must be from 0 to below 1"),
        (lambda: layers.PatchEmbedding.init(KEY, 28, 5, 8), "patch_size 5 does not divide images of 28×28"),
        (lambda: layers.PatchEmbedding.init(KEY, 4, 2, 8)(normal(2, 1, 4, 4)), "must have shape [batch, 4, 4, 1]"),
        (lambda: layers.PositionalEncoding.learned(KEY, 8, 5)(X), "length 6, but only 5 positions"),
        (lambda: ops.rope(normal(1, 2, 1, 3), np.arange(2)), "the heads are 3 wide"),
        (lambda: ops.rope(normal(1, 2, 1, 4), np.arange(1)), "positions has shape [1, 1], but must have shape [1, 2]"),
        (lambda: ops.swiglu(X, normal(5, 8), normal(5, 8)), "has shape [5, 8], but must have shape [8, hidden]"),
        (lambda: losses.mse(normal(4, 1), normal(4)), "has shape [4], but must have shape [4, 1]"),
        (lambda: losses.cross_entropy(X, np.zeros((2, 5), int)), "need integers of shape [2, 6]"),
        (lambda: losses.cross_entropy(X, np.zeros((2, 6))), "The labels are float32"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jax.eval_shape(mistake)


@pytest.mark.parametrize(
    "path", ["attention_norm", "attention", "attention.value", "attention.output", "feed_forward", "feed_forward.up"]
)
def test_a_part_replaced_by_the_users_own_class_is_called(path):
    """Each part ends in a scale or a kernel and starts with zero biases, so doubling those doubles its output."""

    def replace(parent, path, change):
        name, _, rest = path.partition(".")
        part = getattr(parent, name)
        return dataclasses.replace(parent, **{name: replace(part, rest, change) if rest else change(part)})

    def subclassed(part):
        @pytree.layer
        class Doubled(type(part)):
            def __call__(self, x, **masks):
                assert "residual" not in masks
                return 2 * type(part).__call__(self, x, **masks)

        return Doubled(**vars(part))

    block, x = layers.GPTBlock.init(jax.random.key(0), 8, 2, 16), normal(2, 3, 8)
    last = {"attention": "attention.output", "feed_forward": "feed_forward.down"}.get(path, path)
    doubled = replace(block, last, lambda part: jax.tree.map(lambda array: 2 * array, part))
    assert_close(replace(block, path, subclassed)(x), doubled(x))


def test_layers_that_differ_only_in_class_differ_in_structure():
    both = [kind.init(KEY, 8, 2) for kind in (layers.MultiHeadAttention, layers.CausalSelfAttention)]
    assert jax.tree.structure(both[0]) != jax.tree.structure(both[1])
    copied = layers.CausalSelfAttention(**{f.name: getattr(both[0], f.name) for f in dataclasses.fields(both[0])})
    assert jax.tree.structure(copied) == jax.tree.structure(both[1])


def test_jit_runs_each_class_with_its_own_code():
    """Many classes, since only those whose hashes collide were mistaken for each other."""
    read = jax.jit(lambda scaled: scaled.x * scaled.factor)
    for factor in range(100):
        scaled = pytree.layer(type("Scaled", (), {"__annotations__": {"x": float}, "factor": factor}))
        assert read.trace(scaled(1.0)).jaxpr.eqns[0].invars[1].val == factor


@pytest.mark.parametrize("mask", [None, VALID])
def test_batch_norms_second_derivatives_are_those_of_its_formula(mask):
    norm, rows = randomized(lambda: layers.BatchNorm.init(8)), np.ones_like(VALID) if mask is None else mask

    def formula(x):
        mean, variance = x[rows].mean(0, keepdims=True), x[rows].var(0, keepdims=True)
        return (x[rows] - mean) / jnp.sqrt(variance + norm.eps) * norm.scale[None] + norm.bias[None]

    def curvature(function):
        return jit(jax.hessian(lambda x: jnp.sum(function(x) ** 3)))(X)

    assert_close(curvature(lambda x: norm(x, mask=mask)[rows]), curvature(formula), 1e-4)


def test_a_layer_is_a_function_that_jit_takes():
    first, second = (layers.Linear.init(key, 8, 4) for key in jax.random.split(KEY))
    for linear in first, second:
        assert_close(jit(jax.checkpoint(linear))(X), X @ np.asarray(linear.kernel))
    assert dataclasses.asdict(first).keys() == {"kernel", "bias", "fp8"}


@pytest.mark.parametrize(
    ("make", "call"),
    [
        (lambda: layers.BatchNorm.init(8), lambda norm, x: norm(x, mask=VALID)[VALID]),
        (lambda: layers.TransformerEncoder.init(KEY, 8, 2, 12, 1), lambda encoder, x: encoder(x, mask=VALID)),
        (lambda: layers.MultiHeadAttention.init(KEY, 8, 2), lambda attention, x: attention(X, x, context_mask=VALID)),
    ],
)
def test_what_a_mask_hides_reaches_no_gradient(make, call):
    passes, layer = jit(jax.value_and_grad(lambda *both: jnp.sum(call(*both) ** 3), (0, 1))), randomized(make)
    for junk in np.nan, np.inf, np.finfo(np.float32).min:
        jax.tree.map(assert_close, passes(layer, np.where(VALID[..., None], X, junk)), passes(layer, X))


def test_the_queries_may_have_a_norm_without_the_keys():
    attention = dataclasses.replace(layers.MultiHeadAttention.init(KEY, 8, 2, qk_norm=True), key_norm=None)
    larger = dataclasses.replace(attention, query=jax.tree.map(lambda array: 5 * array, attention.query))
    assert_close(jit(larger)(X), jit(attention)(X), 1e-4)
