"""One training step, with clipping and the optimizer, beside torch.compile and plain Flax.

    python -m benchmarks.train [CASE ...]

Each contender runs alone, in a new process with empty compilation caches. PyTorch takes part if it is installed.
"""

import argparse
import importlib
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context

from benchmarks.timing import milliseconds
from benchmarks.train_cases import CASES, Case, Step

# name: (framework, function, its options, the cases that it takes part in)
CONTENDERS = {
    "nnjax, Muon": ("jax", "ours", {}, CASES),
    "nnjax, Muon, FP8": ("jax", "ours", {"fp8": True}, ["gpt2-124m"]),
    "nnjax, AdamW": ("jax", "ours", {"optimizer": "adamw"}, CASES),
    "Flax, AdamW": ("jax", "flax", {}, CASES),
    "Flax, optax's Muon": ("jax", "flax", {"muon": True}, CASES),
    "torch.compile, AdamW": ("torch", "compiled", {}, ["gpt2-124m", "vit-b16", "cpu"]),
}


def build(case: Case, contender: str) -> Step:
    """The contender's step, compiled and warm."""
    framework, function, options, _ = CONTENDERS[contender]
    return getattr(importlib.import_module(f"benchmarks.train_{framework}"), function)(case, **options)


def row(name: str, contender: str, step: Step, calls: int = 10, rounds: int = 5) -> str:
    time = milliseconds(step.call, step.wait, calls, rounds)
    return f"| {name} | {contender} | {time:.2f} | {step.gib:.2f} | {step.compile_seconds:.0f} |".replace("nan", "–")


def measure(name: str, contender: str) -> str:
    if name == "cpu":
        os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
    with tempfile.TemporaryDirectory() as empty:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=empty, TRITON_CACHE_DIR=empty, JAX_ENABLE_COMPILATION_CACHE="false")
        return row(name, contender, build(CASES[name], contender))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    names = parser.parse_args().cases
    if unknown := set(names) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    print("| Model | Contender | ms | GiB | Compile, s |\n" + "| --- " * 5 + "|")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as processes:
        for name in names:
            for contender, (framework, _, _, cases) in CONTENDERS.items():
                if name in cases and find_spec(framework):
                    print(processes.submit(measure, name, contender).result(), flush=True)


if __name__ == "__main__":
    main()
