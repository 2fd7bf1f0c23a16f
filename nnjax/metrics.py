"""A run's metrics, one JSON object a line."""

import json
import math
import mmap
from contextlib import suppress
from pathlib import Path

Metrics = dict[str, float]
METRICS_FILE = "metrics.jsonl"


def append_metrics(path: Path, metrics: Metrics) -> None:
    line = json.dumps({name: value if math.isfinite(value) else None for name, value in metrics.items()})
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")
    except OSError as error:
        raise OSError(f"Could not write {path}: {error.strerror}. The run can resume from its checkpoints.") from error


def read_metrics(path: Path) -> list[Metrics]:
    """Leaves out a last line that is still being written."""
    history = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], 1):
        try:
            metrics = json.loads(line) if line.strip() else {}
            history.append({name: math.nan if value is None else float(value) for name, value in metrics.items()})
        except (ValueError, TypeError, AttributeError):
            raise ValueError(f"Line {number} of {path} is no JSON object of numbers.") from None
    return list(filter(None, history))


def rewind_metrics(path: Path, step: int) -> None:
    """Remove the lines after `step`, whole or torn. It reads from the end, so a long run costs no more."""
    if not path.exists() or not path.stat().st_size:
        return
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0) as text:
            end = text.rfind(b"\n", 0) + 1
            while end:
                start = text.rfind(b"\n", 0, end - 1) + 1
                with suppress(ValueError, KeyError, TypeError):
                    if json.loads(text[start:end])["step"] <= step:
                        break
                end = start
        if end < path.stat().st_size:
            file.truncate(end)
