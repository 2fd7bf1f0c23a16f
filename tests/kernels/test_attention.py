"""One suite for every backend of `attention`, against the formulas in float64."""

import importlib

import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.attention_backends import Backend, every_backend
from tests.kernels.attention_oracle import oracle, random_ids, random_inputs, relative_error

KERNELS = ("hopper", "tpu")
ALL = ("reference", "xla", "hopper", "cudnn", "tpu")


def check(backend, shape, seed=0, detect_races=True, **options):
    inputs = random_inputs(*shape, backend.dtype, seed)
    actual = backend.outputs(*inputs, detect_races=detect_races, **options)
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in (inputs[0], *inputs[:3])]
    errors = [relative_error(*pair) for pair in zip(actual, oracle(*inputs, **options), strict=True)]
    assert all(error < backend.tolerance for error in errors), errors


def ids(batch, length, kind):
    return random_ids(np.random.default_rng(1), batch, length, kind)


def slopes(heads):
    return (2.0 ** np.linspace(0, -8, heads)).astype(np.float32)


# name: ((batch, Tq, Tk, heads, key heads, width), options, interpreted by default)
CASES = {
    "length-1": ((2, 1, 1, 2, 2, 64), {"causal": True}, ()),
    "length-192": ((1, 192, 192, 2, 2, 64), {"causal": True}, ()),
    "length-197": ((1, 197, 197, 1, 1, 64), {}, KERNELS),
    "length-1025": ((1, 1025, 1025, 2, 1, 64), {"causal": True}, ("tpu",)),
    "width-16": ((2, 150, 150, 2, 2, 16), {"causal": True}, ()),
    "width-72": ((1, 150, 150, 1, 1, 72), {}, ()),
    "width-104": ((1, 300, 300, 2, 1, 104), {"causal": True}, ("hopper",)),
    "width-192": ((1, 200, 200, 2, 1, 192), {"causal": True}, ()),
    "width-256": ((1, 130, 130, 1, 1, 256), {}, ()),
    "six-heads-on-two": ((2, 128, 128, 6, 2, 32), {"causal": True}, ()),
    "fewer-queries": ((1, 70, 600, 2, 2, 64), {"causal": True}, ()),
    "more-queries": ((1, 600, 50, 2, 1, 64), {}, ()),
    "window": ((1, 600, 600, 1, 1, 64), {"window": 70}, ()),
    "window-of-one": ((1, 140, 140, 1, 1, 64), {"window": 1}, ()),
    "causal-window": ((1, 600, 600, 2, 1, 128), {"causal": True, "window": 129}, ()),
    "documents": ((2, 700, 700, 2, 1, 64), {"causal": True, "segment_ids": ids(2, 700, "sorted")}, ()),
    "scattered-ids": ((1, 300, 300, 1, 1, 128), {"segment_ids": ids(1, 300, "scattered")}, ()),
    "alibi": ((1, 700, 700, 4, 2, 64), {"causal": True, "alibi_slopes": slopes(4)}, ()),
    "odd-slopes": ((1, 520, 520, 3, 1, 32), {"alibi_slopes": np.float32([0, -0.01, 30])}, ()),
    "everything": (
        (2, 330, 530, 2, 1, 32),
        {"window": 200, "segment_ids": ids(2, 530, "shuffled"), "alibi_slopes": slopes(2), "scale": 0.3},
        KERNELS,
    ),
}


@pytest.mark.parametrize(
    ("backend", "shape", "options"),
    [p for name, (*case, sample) in CASES.items() for p in every_backend(*case, sample=sample, id=name)]
    + [p for name in ("everything", "more-queries") for p in every_backend(*CASES[name][:2], id=name, names=ALL[:1])],
)
def test_equals_the_formulas(backend, shape, options):
    check(backend, shape, **options)


