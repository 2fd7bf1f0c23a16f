"""`linear_cross_entropy` against NumPy in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import linear_cross_entropy
from pallas_kernels.linear_cross_entropy import api
from tests.kernels.fused import assert_close, cases, draw, exact, running

every = partial(cases, plain=("reference", "xla"))


def oracle(hidden, kernel, bias, labels):
    kept = labels >= 0
    hidden = np.where(kept[:, None], hidden, 0)
    logits = hidden @ kernel + (0 if bias is None else bias)
    log_probabilities = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
    slopes = np.exp(log_probabilities) * kept[:, None]
    slopes[kept, labels[kept]] -= 1
    gradients = slopes @ kernel.T, hidden.T @ slopes, None if bias is None else slopes.sum(0)
    return -log_probabilities[kept, labels[kept]].sum(), gradients


@pytest.mark.parametrize(
    ("implementation", "rows", "chunk", "width", "classes", "biased", "spread"),
    [
        *every(70, 40, 72, 131, True, 3, interpret=True),
        *every(24, 24, 64, 128, False, 200, interpret=True),  # losses of hundreds of nats
        *every(1, 8, 8, 2, False, 1),
        *every(1301, 500, 136, 2257, False, 2),
        *every(600, 600, 64, 1000, True, 40),
    ],
)
def test_the_loss_and_gradients_match_the_formulas(
    monkeypatch, implementation, rows, chunk, width, classes, biased, spread
):
    for name in ("CPU_CHUNK", "ACCELERATOR_CHUNK"):
        monkeypatch.setattr(api, name, (0, chunk))
    rng = np.random.default_rng(rows)
    labels = np.where(np.arange(rows) % 5 == 3, -1, rng.integers(classes, size=rows))
    hidden = jnp.where(labels[:, None] < 0, jnp.nan, draw(implementation, rng, rows, width))
    kernel = draw(implementation, rng, width, classes, scale=spread * width**-0.5).astype(jnp.float32)
    bias = jnp.asarray(rng.standard_normal(classes), jnp.float32) if biased else None

    def loss(hidden, kernel, bias):
        return linear_cross_entropy(hidden, kernel, jnp.asarray(labels), bias=bias, implementation=implementation)

    with running(implementation):
        total, gradients = jax.block_until_ready(jax.value_and_grad(loss, (0, 1, 2))(hidden, kernel, bias))
    expected = oracle(*exact((hidden, kernel, bias)), labels)
    np.testing.assert_allclose(total, expected[0], rtol=1e-5)
    assert_close(implementation, gradients, expected[1])


@pytest.mark.parametrize("implementation", every())
def test_a_label_past_the_classes_gives_nan(implementation):
    hidden, kernel = jnp.ones((3, 8), jnp.bfloat16), jnp.ones((8, 5))
    call = partial(linear_cross_entropy, hidden, kernel, implementation=implementation)
    assert np.isnan(call(jnp.array([0, 5, 1])))
    np.testing.assert_allclose(call(jnp.array([0, -1, 4])), 2 * np.log(5), rtol=1e-5)


def test_memory_holds_a_small_part_of_the_logits():
    shapes = [jax.ShapeDtypeStruct(*x) for x in (((2**17, 64), "f4"), ((64, 50257), "f4"), ((2**17,), "i4"))]
    compiled = jax.jit(jax.value_and_grad(linear_cross_entropy, (0, 1))).lower(*shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**17 * 50257 * 4 / 4


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"\[4, 8\], \[8, 3\], \[5\], None"):
        linear_cross_entropy(jnp.ones((4, 8)), jnp.ones((8, 3)), jnp.zeros(5, int))
    with pytest.raises(ValueError, match="labels integers"):
        linear_cross_entropy(jnp.ones((4, 8)), jnp.ones((8, 3)), jnp.zeros(4))
