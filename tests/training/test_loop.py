import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import special

from nnjax import losses
from nnjax.training import classification, fit
from nnjax.training.optimizer import OptimizerConfig
from tests import oracles
from tests.helpers import assert_close, jit, mlp_config, normal, random_model, vit_config


class Scalar(nnx.Module):
    def __init__(self):
        self.weight = nnx.Param(jnp.zeros(()))


def squared_error(model, targets, key):
    return {"loss": losses.Total(jnp.square(model.weight[...] - targets).sum(), len(targets))}


def test_reports_and_updates_follow_gradient_descent():
    model, validation = Scalar(), [np.array([1.0]), np.array([2.0, 3.0, 4.0])]
    options = {"steps": 5, "log_every": 4, "eval_every": 3, "validation": lambda: validation}
    history = fit(model, optax.sgd(0.25), squared_error, lambda step: np.array([step + 1.0]), **options)

    weights = [0.0]
    for target in range(1, 6):
        weights.append((weights[-1] + target) / 2)
    errors = (np.array(weights[:-1]) - np.arange(1, 6)) ** 2
    assert [metrics["step"] for metrics in history] == [1, 3, 4, 5]
    assert_close([metrics["loss"] for metrics in history], [errors[0], errors[1:3].mean(), errors[3], errors[4]])
    assert {metrics["step"]: metrics["val_loss"] for metrics in history if "val_loss" in metrics} == pytest.approx(
        {step: np.mean((weights[step] - np.arange(1, 5)) ** 2) for step in (3, 5)}
    )
    assert_close(model.weight[...], weights[-1])


def test_the_step_is_lowered_once(caplog):
    with jax.log_compiles():
        fit(Scalar(), optax.sgd(0.25), squared_error, lambda step: np.ones(4), steps=3)
    assert sum("MLIR module conversion jit(train_step)" in message for message in caplog.messages) == 1


def test_each_step_and_seed_has_its_own_key():
    def draws(seed):
        def objective(model, batch, key):
            return {"loss": losses.Total(jax.random.uniform(key), 1)}

        history = fit(Scalar(), optax.sgd(0), objective, int, steps=3, log_every=1, seed=seed)
        return {metrics["loss"] for metrics in history}

    assert len(draws(0) | draws(1)) == 6


def test_a_model_is_usable_after_its_training_fails():
    model, reported = Scalar(), []
    batches = [np.array([1.0])] + [np.array([1e30])] * 29
    with pytest.raises(FloatingPointError, match=r"diverged by step 20: .* not finite 10 times in a row"):
        fit(model, optax.sgd(0.5), squared_error, batches.__getitem__, steps=30, report=reported.append)
    assert [(metrics["step"], metrics.get("skipped")) for metrics in reported] == [(1, None), (10, 9)]
    assert model.weight[...] == 1


def test_a_gradient_that_is_not_finite_changes_nothing_though_the_loss_is():
    def objective(model, batch, key):
        return {"loss": losses.Total(model.weight[...] + jnp.sqrt(batch + 0 * model.weight[...]), 1)}

    skipping, clean = Scalar(), Scalar()
    history = fit(skipping, optax.adam(0.1), objective, [1.0, 0.0, 1.0].__getitem__, steps=3)
    fit(clean, optax.adam(0.1), objective, [1.0, 1.0].__getitem__, steps=2)
    assert (skipping.weight[...], history[-1]["skipped"]) == (clean.weight[...], 1)


def test_accumulation_weighs_each_token_alike():
    def objective(model, slopes, key):
        return {"loss": losses.Total((model.weight[...] * jnp.nan_to_num(slopes)).sum(), jnp.isfinite(slopes).sum())}

    model, slopes = Scalar(), np.array([[10] + [np.nan] * 8, [0] * 9])
    fit(model, optax.sgd(1), objective, lambda step: slopes, steps=1, accumulate=2)
    assert model.weight[...] == -1


def test_a_batch_that_all_devices_cannot_share_uses_fewer(caplog):
    fit(model := Scalar(), optax.sgd(1), squared_error, lambda step: normal(6), steps=1)
    assert len(model.weight.get_value().devices()) == 3
    assert "4 devices cannot share a batch of 6 evenly, so training uses 3" in caplog.text


def test_running_out_of_memory_suggests_settings():
    def objective(model, batch, key):
        return {"loss": losses.Total(jnp.cumsum(jnp.zeros((2**23, 2**23)) + batch, 0).std() * model.weight[...], 1)}

    with pytest.raises(MemoryError, match=r"ran out of memory .* train\.accumulate"):
        fit(Scalar(), optax.sgd(1), objective, float, steps=1)


def test_batch_norm_statistics_are_tracked_and_not_trained():
    model, images = random_model(vit_config(norm="batch", num_layers=1, final_norm=False)), normal(4, 4, 6, 3)
    before = nnx.as_pure(model)
    fit(model, optax.sgd(0.0), classification(), lambda step: (images, np.arange(4)), steps=2)
    mean = (oracles.patch_embedding(before.patch_embedding, images) + oracles.sinusoids(6, 8)).mean((0, 1))
    assert_close(model.statistics.blocks[0][0].mean[...], 0.81 * before.statistics.blocks[0][0].mean + 0.19 * mean)


def test_evaluation_leaves_out_padding_and_smoothing():
    model, images = random_model(mlp_config(dtype="float32")), normal(4, 4, 6, 3)
    logits = oracles.mlp(nnx.as_pure(model), images)
    labels = np.array([*logits[:2].argmax(1), logits[2].argmin(), -100])
    totals = jit(lambda model: classification(label_smoothing=0.5)(model, (images, labels), None))(model)
    assert_close(totals["accuracy"], [2, 3])
    assert_close(totals["loss"], [-special.log_softmax(logits, 1)[range(3), labels[:3]].sum(), 3])


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({"warmup_fraction": 0.25, "decay_fraction": 0.5}, [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]),
        ({"warmup_fraction": 0.5}, [0.25, 0.5, 0.75, 1, 0.8, 0.6, 0.4, 0.2]),
        ({"warmup_fraction": 0, "decay_fraction": 0}, [1] * 8),
        ({"warmup_fraction": 0, "decay": "cosine"}, (1 + np.cos(np.pi * np.arange(8) / 8)) / 2),
    ],
)
def test_schedule(options, rates):
    assert_close(jit(OptimizerConfig(learning_rate=2, **options).schedule(8))(np.arange(8)), 2 * np.array(rates))


def test_gradients_are_clipped_and_only_matrices_decay():
    def first_update(gradient, **options):
        optimizer, params = (
            OptimizerConfig(learning_rate=1, **options).build(1),
            {"kernel": jnp.ones((2, 2)), "bias": jnp.ones(5)},
        )
        gradients = jax.tree.map(lambda leaf: gradient * leaf, params)
        updates, _ = jit(lambda params: optimizer.update(gradients, optimizer.init(params), params))(params)
        return updates["kernel"][0, 0], updates["bias"][0]

    assert_close(first_update(10, name="sgd", clip_norm=1.5), [-0.5, -0.5])
    assert_close(first_update(0, weight_decay=0.1), [-0.1, 0])
