"""Newton-Schulz against its polynomial applied to the singular values, in each precision and form."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nnjax import optim
from nnjax.optim import batching
from pallas_kernels import assume_target
from tests.helpers import jit, normal
from tests.optim.formulas import assert_trees_close, first_update, plain_iteration, polynomial_of_svd, relative_error


def hard_matrices(rows, columns):
    short = min(rows, columns)
    u, v = (np.linalg.qr(normal(side, short, seed=seed))[0] for seed, side in enumerate((rows, columns)))
    spectra = {f"condition 1e{power}": np.logspace(0, -power, short) for power in (1, 2, 4, 8)}
    spectra |= {f"rank {rank}": np.arange(short) < rank for rank in (1, 4)}
    spectra["power law"] = 1 / np.arange(1, short + 1)
    matrices = {name: u * spectrum @ v.T for name, spectrum in spectra.items()}
    matrices |= {f"scale {scale}": scale * normal(rows, columns) for scale in (1e-5, 1, 1e15)}
    return {name: matrix.astype(np.float32) for name, matrix in matrices.items()}


@pytest.mark.parametrize(
    "shape",
    [
        (24, 24),
        (128, 320),
        pytest.param((768, 768), marks=pytest.mark.gpu),
        pytest.param((2048, 512), marks=pytest.mark.gpu),
    ],
)
def test_half_precision_is_no_less_accurate_than_plain_bf16(shape):
    matrices = hard_matrices(*shape)
    results = optim.newton_schulz(np.stack(list(matrices.values())), dtype=jnp.float16)
    for (name, matrix), result in zip(matrices.items(), np.asarray(results), strict=True):
        assert relative_error(result, matrix) <= relative_error(plain_iteration(matrix, jnp.bfloat16), matrix), name


@pytest.mark.gpu
def test_a_whole_step_on_a_deep_model():
    shapes = [(768, 768), (768, 3072), (3072, 768)] * 12
    grads = [2.0**seed * normal(*shape, seed=seed).astype(np.float32) for seed, shape in enumerate(shapes)]
    updates = first_update(optim.scale_by_muon(), grads)
    for grad, update in list(zip(grads, updates, strict=True))[::7]:
        plain = relative_error(plain_iteration(grad, jnp.bfloat16), grad)
        assert relative_error(update / (0.2 * max(grad.shape) ** 0.5), grad) <= plain


@pytest.mark.slow
def test_constant_blocks_are_typically_no_less_accurate_than_in_plain_bf16():
    """Their rounding errors add up or cancel by chance, in either iteration, so no single matrix tells."""
    random = np.random.default_rng(0)
    matrices = [np.kron(1 + random.standard_normal((2, 2)), np.ones((68, 150))).astype(np.float32) for _ in range(64)]
    results = np.asarray(optim.newton_schulz(np.stack(matrices), dtype=jnp.float16))
    ours = list(map(relative_error, results, matrices))
    plain = [relative_error(plain_iteration(matrix, jnp.bfloat16), matrix) for matrix in matrices]
    assert np.median(ours) < np.median(plain)


def test_float32_in_the_gram_form():
    matrices = hard_matrices(320, 128)
    results = optim.newton_schulz(np.stack(list(matrices.values())), dtype=jnp.float32)
    for (name, matrix), result in zip(matrices.items(), np.asarray(results), strict=True):
        assert relative_error(result, matrix) < 3e-4, name


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 7])
def test_a_schedule_of_coefficients_in_float64(steps):
    schedule = [(3 - 0.1 * step, -3.2 + 0.2 * step, 1.2 - 0.1 * step) for step in range(steps)]
    for shape in [(128, 200), (5, 3)] if steps == 3 else [(128, 200)]:
        with jax.enable_x64():
            result = jit(partial(optim.newton_schulz, coefficients=schedule))(normal(*shape))
        assert_trees_close(result, polynomial_of_svd(normal(*shape), schedule), 1e-12)


@pytest.mark.parametrize("steps", [5, 12])
def test_finite_input_gives_bounded_output(steps):
    """Few distinct values make rounding errors add up, which is the worst case for the Gram form."""
    random, largest = np.random.default_rng(0), np.finfo(np.float32).max
    blocks = [np.kron(1 + 0.1 * random.standard_normal((2, 2)), np.ones((64, 128))) for _ in range(12)]
    extremes = [np.full((128, 256), value) for value in (0, 1e-45, 1e-30, 1, largest)]
    matrices = np.stack([*blocks, *extremes, largest * np.eye(128, 256)]).astype(np.float32)
    results = np.asarray(optim.newton_schulz(matrices, steps, eps=0, dtype=jnp.float16))
    assert np.linalg.norm(results, 2, axis=(1, 2)).max() < 1.35
    assert not results[len(blocks)].any()
    assert np.linalg.norm(results[-2:], 2, axis=(1, 2)).min() > 0.6


def test_a_batch_that_waits_for_a_non_finite_one_is_spared(monkeypatch):
    monkeypatch.setattr(batching, "FILLS_DEVICE", 1)
    grad = normal(3, 7).astype(np.float32)
    spoilt, update = first_update(optim.scale_by_muon(), [np.full((2, 7), np.nan, np.float32), grad])
    assert np.isnan(spoilt).all()
    assert relative_error(update / (0.2 * 7**0.5), grad) < 1e-4


@pytest.mark.slow
def test_temporary_memory_does_not_grow_with_the_model():
    muon = optim.scale_by_muon(ns_steps=1)

    def step(params, state, grads):
        updates, state = muon.update(grads, state)
        return jax.tree.map(jnp.subtract, params, updates), state

    def temporary_bytes(matrices):
        params = [jax.ShapeDtypeStruct((8192, 16384), jnp.float32)] * matrices
        lowered = jax.jit(step, donate_argnums=(0, 1)).lower(params, jax.eval_shape(muon.init, params), params)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(24) < 1.1 * temporary_bytes(8)


def test_a_non_finite_matrix_is_not_hidden_and_spares_its_batch():
    matrices = np.stack([normal(4, 4)] * 3).astype(np.float32)
    matrices[1, 0, 0], matrices[2, 0, 0] = np.nan, np.inf
    assert np.isfinite(optim.newton_schulz(matrices)).all(axis=(1, 2)).tolist() == [True, False, False]


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_gradients_keep_their_direction(dtype):
    signs = np.sign(normal(32, 128))
    grads = [(scale * signs).astype(dtype) for scale in (0, 1e-5, 100)]
    updates = [update / (0.2 * 128**0.5) for update in first_update(optim.scale_by_muon(), grads)]
    for zero, small, large in (updates, optim.newton_schulz(np.stack(grads))):
        assert zero.dtype == dtype
        assert not np.asarray(zero).any()
        assert relative_error(small, signs) < 0.03
        assert relative_error(large, signs) < 0.03


def test_a_transposed_gradient_gets_the_transposed_update():
    grad = normal(32, 256)[:, ::2]
    wide, tall = first_update(optim.muon(1), [grad, grad.T])
    assert_trees_close(tall, wide.T, 1e-3)
    assert relative_error(wide / (-0.2 * 128**0.5), grad) < 0.02


def test_batches_keep_each_matrix_apart(monkeypatch):
    """Limits this small split groups into several batches, and leave the larger tall matrices untransposed."""
    monkeypatch.setattr(batching, "BATCH_ELEMENTS", 200)
    monkeypatch.setattr(batching, "TRANSPOSE_BELOW", 20)
    random = np.random.default_rng(0)
    shapes = [[(2, 3), (3, 2), (7, 5), (5, 7)][i] for i in random.integers(4, size=30)]
    grads = [10.0 ** random.integers(-3, 4) * random.standard_normal(shape) for shape in shapes]
    with jax.enable_x64():
        updates = first_update(optim.scale_by_muon(0), grads)
    assert_trees_close(updates, [0.2 * max(g.shape) ** 0.5 * polynomial_of_svd(g) for g in grads], 1e-12)


@pytest.mark.slow
def test_batches_of_one_matrix_from_each_block(monkeypatch):
    monkeypatch.setattr(batching, "FILLS_DEVICE", 1)
    grads = [normal(*shape, seed=seed) for seed, shape in enumerate([(3, 3), (3, 3), (3, 6)] * 8)]
    with jax.enable_x64():
        updates = first_update(optim.scale_by_muon(0), grads)
    assert_trees_close(updates, [0.2 * max(g.shape) ** 0.5 * polynomial_of_svd(g) for g in grads], 1e-12)


@pytest.mark.parametrize(
    ("target", "dtype", "expected"),
    [("cpu", "float32", "f32"), ("gpu", "float32", "f16"), ("tpu", "float32", "bf16"), ("gpu", "float64", "f64")],
)
def test_default_precision(target, dtype, expected):
    with assume_target(target), jax.enable_x64():
        program = jax.jit(optim.newton_schulz).lower(np.ones((2, 3), dtype)).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert len(products) == 15
    assert all(f"x{expected}>, tensor" in line for line in products)


def test_vmap_and_derivatives():
    matrices, direction = normal(2, 3, 4), normal(2, 3, 4, seed=1)
    with jax.enable_x64():
        _, slopes = jit(lambda x, d: jax.jvp(jax.vmap(optim.newton_schulz), [x], [d]))(matrices, direction)
    for x, d, slope in zip(matrices, direction, np.asarray(slopes), strict=True):
        assert_trees_close(slope, (polynomial_of_svd(x + 1e-6 * d) - polynomial_of_svd(x - 1e-6 * d)) / 2e-6, 1e-6)


def test_a_vector_is_refused():
    with pytest.raises(ValueError, match=r"matrices, not float32\[3\]"):
        optim.newton_schulz(np.ones(3, np.float32))
