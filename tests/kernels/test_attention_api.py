"""Arguments, errors, the choice of backend, precision and memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import assume_target, attention, attention_backend, use_references
from tests.kernels.attention_oracle import oracle, random_inputs, relative_error


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


X = array(2, 16, 4, 64)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((array(16, 4, 64), X, X), {}, r"\[batch, length, heads, width\].*\(16, 4, 64\)"),
        ((X, array(1, 16, 4, 64), array(1, 16, 4, 64)), {}, "q's batch"),
        ((X, X, array(2, 16, 4, 32)), {}, "one shape"),
        ((X, array(2, 16, 3, 64), array(2, 16, 3, 64)), {}, "4 query heads do not divide among 3"),
        ((array(*X.shape, dtype=jnp.float32), X, X), {}, "one floating dtype"),
        ((array(2, 17, 4, 64), X, X), {"causal": True}, "17 queries on 16 keys"),
        ((X, X, X), {"window": 0}, "1 or more"),
        ((X, X, X), {"window": (3, 0)}, "constant integer"),
        ((X, X, X), {"segment_ids": np.zeros(16, int)}, r"shaped \(2, 16\)"),
        ((X, X, X), {"segment_ids": np.ones((2, 16), bool)}, "padding mask"),
        ((X, X, X), {"alibi_slopes": np.ones(3)}, "each of 4 heads"),
        ((X, X, X), {"scale": np.ones(4)}, "one number"),
        ((X, X, X), {"implementation": "flash"}, "choose from hopper, cudnn, tpu, xla, reference"),
        ((X, X, X), {"implementation": "hopper"}, "needs a Hopper GPU"),
    ],
)
def test_errors_name_the_cause(arrays, options, message):
    with assume_target("cpu"), pytest.raises(ValueError, match=message):
        attention_backend(*arrays, **options)


@pytest.mark.parametrize(
    ("target", "x", "options", "expected"),
    [
        ("hopper", X, {"causal": True}, "hopper"),
        ("hopper", array(2, 16, 4, 64, dtype=jnp.float32), {}, "xla"),
        ("hopper", array(2, 16, 4, 20), {}, "xla"),
        ("hopper", array(2, 16, 4, 256), {}, "hopper"),
        ("gpu", X, {"causal": True, "window": 4}, "cudnn"),
        ("gpu", X, {"window": 4}, "xla"),
        ("gpu", X, {"deterministic": True}, "xla"),
        ("gpu", X, {"alibi_slopes": np.ones(4)}, "xla"),
        ("gpu", array(2, 197, 4, 64), {}, "xla"),
        ("tpu", X, {}, "tpu"),
        ("cpu", X, {}, "xla"),
    ],
)
def test_choice_of_backend(target, x, options, expected):
    with assume_target(target):
        assert attention_backend(x, x, x, **options) == expected
        with use_references():
            assert attention_backend(x, x, x, **options) == "reference"


@pytest.mark.parametrize("length", [40, 520])
def test_float64_stays_float64(length):
    with jax.enable_x64():
        *qkv, d_out = random_inputs(1, length, length, 2, 1, 8, np.float64)
        options = {"causal": True, "alibi_slopes": np.float64([0.1, 0.01])}
        out, pullback = jax.vjp(functools.partial(attention, **options), *qkv)
        for actual, expected in zip((out, *pullback(d_out)), oracle(*qkv, d_out, **options), strict=True):
            assert relative_error(actual, expected) < 3e-15


@pytest.mark.parametrize("scale", [-0.5, 0.0, "traced"])
def test_any_scale(scale):
    q, k, v, _ = inputs = random_inputs(1, 9, 9, 1, 1, 8, jnp.float32)
    attend = lambda scale: attention(q, k, v, causal=True, scale=scale)  # noqa: E731
    with jax.default_matmul_precision("highest"):
        out = jax.jit(attend)(0.7) if scale == "traced" else attend(scale)
    assert relative_error(out, oracle(*inputs, causal=True, scale=0.7 if scale == "traced" else scale)[0]) < 1e-5


def test_wide_ids_stay_distinct():
    q, k, v, _ = inputs = random_inputs(1, 4, 4, 1, 1, 8, jnp.float32)
    ids = np.int64([[1, 1 + 2**32, 2**31, -5]])
    assert relative_error(attention(q, k, v, segment_ids=ids), oracle(*inputs, segment_ids=ids)[0]) < 1e-3


def test_a_default_kernel_gives_way_on_the_cpu_and_saves_no_scores():
    with jax.default_device("cpu"), assume_target("tpu"):
        q, k, v, d_out = inputs = random_inputs(1, 100, 100, 2, 1, 8, jnp.bfloat16)
        out, pullback = jax.vjp(functools.partial(attention, causal=True), q, k, v)
        assert max(np.size(saved) for saved in jax.tree.leaves(pullback)) == q.size
        for actual, expected in zip((out, *pullback(d_out)), oracle(*inputs, causal=True), strict=True):
            assert relative_error(actual, expected) < 8e-3


def test_no_keys_give_zero():
    out = attention(jnp.ones((1, 3, 2, 8)), *[jnp.ones((1, 0, 2, 8))] * 2)
    np.testing.assert_array_equal(out, np.zeros((1, 3, 2, 8)))


def test_gradient_memory_is_linear_and_keys_are_not_copied_for_each_group():
    def scratch_bytes(q_length, k_length):
        q, k = array(1, q_length, 16, 64, dtype=jnp.float32), array(1, k_length, 1, 64, dtype=jnp.float32)
        gradients = jax.grad(lambda *qkv: attention(*qkv, causal=True).sum(), (0, 1, 2))
        return jax.jit(gradients).lower(q, k, k).compile().memory_analysis().temp_size_in_bytes

    assert scratch_bytes(8192, 8192) < 4.1 * scratch_bytes(2048, 2048)
    assert scratch_bytes(256, 65536) < 65536 * 16 * 64 * 4 / 2