@pytest.mark.parametrize(("backend", "seed"), [p for seed in range(12) for p in every_backend(seed, id=seed)])
def test_random_shapes_and_masks(backend, seed):
    rng = np.random.default_rng(seed)
    k_length, key_heads, batch = int(rng.integers(1, 700)), int(rng.integers(1, 3)), int(rng.integers(1, 4))
    q_length = k_length if rng.random() < 0.6 else int(rng.integers(1, k_length + 1))
    heads, width = key_heads * int(rng.integers(1, 4)), int(rng.choice([8, 32, 40, 64, 96, 128, 160]))
    options = {
        "causal": True,
        "window": int(rng.integers(1, 400)),
        "segment_ids": random_ids(rng, batch, k_length, rng.choice(["sorted", "shuffled", "scattered"])),
        "alibi_slopes": slopes(heads),
    }
    if backend.name != "tpu" and seed % 3 == 0:
        backend = Backend(backend.name, jnp.float16 if seed % 2 else jnp.bfloat16)
    chosen = {name: value for name, value in options.items() if rng.random() < 0.5}
    check(backend, (batch, q_length, k_length, heads, key_heads, width), seed, **chosen)


@pytest.mark.parametrize(
    ("backend", "shape", "options"),
    [
        *every_backend((1, 250, 250, 2, 1, 128), {"causal": True}, sample=KERNELS, id="causal", names=["hopper"]),
        *every_backend((1, 130, 197, 1, 1, 64), {}, id="ragged", names=["hopper"]),
        *every_backend((2, 500, 500, 2, 2, 40), {"window": 150}, id="window", names=["hopper"]),
    ],
)
def test_one_pass_backward(backend, shape, options, monkeypatch):
    monkeypatch.setattr(importlib.import_module("pallas_kernels.attention.hopper.passes"), "ONE_PASS_KEYS", 1)
    check(backend, shape, detect_races=False, **options)  # the interpreter's stand-in for reduce-add is a race


def probe(backend, q_length, **options):
    """With q = k = 0, each output is the mean of the visible ones of the values 1, 2, 3, 4."""
    q, k = (jnp.zeros((1, length, 1, 8), backend.dtype) for length in (q_length, 4))
    v = jnp.broadcast_to(jnp.arange(1, 5, dtype=backend.dtype)[None, :, None, None], k.shape)
    return backend.outputs(q, k, v, jnp.ones_like(q), **options)


@pytest.mark.parametrize(
    ("backend", "expected"), [p for means in ([2.5], [2, 2.5]) for p in every_backend(means, id=len(means), names=ALL)]
)
def test_the_last_query_sees_the_last_key(backend, expected):
    out = probe(backend, len(expected), causal=True)[0]
    np.testing.assert_allclose(np.float32(out[0, :, 0, 0]), expected, rtol=1e-6)


@pytest.mark.parametrize("backend", every_backend(sample=KERNELS, names=ALL))
def test_padding_gives_zero_and_no_gradient(backend):
    for result in probe(backend, 4, segment_ids=np.full((1, 4), -1)):
        np.testing.assert_array_equal(np.float32(result), 0)


@pytest.mark.parametrize("backend", every_backend())
def test_padding_and_later_tokens_change_nothing(backend):
    *qkv, d_out = random_inputs(1, 300, 300, 2, 1, 64, backend.dtype)
    segment_ids = np.where(np.arange(300) < 37, -1, 0)[None]
    noisy = [x.at[:, :37].set(3e38).at[:, 290:].add(5) for x in qkv]
    clean, changed = (backend.outputs(*x, d_out, causal=True, segment_ids=segment_ids)[0] for x in (qkv, noisy))
    np.testing.assert_array_equal(np.float32(clean[:, :290]), np.float32(changed[:, :290]))
    assert not np.array_equal(clean[:, 290:], changed[:, 290:])


@pytest.mark.parametrize("backend", every_backend())
def test_alibi_keeps_a_far_key_that_outscores_its_bias(backend):
    q, k, v, d_out = random_inputs(1, 640, 640, 1, 1, 64, backend.dtype)
    q, k = q.at[:, -1].set(8), k.at[:, 0].set(8)  # a score of 512 against a bias of -320
    options = {"causal": True, "alibi_slopes": np.float32([0.5])}
    out = backend.outputs(q, k, v, d_out, **options)[0]
    np.testing.assert_allclose(np.float32(out[0, -1]), np.float32(v[0, 0]), rtol=backend.tolerance)
