"""`fit` with a folder: whatever stops it, the same call ends where an unbroken one would."""

import json
import os
import resource
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from nnjax.checkpoint import Run
from nnjax.losses import Total
from nnjax.metrics import read_metrics
from nnjax.training import Layout, fit
from tests.helpers import assert_close, normal


class Regression(nnx.Module):
    """With each kind of state: weights, statistics and a stream of keys."""

    def __init__(self, width=8):
        self.weight = nnx.Param(jnp.asarray(normal(width), jnp.float32))
        self.mean = nnx.BatchStat(jnp.zeros(()))
        self.noise = nnx.Rngs(0).default


def objective(model, batch, key):
    if key is not None:
        model.mean[...] += batch.mean()
        batch += (jax.random.uniform(key) + jax.random.uniform(model.noise())) / 10
    return {"loss": Total(jnp.square(model.weight[...][None] - batch[:, None]).mean(1).sum(), len(batch))}


def train(out, at=lambda step: None, model=None, **options):
    """Returns the variables and the metrics. `at` is called as each batch is read, and may replace it."""
    model = model or Regression()
    options = {"steps": 8, "log_every": 2, "eval_every": 4, "layout": Layout(jax.devices()[:1]), **options}
    options.setdefault("validation", lambda: [np.zeros(4, np.float32)])

    def batch_at(step):
        return normal(4, seed=step).astype(np.float32) if (batch := at(step)) is None else batch

    fit(model, optax.adam(0.1), objective, batch_at, out=out, **options)
    metrics = [{**line, "seconds": 0} for line in read_metrics(out / "metrics.jsonl")]
    return [*model.weight[...].tolist(), float(model.mean[...])], metrics


def steps_in(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())


def fail_at(when):
    return lambda step: 1 / 0 if step == when else None


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"))


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_between_two_reports(tmp_path, unbroken, number, error):
    handler = signal.getsignal(number)
    with pytest.raises(error):
        train(tmp_path, lambda step: signal.raise_signal(number) if step == 3 else None)
    assert (steps_in(tmp_path), signal.getsignal(number)) == (["3"], handler)
    assert train(tmp_path, fail_at(2)) == unbroken
    assert train(tmp_path, fail_at(2)) == unbroken


@pytest.mark.parametrize("damage", ["flip", "truncate", "manifest"])
def test_a_damaged_checkpoint_is_reported_and_the_one_before_stands_in(tmp_path, unbroken, caplog, damage):
    train(tmp_path)
    newest = tmp_path / "checkpoints/8"
    file = max((path for path in newest.glob("optimizer/**/d/*")), key=os.path.getsize)
    content = file.read_bytes()
    if damage == "manifest":
        (newest / "manifest.json").unlink()
    else:
        file.write_bytes(content[:-1] + (bytes([content[-1] ^ 1]) if damage == "flip" else b""))
    (tmp_path / "checkpoints/9.partial").mkdir()
    with (tmp_path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 9, "sec')
    assert train(tmp_path, fail_at(3)) == unbroken
    assert "Checkpoint 8 of" in caplog.text
    assert "Using checkpoint 4" in caplog.text
    assert steps_in(tmp_path) == ["4", "8", "8.damaged"]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # From the writes that Orbax abandons.
def test_a_failed_write_is_reported_and_loses_nothing(tmp_path):
    def fill_the_disk(step):
        if step == 5:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**18, limits[1]))

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, fail_at(5), Regression(2**17))
    try:
        with pytest.raises(
            OSError, match=r"Could not save checkpoint 8 .*: File too large. Earlier checkpoints are intact"
        ):
            train(tmp_path, fill_the_disk, Regression(2**17))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Run(tmp_path).checkpoints.first_intact(Run(tmp_path).checkpoints.steps()) == 4
    assert [line["step"] for line in train(tmp_path, fail_at(3), Regression(2**17))[1]] == [1, 2, 4, 6, 8]


def test_the_best_and_the_two_latest_are_kept(tmp_path):
    distances = iter([9, 0, 20, 30])
    train(tmp_path, eval_every=2, save_every=7, validation=lambda: [np.full(4, next(distances), np.float32)])
    assert steps_in(tmp_path) == ["4", "7", "8"]
    assert Run(tmp_path).checkpoints.ranked() == [4, 8]


def test_a_run_restores_on_other_devices(tmp_path, unbroken):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, fail_at(5), layout=Layout(fsdp=True))
    assert_close(train(tmp_path, fail_at(3), layout=Layout(jax.devices()[2:]))[0], unbroken[0])


def test_divergence_replaces_no_checkpoint(tmp_path):
    with pytest.raises(FloatingPointError, match="diverged by step 14"):
        train(
            tmp_path,
            lambda step: np.full(4, np.nan, np.float32) if step > 3 else None,
            steps=99,
            eval_every=99,
            save_every=2,
        )
    assert steps_in(tmp_path) == ["2", "4"]
    last_line = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert (last_line["loss"], last_line["skipped"]) == (None, 2)


def test_a_validation_loss_that_is_not_finite_is_not_saved(tmp_path):
    targets = iter([0, np.inf])
    with pytest.raises(FloatingPointError, match="step 8: the validation loss is not finite"):
        train(tmp_path, validation=lambda: [np.full(4, next(targets), np.float32)])
    assert steps_in(tmp_path) == ["4"]


def test_a_run_has_one_writer(tmp_path):
    with Run(tmp_path).locked(), pytest.raises(OSError, match="Another process is writing"):
        train(tmp_path)


def test_another_model_is_refused(tmp_path):
    train(tmp_path, steps=1)
    with pytest.raises(ValueError, match=r"weight has shape \[8\], but must have shape \[9\]"):
        train(tmp_path, model=Regression(9))
