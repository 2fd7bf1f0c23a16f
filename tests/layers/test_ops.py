import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nnjax import ops
from tests import oracles
from tests.helpers import assert_close, jit, normal


def test_layer_norm_with_a_large_mean():
    x = (normal(4, 256) + 1000).astype(np.float32)
    wide = x.astype(np.float64)
    expected = (wide - wide.mean(-1, keepdims=True)) / np.sqrt(wide.var(-1, keepdims=True) + 1e-5)
    assert abs(jit(ops.layer_norm)(x, np.ones(256), np.zeros(256)) - expected).max() < 1e-3


@pytest.mark.parametrize(
    "norm", [lambda x: ops.layer_norm(x, np.ones(4), np.zeros(4)), lambda x: ops.rms_norm(x, np.ones(4))]
)
def test_norms_reduce_float16_in_float32(norm):
    x = np.array([[1000, 1001, 999, 1002]], np.float16)
    half, single = jit(norm)(x), jit(norm)(x.astype(np.float32))
    assert half.dtype == np.float16
    np.testing.assert_array_equal(half, np.asarray(single).astype(np.float16))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_activation_gradients_far_from_zero(dtype):
    x = np.array([-6e4, -60, -8, 8, 60, 6e4], dtype)
    activations = ops.quick_gelu, ops.silu, ops.gelu, lambda x: ops.gelu(x, approximate=False)
    for slopes in jit(lambda x: [jax.vmap(jax.grad(activation))(x) for activation in activations])(x):
        assert_close(slopes, [0, 0, 0, 1, 1, 1], 1e-2)


def test_relu_has_no_slope_at_zero_and_hides_no_nan():
    assert jit(jax.grad(ops.relu))(0.0) == 0
    assert np.isnan(jit(ops.relu)(np.nan))


def test_softmax_of_large_and_masked_rows():
    x = np.array([[1000, 1001, 999], [0, -np.inf, 0], [-np.inf] * 3], np.float32)
    assert_close(jit(ops.softmax)(x), oracles.softmax(x))
    logs = np.asarray(jit(ops.log_softmax)(x))
    assert_close(np.exp(logs), oracles.softmax(x))
    gradient = np.asarray(jit(jax.grad(lambda x: ops.softmax(x)[:, 0].sum()))(x))
    assert_close(gradient[1:], [[0.25, 0, -0.25], [0, 0, 0]])


def test_softmax_in_blocks_equals_the_whole():
    scores, values = 30 * normal(3, 8), normal(8, 4)

    def state(part):
        peak = scores[:, part].max(-1, keepdims=True)
        weights = np.exp(scores[:, part] - peak)
        return peak, weights.sum(-1, keepdims=True), weights @ values[part]

    merged = jit(lambda a, b: ops.finish_softmax(ops.merge_softmax(*a, *b)))(state(np.s_[:3]), state(np.s_[3:]))
    assert_close(merged, jit(ops.softmax)(scores) @ values)


def test_last_queries_alone_equal_the_last_rows():
    q, k, v = normal(2, 5, 4, 8), normal(2, 5, 2, 8), normal(2, 5, 2, 8, seed=1)
    attend = jit(lambda *qkv: ops.attention(*qkv, causal=True))
    assert_close(attend(q[:, 3:], k, v), np.asarray(attend(q, k, v))[:, 3:])


@pytest.mark.parametrize("layout", ["interleaved", "half"])
def test_rope_far_out_in_bfloat16(layout):
    x, positions = normal(2, 2, 1, 64).astype(jnp.bfloat16), np.array([[4095, 4094], [7, 100_000]])
    rotated = jit(lambda x: ops.rope(x, positions, layout=layout))(x)
    assert rotated.dtype == jnp.bfloat16
    assert_close(rotated, oracles.rope(x.astype(np.float64), positions, layout=layout), 2**-7)


def test_rope_scores_depend_on_distance_alone():
    q, k = normal(1, 5, 1, 8), normal(1, 5, 1, 8, seed=1)
    scores = jit(lambda positions: jnp.einsum("bqhd,bkhd->qk", ops.rope(q, positions), ops.rope(k, positions)))
    assert_close(scores(np.arange(5) + 17), scores(np.arange(5)))


def test_alibi_slopes_for_twelve_heads():
    slopes = ops.alibi_slopes(12)
    assert slopes.dtype == np.float32
    np.testing.assert_allclose(slopes, 2.0 ** -np.array([1, 2, 3, 4, 5, 6, 7, 8, 0.5, 1.5, 2.5, 3.5]), rtol=1e-7)


def test_positions_restart_in_each_document():
    ids = np.array([[-1, -1, 4, 4, 4, 2, 2], [3, 3, 3, 3, 0, 3, 3], [5, -1, 5, -2, -1, 6, 6]])
    expected = [[0, 0, 0, 1, 2, 0, 1], [0, 1, 2, 3, 0, 0, 1], [0, 0, 1, 0, 0, 0, 1]]
    np.testing.assert_array_equal(jit(ops.document_positions)(ids), expected)
    np.testing.assert_array_equal(ops.document_positions(ids << 32), expected)


def test_dropout_masks_are_unbiased_and_independent():
    drop = jit(lambda seed: ops.dropout(jnp.ones((512, 512)), 0.25, jax.random.key(seed)))
    outputs = np.stack([drop(seed) for seed in range(8)])
    np.testing.assert_allclose(np.unique(outputs), [0, 4 / 3], rtol=1e-6)
    np.testing.assert_array_equal(drop(0), outputs[0])
    noise = ((outputs > 0) - 0.75) / np.sqrt(0.25 * 0.75)
    neighbours = [np.roll(noise, shift, axis) for axis, shift in [(0, 1), (1, 1), (1, 256), (2, 1), (2, 2), (2, 64)]]
    for statistic in [noise, *(noise * other for other in neighbours)]:
        assert abs(statistic.mean()) < 4 / np.sqrt(noise.size)
    assert 0.9 < (noise.mean(1) * np.sqrt(512)).std() < 1.1
    assert ops.dropout(outputs, 0.25, None) is outputs
