"""Time `attention` beside its peers on a GPU: `python -m benchmarks.attention [headline] [others]`.

Peers that are not installed, or that refuse a case, get a dash and a note. Worker processes compile side by side.
Then they are timed one at a time, case by case, each after a pause: a GPU that has been busy runs at a lower clock.
"""

import argparse
import importlib
import itertools
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

from benchmarks.attention_cases import HEADLINE, OTHERS, Case
from benchmarks.timing import milliseconds

PAUSE_SECONDS = 0.2
# name: (framework, the masks that it takes part in)
CONTENDERS = {
    "nnjax": ("jax", ("none", "causal", "documents", "alibi")),
    "nnjax, deterministic": ("jax", ("none", "causal")),
    "cuDNN, JAX": ("jax", ("none", "causal", "documents", "alibi")),
    "cuDNN, PyTorch": ("torch", ("none", "causal")),
    "tokamax": ("jax", ("none", "causal", "documents", "alibi")),
    "FlexAttention": ("torch", ("documents", "alibi")),
}
SUITES = {"headline": (HEADLINE, list(CONTENDERS)), "others": (OTHERS, ["nnjax", "cuDNN, JAX", "cuDNN, PyTorch"])}


def _passes(contender: str, case: Case) -> tuple[list[Callable[[], Any]], Callable[[Any], Any]]:
    framework = importlib.import_module(f"benchmarks.attention_{CONTENDERS[contender][0]}")
    return framework.passes(contender, case), framework.wait


def compile_passes(contender: str, case: Case) -> tuple[int, str | None]:
    """How many of the two passes the contender accepts, and why it refuses the rest."""
    accepted = 0
    try:
        calls, wait = _passes(contender, case)
        for call in calls:
            wait(call())
            accepted += 1
    except Exception as error:
        if contender.startswith("nnjax"):
            raise
        return accepted, f"{contender} on {case}: {type(error).__name__}: {' '.join(str(error).split())[:100]}"
    return accepted, None


def measure(contender: str, case: Case, accepted: int) -> list[float]:
    calls, wait = _passes(contender, case)
    times = []
    for call in calls[:accepted]:
        time.sleep(PAUSE_SECONDS)
        times.append(milliseconds(call, wait))
    return times


def report(case: Case, times: dict[str, list[float]]) -> list[float]:
    """Print one row, and return our speed over the best peer's for each pass."""
    peers = [each for name, each in times.items() if not name.startswith("nnjax")]
    speedups = [min((t[i] for t in peers if len(t) > i), default=float("nan")) / times["nnjax"][i] for i in range(2)]
    cells = [" / ".join([*(f"{t:.3f}" for t in each), "–", "–"][:2]) if each else "–" for each in times.values()]
    print("|", " | ".join([str(case), *cells, "{:.2f} / {:.2f}".format(*speedups)]), "|", flush=True)
    return speedups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=["headline"], help=" or ".join(SUITES))
    suites = [SUITES[name] for name in parser.parse_args().suites]
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the workers share the GPU
    count = min(5, max(1, (os.cpu_count() or 1) // 3))
    workers = {
        framework: itertools.cycle([ProcessPoolExecutor(1, get_context("spawn")) for _ in range(share * count)])
        for framework, share in (("jax", 2), ("torch", 1))
    }
    homes = {
        (name, case): next(workers[framework])
        for name, (framework, masks) in CONTENDERS.items()
        for cases, names in suites
        for case in cases
        if name in names and case.mask in masks
    }
    pending = {entry: home.submit(compile_passes, *entry) for entry, home in homes.items()}
    compiled = {entry: future.result() for entry, future in pending.items()}

    def timed(name: str, case: Case) -> list[float]:
        accepted, _ = compiled.get((name, case), (0, None))
        return homes[name, case].submit(measure, name, case, accepted).result() if accepted else []

    for cases, names in suites:
        print("\nMilliseconds in bf16, forward / forward and backward\n")
        print("|", " | ".join(["Shape", "Mask", *names, "Speed-up"]), "|\n" + "| --- " * (len(names) + 3) + "|")
        speedups = [report(case, {name: timed(name, case) for name in names}) for case in cases]
        means = map(statistics.geometric_mean, zip(*speedups, strict=True))
        print("\nGeometric mean of the speed-ups over the best peer: {:.2f} / {:.2f}".format(*means))
    print(*(refusal for _, refusal in compiled.values() if refusal), sep="\n")


if __name__ == "__main__":
    main()
