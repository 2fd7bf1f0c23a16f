"""Each command from its start to its end, with an empty cache and again, beside a script for transformers.

    python -m benchmarks.commands [PART_OF_A_NAME ...] [--torch-python PYTHON]

The large models come from the Hugging Face hub. Download them first, or the first figures include that.
"""

import argparse
import shutil
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.processes import run_python

GPT2, VIT = "openai-community/gpt2", "google/vit-base-patch16-224"
OPEN_GPT2 = f"""
import torch, transformers
device = "cuda" if torch.cuda.is_available() else "cpu"
model = transformers.AutoModelForCausalLM.from_pretrained("{GPT2}").to(device)
tokenizer = transformers.AutoTokenizer.from_pretrained("{GPT2}")
"""
GENERATE = """
prompt = tokenizer("One", return_tensors="pt").to(device)
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=50, do_sample=False)[0]))
"""
EVALUATE = """
with torch.inference_mode():
    for window in tokenizer(open("{folder}/text.txt").read(), return_tensors="pt").input_ids.to(device).split(1024, 1):
        print(float(model(window, labels=window).loss))
"""
CLASSIFY = f"""
import transformers
print(transformers.pipeline("image-classification", "{VIT}")("{{folder}}/photo.jpg"))
"""
TINY_GPT = "shakespeare-cpu data.path={folder}/text.txt train.steps=20"
TINY_MLP = "mnist-mlp data.path={folder}/images.npz train.steps=20"

# name: (arguments, the peer's program)
COMMANDS = {
    "--help": ("--help", None),
    "info": ("info vit-b16", None),
    "train, 20 steps of a tiny GPT": (f"train {TINY_GPT} --out {{folder}}/new", None),
    "train, 20 steps of an MLP": (f"train {TINY_MLP} --out {{folder}}/new", None),
    "plot": ("plot {folder}/gpt --out {folder}/curves.png", None),
    "generate, a tiny run": ("generate {folder}/gpt one", None),
    "classify, a tiny run": ("classify {folder}/mlp {folder}/photo.jpg", None),
    "evaluate, a tiny run": ("evaluate {folder}/gpt {folder}/text.txt", None),
    "export, a tiny run": ("export {folder}/gpt {folder}/new", None),
    "generate, GPT-2, 50 tokens": (f"generate {GPT2} One --max-new-tokens 50 --temperature 0", OPEN_GPT2 + GENERATE),
    "classify, ViT-B/16": (f"classify {VIT} {{folder}}/photo.jpg", CLASSIFY),
    "evaluate, GPT-2, 2,000 tokens": (f"evaluate {GPT2} {{folder}}/text.txt", OPEN_GPT2 + EVALUATE),
    "export, GPT-2": (f"export {GPT2} {{folder}}/new", OPEN_GPT2 + 'model.save_pretrained("{folder}/new")'),
}


def make_inputs(folder: Path) -> None:
    random = np.random.default_rng(0)
    (folder / "text.txt").write_text(" ".join(random.choice(["one", "two", "three", "four"], 2000)))
    np.savez(folder / "images.npz", images=random.random((1000, 28, 28)), labels=np.arange(1000) % 10)
    Image.fromarray(random.integers(256, size=(480, 640, 3), dtype=np.uint8)).save(folder / "photo.jpg")
    for name, recipe in ("gpt", TINY_GPT), ("mlp", TINY_MLP):
        run_python(_nnjax(f"train {recipe} --out {{folder}}/{name}", folder), folder)


def _nnjax(arguments: str, folder: Path) -> list[str]:
    return ["-m", "nnjax", *(argument.format(folder=folder) for argument in arguments.split())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--torch-python", default=find_spec("torch") and sys.executable, help="one with transformers")
    options = parser.parse_args()
    print("Seconds\n\n| Command | First time | Again | transformers |\n" + "| --- " * 4 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        make_inputs(folder := Path(scratch))

        def seconds(arguments: list[str], cache: Path, python: str = sys.executable) -> str:
            shutil.rmtree(folder / "new", ignore_errors=True)
            return f"{run_python(arguments, cache, python).seconds:.1f}"

        for index, (name, (arguments, peer)) in enumerate(COMMANDS.items()):
            if any(part in name for part in options.names):
                cells = [seconds(_nnjax(arguments, folder), folder / str(index)) for _ in range(2)]
                if peer and options.torch_python:
                    cells.append(seconds(["-c", peer.format(folder=folder)], folder, options.torch_python))
                print("|", " | ".join([f"`{name}`", *cells, ""][:4]), "|", flush=True)


if __name__ == "__main__":
    main()
