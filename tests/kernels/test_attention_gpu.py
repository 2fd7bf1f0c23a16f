"""What only a Hopper GPU can show: full-sized problems, accuracy beside cuDNN, and repeatable gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import attention, attention_backend, backends
from tests.kernels.attention_backends import Backend
from tests.kernels.attention_oracle import oracle, random_ids, random_inputs, relative_error

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(bool(backends.hopper_refusal()), reason="needs a Hopper GPU")]
HOPPER = Backend("hopper", jnp.bfloat16)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((8, 1024, 1024, 12, 12, 64), {"causal": True}),
        ((2, 3072, 3072, 22, 11, 128), {"causal": True}),  # one pass, with paired jobs
        ((2, 3333, 3333, 8, 1, 64), {"causal": True}),  # one pass, with tickets and split groups
        ((1, 1999, 1999, 12, 4, 96), {}),
        ((24, 197, 197, 12, 12, 64), {}),
        ((3, 2500, 2500, 8, 2, 128), {"causal": True, "alibi_slopes": 2.0 ** -np.arange(1, 9)}),
        ((3, 2500, 2500, 8, 2, 64), {"segment_ids": random_ids(np.random.default_rng(0), 3, 2500, "shuffled")}),
        ((3, 1500, 1500, 8, 4, 192), {"causal": True, "alibi_slopes": 2.0 ** -np.arange(1, 9)}),
        ((3, 1500, 1500, 8, 4, 256), {"segment_ids": random_ids(np.random.default_rng(0), 3, 1500, "sorted")}),
    ],
)
def test_more_jobs_than_multiprocessors(shape, options):
    inputs = random_inputs(*shape, jnp.bfloat16)
    assert attention_backend(*inputs[:3], **options) == "hopper"
    expected = Backend("reference", jnp.float32).outputs(*(x.astype(jnp.float32) for x in inputs), **options)
    errors = [
        relative_error(a, np.float64(b)) for a, b in zip(HOPPER.outputs(*inputs, **options), expected, strict=True)
    ]
    assert all(error < HOPPER.tolerance for error in errors), errors


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("shape", [(1, 512, 512, 4, 4, 64), (1, 3200, 3200, 2, 1, 128)])
def test_errors_are_within_twice_cudnns(dtype, shape):
    q, k, v, d_out = random_inputs(*shape, dtype)
    passes = {}
    for name in ("hopper", "cudnn"):
        attend = functools.partial(attention, causal=True, implementation=name)
        passes[name] = jax.jit(lambda *x, attend=attend: (attend(*x[:3]), *jax.vjp(attend, *x[:3])[1](x[3])))
    own_key = jnp.repeat(k, shape[3] // shape[4], axis=2)
    for label, queries in {"plain": q, "large": 8 * q, "huge": 100 * q, "nearly one-hot": own_key + q / 4}.items():
        expected = oracle(queries, k, v, d_out, causal=True)
        ours, theirs = (np.array(list(map(relative_error, f(queries, k, v, d_out), expected))) for f in passes.values())
        print(label, "errors of out, dq, dk, dv:", ours, "relative to cuDNN's:", ours / theirs)
        assert (ours <= 2 * theirs).all(), (label, ours, theirs)


def test_deterministic_gradients_repeat_bitwise():
    inputs = random_inputs(1, 8192, 8192, 8, 2, 128, jnp.bfloat16)
    attend = functools.partial(attention, causal=True, deterministic=True)
    gradients = jax.jit(lambda q, k, v, d_out: jax.vjp(attend, q, k, v)[1](d_out))
    first = gradients(*inputs)
    assert all(jnp.array_equal(a, b) for _ in range(10) for a, b in zip(first, gradients(*inputs), strict=True))


def test_length_128k():
    """The last queries of a causal problem are a problem of their own, small enough for the oracle."""
    q, k, v, d_out = random_inputs(1, 2**17, 2**17, 2, 1, 128, jnp.bfloat16)
    d_out = d_out.at[:, :-64].set(0)
    out, dq, dk, dv = HOPPER.outputs(q, k, v, d_out, causal=True)
    expected = oracle(q[:, -64:], k, v, d_out[:, -64:], causal=True)
    differences = [np.float64(a) - b for a, b in zip((out[:, -64:], dq[:, -64:], dk, dv), expected, strict=True)]
    assert all(
        np.linalg.norm(a) < HOPPER.tolerance * np.linalg.norm(b) for a, b in zip(differences, expected, strict=True)
    )


def test_arrays_on_the_cpu_of_a_gpu_machine():
    inputs = jax.device_put(random_inputs(1, 64, 64, 2, 2, 64, jnp.bfloat16), jax.devices("cpu")[0])
    assert relative_error(attention(*inputs[:3]), oracle(*inputs)[0]) < HOPPER.tolerance
