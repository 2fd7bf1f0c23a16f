"""Every benchmark that suits this machine, one after another, each in a process of its own.

    python -m benchmarks [NAME ...] [--shakespeare FILE]

Tiny Shakespeare is downloaded unless it is given. PyTorch and transformers take part if they are installed.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from nnjax.data.datasets import DATASETS


def suite(on_gpu: bool) -> dict[str, list[str]]:
    """Each benchmark's module and arguments."""
    return {
        "attention": ["attention", "headline", "others"] if on_gpu else ["attention_cpu"],
        "muon": ["muon"],
        "muon-accuracy": ["muon_accuracy", "{text}"],
        "train": ["train"] if on_gpu else ["train", "cpu"],
        "recipes": ["recipes", "shakespeare-gpu" if on_gpu else "shakespeare-cpu", "data.path={text}"],
        "generate": ["generate", *([] if on_gpu else ["--batches", "1", "8", "--prompt", "32", "--new", "48"])],
        "functions": ["functions"],
        "commands": ["commands"],
        "runs": ["runs", "{text}", "characters", "bytes"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=", ".join(suite(on_gpu=False)))
    parser.add_argument("--shakespeare", type=Path)
    options = parser.parse_args()
    if unknown := set(options.names).difference(suite(on_gpu=False)):
        parser.error(f"there is no benchmark {unknown.pop()}")
    # This process must leave the GPU's memory to the benchmarks, so another one asks JAX.
    backend = subprocess.check_output([sys.executable, "-c", "import jax; print(jax.default_backend())"], text=True)
    chosen = {name: words for name, words in suite("gpu" in backend).items() if name in (options.names or [name])}
    text, failed = options.shakespeare, []
    if text is None and any("{text}" in word for words in chosen.values() for word in words):
        text = DATASETS["shakespeare"].fetch()
    for name, (module, *arguments) in chosen.items():
        words = ["-m", f"benchmarks.{module}", *(word.format(text=text) for word in arguments)]
        print("\n## python", *words, "\n", flush=True)
        failed += [name] if subprocess.call([sys.executable, *words]) else []
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
