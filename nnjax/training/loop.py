"""The loop around the steps."""

import dataclasses
import logging
import math
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import jax
import optax
from flax import nnx

from nnjax.checkpoint import Run
from nnjax.checks import check_fraction, check_sizes
from nnjax.metrics import Metrics
from nnjax.sharding import Layout, count_rows, highest_of_processes, on_first_process
from nnjax.training.guards import Tally, advising_on_memory, deferred_signals, diverged
from nnjax.training.objectives import Objective
from nnjax.training.trainer import Trainer

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig:
    steps: int = 1000
    batch_size: int = 32
    accumulate: int = 1
    fsdp: bool = False
    seed: int = 0
    log_every: int = 10
    eval_every: int = 500
    save_every: int | None = None
    tensorboard: bool = False
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        _check_counts(self.steps, self.accumulate, self.log_every, self.eval_every, self.save_every)
        check_sizes(batch_size=self.batch_size)
        check_fraction("label_smoothing", self.label_smoothing)
        if self.batch_size % self.accumulate:
            raise ValueError(f"accumulate is {self.accumulate}, but must divide batch_size, {self.batch_size}.")
        if not 0 <= self.seed < 2**32:
            raise ValueError(f"seed is {self.seed}, but must be from 0 to 2³² − 1.")


def fit(
    model: nnx.Module,
    optimizer: optax.GradientTransformation,
    objective: Objective,
    batch_at: Callable[[int], Any],
    *,
    steps: int,
    validation: Callable[[], Iterable[Any]] | None = None,
    eval_every: int = 500,
    log_every: int = 10,
    save_every: int | None = None,
    accumulate: int = 1,
    seed: int = 0,
    layout: Layout | None = None,
    out: str | os.PathLike[str] | Run | None = None,
    report: Callable[[Metrics], None] = lambda metrics: None,
) -> list[Metrics]:
    """Train `model` in place on `batch_at(0)` … `batch_at(steps - 1)`, and return all that this call reported.

    The first step, the last and every `log_every`-th report `step`, `seconds` and the mean `loss` since the report
    before. The last and every `eval_every`-th add each of the objective's measures over `validation()`, as `val_loss`
    and so on; `model` holds the current weights during those reports, and at the end. A step whose loss or gradient is
    not finite changes nothing, and is counted as `skipped`; ten in a row raise `FloatingPointError`.

    Args:
        batch_at: Gives a pytree of arrays with their rows first. On several hosts, it gives this process's rows.
        accumulate: Work on each batch in this many parts, with one update.
        layout: By default, all devices share each batch.
        out: A folder for metrics and checkpoints, from which the same call resumes. The run is saved at evaluations,
            every `save_every` steps, and before Ctrl-C raises `KeyboardInterrupt` or SIGTERM raises `SystemExit`.
    """
    _check_counts(steps, accumulate, log_every, eval_every, save_every)
    if not (validation is None or callable(validation)):
        raise TypeError("validation must be a function that gives the batches, as in validation=lambda: batches.")
    with advising_on_memory(), deferred_signals() as signals, _opened(out) as run, ExitStack() as cleanup:
        done = max(run.checkpoints.steps(), default=0) if run else 0
        progress: dict[str, Any] = run.checkpoints.progress(done) if run and done else {"seconds": 0, "tally": {}}
        start, tally = time.perf_counter() - progress["seconds"], Tally(**progress["tally"])
        batch = batch_at(min(done, steps - 1))
        layout = layout or Layout.for_rows(count_rows(batch) // accumulate)
        trainer = Trainer(model, optimizer, objective, layout, seed=seed, accumulate=accumulate)
        if run and done:
            trainer.restore(run.checkpoints, done)
            _log.warning(f"{run.folder} resumes after step {done}." if done < steps else f"{run.folder} is finished.")
        else:
            trainer.start()
        cleanup.callback(trainer.update_model)

        batch, history, outcomes, stop = layout.share_out(batch), [], [], 0
        for step in range(done + 1, steps + 1):
            outcomes.append(trainer.step(batch, step))
            batch = layout.share_out(batch_at(step)) if step < steps else None  # It travels while this step runs.
            evaluating = step % eval_every == 0 or step == steps
            reporting = evaluating or step % log_every == 0 or step == 1
            saving = evaluating or step % (save_every or steps) == 0
            # Only these steps wait for the device. Several processes can agree to stop only where all of them wait.
            if not (reporting or saving or (signals and jax.process_count() == 1)):
                continue
            tally.add(outcomes, step)
            outcomes, scores = [], {}
            if evaluating:
                trainer.update_model()
                means = trainer.evaluate(validation() if validation else ())
                scores = {f"val_{name}": mean for name, mean in means.items()}
                if not math.isfinite(scores.get("val_loss", 0)):
                    raise diverged(step, "the validation loss is not finite")
            seconds = round(time.perf_counter() - start, 3)
            if reporting:
                history.append({"step": step, "seconds": seconds, **tally.report(), **scores})
                if run:
                    run.log(history[-1])
                report(history[-1])
            stop = highest_of_processes(max(signals, default=0))
            if run and (saving or stop):
                if not trainer.has_finite_weights():
                    raise diverged(step, "the weights are not finite")
                if scores or step == steps or not tally.skipped_in_a_row:  # Else the weights may be the cause.
                    run.flush_metrics()
                    trainer.save(run.checkpoints, step, {"seconds": seconds, "tally": vars(tally).copy(), **scores})
            if stop:
                break
        if run:
            on_first_process(run.checkpoints.wait)
        if stop:
            raise KeyboardInterrupt if stop == signal.SIGINT else SystemExit(128 + stop)
        return history


@contextmanager
def _opened(out: str | os.PathLike[str] | Run | None) -> Iterator[Run | None]:
    """The run, locked and taken back to its newest intact checkpoint. Its last save is whole on leaving."""
    if out is None:
        yield None
        return
    run = out if isinstance(out, Run) else Run(Path(out).expanduser())

    def prepare() -> None:
        if not run.exists():
            run.create()
        elif run is not out and "model" in run.stored():
            raise FileExistsError(f"{run.folder} belongs to `nnjax train`. Resume it there, or choose another folder.")
        run.recover()

    with run.locked():
        on_first_process(prepare)
        try:
            yield run
        finally:
            run.checkpoints.wait()


def _check_counts(steps: int, accumulate: int, log_every: int, eval_every: int, save_every: int | None) -> None:
    check_sizes(steps=steps, accumulate=accumulate, log_every=log_every, eval_every=eval_every)
    if save_every is not None:
        check_sizes(save_every=save_every)
