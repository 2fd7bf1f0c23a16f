"""`fit` with the models, objectives, optimizers and batches that callers bring."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from nnjax.losses import Total
from nnjax.training import Layout, classification, evaluate, fit

ROWS = np.arange(8, dtype=np.float32)


class Holder(nnx.Module):
    def __init__(self, weight=0.0, **others):
        self.weight = nnx.Param(weight)
        for name, value in others.items():
            setattr(self, name, nnx.Variable(value))


def squared_error(model, targets, key):
    return {"loss": Total(jnp.square(model.weight[...] - targets).sum(), len(targets))}


def train(model, objective=squared_error, optimizer=None, **options):
    return fit(model, optimizer or optax.sgd(0.25), objective, lambda step: ROWS, **{"steps": 1, **options})


def test_an_infinite_mask_and_python_numbers_are_saved_and_restored(tmp_path):
    for _ in range(2):
        train(model := Holder(mask=jnp.array([0, -jnp.inf]), calls=0), out=tmp_path)
        assert (model.weight[...], model.mask[1], model.calls[...]) == (1.75, -np.inf, 0)


@pytest.mark.parametrize("part", ["weight", "statistic"])
def test_nan_is_not_saved_though_the_validation_loss_is_finite(tmp_path, part):
    model = Holder(**{"weight": jnp.zeros(2), part: jnp.array([0, jnp.nan])})
    with pytest.raises(FloatingPointError, match="the weights are not finite"):
        train(model, lambda model, *_: {"loss": Total(model.weight[0], 1)}, validation=lambda: [ROWS], out=tmp_path)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_count_may_be_a_small_sum_of_weights(accumulate):
    def objective(model, targets, key):
        return {"loss": Total((targets / 100 * jnp.square(model.weight[...] - targets)).sum(), targets.sum() / 100)}

    model, loss = Holder(jnp.zeros(())), np.average(ROWS**2, weights=ROWS)
    assert evaluate(model, objective, [ROWS])["loss"] == pytest.approx(loss)
    assert train(model, objective, accumulate=accumulate)[0]["loss"] == pytest.approx(loss)
    assert float(model.weight[...]) == pytest.approx(np.average(ROWS, weights=ROWS) / 2)


def test_accumulation_does_not_overflow_float16():
    def objective(model, rows, key):
        return {"loss": Total(model.weight[...].astype("float16").astype("float32") * 2**20, 2**20)}

    train(model := Holder(), objective, accumulate=2)
    assert model.weight[...] == -0.25


@pytest.mark.parametrize("devices", [1, 4])
def test_batches_may_refill_one_buffer(devices):
    memory = np.zeros(80, np.float32)
    buffer = memory[-memory.ctypes.data % 64 // 4 :][:64]  # A CPU device reads aligned arrays in place.

    def batch_at(step):
        buffer[:] = step
        return buffer

    def objective(model, batch, key):
        return {"loss": Total(batch.mean() + jnp.linalg.matrix_power(model.weight[...], 8).sum(), 1)}

    model = Holder(jnp.zeros((256, 256)))
    history = fit(model, optax.sgd(0), objective, batch_at, steps=10, layout=Layout(jax.devices()[:devices]))
    assert [metrics["loss"] for metrics in history] == [0, 5]
    assert evaluate(model, objective, map(batch_at, range(10)))["loss"] == 4.5


def test_the_optimizer_gets_the_loss():
    train(model := Holder(), optimizer=optax.polyak_sgd())
    assert float(model.weight[...]) == pytest.approx(np.mean(ROWS**2) / ROWS.mean() / 2)


def test_accuracy_with_one_hot_labels():
    logits, labels = np.eye(4, dtype=np.float32)[[0, 0, 2, 0]], np.eye(5, 4, dtype=np.float32)[[0, 1, 2, 4]]
    assert classification()(lambda x, key: x, (logits, labels), None)["accuracy"] == (2, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": lambda model, rows, key: rows.mean()}, "must return a dict"),
        ({"objective": lambda *inputs: {"error": squared_error(*inputs)["loss"]}}, "must return a dict"),
        ({"objective": lambda *inputs: squared_error(*inputs) | {"mean": inputs[1].mean()}}, "'mean' must be a losses"),
        ({"validation": [ROWS]}, "validation must be a function"),
    ],
)
def test_a_mistake_is_explained_before_the_first_step(options, message):
    with pytest.raises(TypeError, match=message):
        train(Holder(), steps=20, report=pytest.fail, **options)
