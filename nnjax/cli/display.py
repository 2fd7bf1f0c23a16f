"""What the terminal shows. Users' text is never read as markup or as escape codes."""

import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from rich import progress
from rich.console import Console

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_SECONDS_BETWEEN_LINES = 10


def printable(text: str) -> str:
    """`text` with its control characters, but for tabs and newlines, spelt out."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Fall silent, but go on. Ctrl-C also ends a `tee`, and the run must still be saved."""
        with suppress(SystemExit):
            super().on_broken_pipe()


def console() -> Console:
    """Of several hosts, only the first prints."""
    quiet = bool(os.environ.get("JAX_COORDINATOR_ADDRESS")) and os.environ.get("JAX_PROCESS_ID", "0") != "0"
    return _Console(markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=quiet)


@contextmanager
def plain_messages() -> Iterator[None]:
    """Print nnjax's warnings as bare lines, and none of the tracebacks with which Orbax repeats a failed save."""

    class Printer(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            with suppress(BrokenPipeError):
                print(printable(record.getMessage()), file=sys.stderr)

    ours, orbax, printer = logging.getLogger("nnjax"), logging.getLogger("absl"), Printer()
    before = ours.propagate, orbax.disabled
    ours.addHandler(printer)
    ours.propagate, orbax.disabled, hook = False, True, sys.unraisablehook
    sys.unraisablehook = lambda lost: None if str(lost.exc_value) == "Event loop is closed" else hook(lost)
    try:
        yield
    finally:
        ours.removeHandler(printer)
        (ours.propagate, orbax.disabled), sys.unraisablehook = before, hook


def track_reading(task: str, items: Iterable[tuple[float, Any]]) -> Iterator[Any]:
    """Yields the items, and shows the share that is done: on a bar in a terminal, and as occasional lines elsewhere."""
    terminal, shown, last_line = console(), 0.0, time.monotonic()
    with progress.Progress(console=terminal, transient=True, disable=not terminal.is_terminal) as bar:
        row = bar.add_task(task, total=1)
        for done, item in items:
            if done > shown + 0.001:
                bar.update(row, completed=(shown := done))
                if not terminal.is_terminal and time.monotonic() > last_line + _SECONDS_BETWEEN_LINES:
                    terminal.print(f"{task} {done:.0%}")
                    last_line = time.monotonic()
            yield item


@contextmanager
def training_progress(
    steps: int, per_step: int, unit: str, seconds_at_peak: float | None = None
) -> Iterator[Callable[[dict[str, float]], None]]:
    """A function that shows metrics: on a bar in a terminal, and as occasional lines elsewhere.

    `seconds_at_peak` is the time of a step's operations at the devices' highest rate, where that is known.
    """
    terminal = console()
    columns = progress.BarColumn(), progress.TextColumn("{task.description}", markup=False)
    bar = progress.Progress(*columns, console=terminal, transient=True, disable=not terminal.is_terminal)
    task = bar.add_task("compiling", total=steps)
    first: dict[str, float] = {}
    last_line = 0.0

    def show(metrics: dict[str, float]) -> None:
        nonlocal first, last_line
        first = first or metrics  # The rate leaves out the first step, which compiles.
        step, seconds = int(metrics["step"]), metrics["seconds"]
        parts = [f"step {step}/{steps}", f"loss {metrics['loss']:.4f}"]
        if seconds > first["seconds"]:
            rate = (step - first["step"]) / (seconds - first["seconds"])
            parts.append(f"{rate * per_step:,.0f} {unit}/s")
            parts += [f"{rate * seconds_at_peak:.0%} MFU"] if seconds_at_peak else []
            parts.append(f"{timedelta(seconds=round((steps - step) / rate))} left")
        bar.update(task, completed=step, description="  ".join(parts))
        results = [f"{name} {value:.4f}" for name, value in metrics.items() if name.startswith("val_")]
        if "skipped" in metrics:
            results.append(f"skipped {metrics['skipped']} with a loss or gradient that was not finite")
        if results or (not terminal.is_terminal and seconds >= last_line + _SECONDS_BETWEEN_LINES):
            terminal.print("  ".join(parts + results))
            last_line = seconds

    with bar:
        yield show
