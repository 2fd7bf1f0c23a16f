"""What the suites of the fused operations share: their backends, inputs and tolerances."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import backends
from tests.kernels import interpreter

ON_HOPPER = backends.hopper_refusal() is None


def cases(*values, plain=("reference",), interpret=False):
    """Parameters `(implementation, *values)`. Without a Hopper GPU, only cases that ask for it are interpreted."""
    marks = [pytest.mark.gpu] if ON_HOPPER else [pytest.mark.slow]
    if not ON_HOPPER and not (interpret and interpreter.AVAILABLE):
        marks = [pytest.mark.skip(reason="needs a Hopper GPU")]
    return [pytest.param(name, *values) for name in plain] + [pytest.param("hopper", *values, marks=marks)]


def running(implementation):
    if implementation == "hopper" and not ON_HOPPER:
        return interpreter.interpreted()
    return contextlib.nullcontext() if implementation == "hopper" else jax.default_matmul_precision("highest")


def draw(implementation, rng, *shape, scale=1.0, mean=0.0):
    """Random values in the dtype that the backend is tested in."""
    dtype = jnp.bfloat16 if implementation == "hopper" else jnp.float32
    return jnp.asarray(mean + scale * rng.standard_normal(shape), dtype)


def exact(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.float64), tree)


def assert_close(implementation, actual, expected, roundings=1.5):
    """In norm to a few roundings, and in every element to a few roundings of the largest."""
    tolerance = roundings * 2**-8 if implementation == "hopper" else 1e-5
    for got, wanted in zip(*map(jax.tree.leaves, exact((actual, expected))), strict=True):
        assert got.shape == wanted.shape
        assert np.linalg.norm(got - wanted) <= tolerance * np.linalg.norm(wanted)
        assert np.abs(got - wanted).max() <= 3 * tolerance * np.abs(wanted).max()
