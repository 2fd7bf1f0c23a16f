"""The cost of a whole Python process."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    mib: float


def run_python(arguments: Sequence[str | Path], cache: Path, python: str = sys.executable) -> Usage:
    """With `cache` in place of nnjax's own. Models from the hub stay where they are."""
    hub = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "huggingface"
    environment = {"HF_HOME": str(hub), **os.environ, "XDG_CACHE_HOME": str(cache)}
    start = time.perf_counter()
    process = subprocess.Popen([python, *arguments], env=environment, stdout=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        raise SystemExit(f"{process.args} failed.")
    return Usage(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**10)
