"""What can end a run early: a signal, divergence, and a lack of memory."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import nan
from typing import Any

import jax

from nnjax.metrics import Metrics
from nnjax.training.step import Outcome

MOST_SKIPS_IN_A_ROW = 10
MEMORY_ADVICE = (
    "Raise train.accumulate, which splits each batch into parts; set model.remat=true for a transformer, or "
    "train.fsdp=true if there are several devices; or choose a smaller model or batch."
)


@dataclass
class Tally:
    """The steps since the last report. A checkpoint holds it, so that a resumed run reports the same."""

    loss_sum: float = 0.0
    count: float = 0.0
    skipped: int = 0
    skipped_in_a_row: int = 0

    def add(self, outcomes: Iterable[Outcome], last_step: int) -> None:
        for loss, applied in jax.device_get(outcomes):
            if applied:
                self.loss_sum += float(loss.sum)
                self.count += float(loss.count)
            self.skipped += not applied
            self.skipped_in_a_row = 0 if applied else self.skipped_in_a_row + 1
            if self.skipped_in_a_row == MOST_SKIPS_IN_A_ROW:
                raise diverged(last_step, f"the loss or a gradient was not finite {MOST_SKIPS_IN_A_ROW} times in a row")

    def report(self) -> Metrics:
        loss = nan if self.skipped and not self.count else self.loss_sum / (self.count or 1)
        metrics = {"loss": loss, "skipped": self.skipped} if self.skipped else {"loss": loss}
        self.loss_sum, self.count, self.skipped = 0.0, 0.0, 0
        return metrics


def diverged(step: int, sign: str) -> FloatingPointError:
    return FloatingPointError(
        f"Training has diverged by step {step}: {sign}. No checkpoint was replaced. Try a lower learning rate."
    )


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM, so that a step is never torn. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                handlers.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
        yield received


@contextmanager
def advising_on_memory() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not any(sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory")):
            raise
        raise MemoryError(
            f"The device ran out of memory ({str(error).splitlines()[0][:200]}). {MEMORY_ADVICE}"
        ) from error
