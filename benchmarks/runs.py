"""Tokenising ten times as much text, and resuming a million steps later.

python -m benchmarks.runs TEXT_FILE [TOKENIZER ...]
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.processes import run_python

TOKENISE = """
import sys
from nnjax.data.config import DataConfig
from nnjax.data.text import TextData
path, name = sys.argv[1:]
TextData.load(DataConfig(path=path, tokenizer=name, vocab_size=8192 if name == "bpe" else None), 1024)
"""


def measure(label: str, arguments: list[str], cache: Path) -> None:
    print("{:<32}{:7.1f} s {:7.1f} CPU s {:7.0f} MiB".format(label, *run_python(arguments, cache)), flush=True)


def tokenise(source: Path, tokenizers: list[str], folder: Path) -> None:
    text, path = source.read_bytes(), folder / "text.txt"
    for megabytes in 100, 1000:
        with path.open("wb") as file:
            file.writelines([text] * round(megabytes * 1e6 / len(text)))
        for name in tokenizers:
            with tempfile.TemporaryDirectory(dir=folder) as cache:
                for state in "new", "cached":
                    measure(f"{megabytes} MB, {name}, {state}", ["-c", TOKENISE, str(path), name], Path(cache))


def resume(source: Path, folder: Path) -> None:
    """The last step of a run, whose one checkpoint and metrics are made to look as if `done` steps came before."""
    run = folder / "run"
    train = ["-m", "nnjax", "train", "shakespeare-cpu", f"data.path={source}", "--out", str(run)]
    measure("a new run of one step", [*train, "train.steps=1"], folder)
    for done in 2, 1_000_000:
        latest = max((run / "checkpoints").iterdir(), key=lambda path: int(path.name))
        latest.rename(latest.with_name(str(done)))
        stored = json.loads((run / "run.json").read_text())
        stored["train"]["steps"] = done + 1
        (run / "run.json").write_text(json.dumps(stored))
        with (run / "metrics.jsonl").open("w") as file:
            file.writelines(f'{{"step": {step + 1}, "seconds": 1.0, "loss": 1.0}}\n' for step in range(done))
        measure(f"resuming after step {done:,}", [*train, f"train.steps={done + 1}"], folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        resume(Path(sys.argv[1]), Path(scratch))
        tokenise(Path(sys.argv[1]), sys.argv[2:] or ["characters", "bytes", "bpe"], Path(scratch))
