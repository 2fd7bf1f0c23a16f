"""The time that `nnjax train` takes to reach its result, from an empty cache.

    python -m benchmarks.recipes RECIPE [key=value ...] [--seeds 0 1 2]

A step's time is the mean from the first report, which follows compiling, to the one before the last evaluation.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.processes import run_python
from nnjax.metrics import METRICS_FILE, read_metrics


def row(recipe: str, overrides: list[str], seed: int) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        usage = run_python(["-m", "nnjax", "train", recipe, *overrides, f"train.seed={seed}", "--out", run], run.parent)
        first, *_, late, last = read_metrics(run / METRICS_FILE)
    step = (late["seconds"] - first["seconds"]) / (late["step"] - first["step"])
    result = f"{last['val_accuracy']:.2%}" if "val_accuracy" in last else f"{last['val_loss']:.3f}"
    return f"| `{recipe}` | {seed} | {result} | {1000 * step:.2f} | {step * last['step']:.1f} | {usage.seconds:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    print("| Recipe | Seed | Loss or accuracy | A step, ms | All steps, s | Whole process, s |\n" + "| --- " * 6 + "|")
    for seed in options.seeds:
        print(row(options.recipe, options.overrides, seed), flush=True)


if __name__ == "__main__":
    main()
