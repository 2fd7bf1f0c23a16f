"""The examples of the README and the docs run, and their links and lists are complete."""

import gzip
import importlib
import json
import re
import shlex
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from benchmarks import chart
from nnjax.cli import app
from nnjax.config import RECIPES
from nnjax.data import datasets
from nnjax.data.tokenizer import SubwordTokenizer
from nnjax.inference import Loaded
from tests.helpers import gpt_config, random_model
from tests.pretrained.examples import example

ROOT = Path(__file__).parents[1]
PAGES = {str(path.relative_to(ROOT)): path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
TEXT = "ROMEO: What is a pytree? The capital of France is Paris.\n" * 200


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)


def commands(page):
    """Each line of the shell blocks as words, without the environment variables before them."""
    lines = (re.sub(r"^(\w+=\S+ +)*", "", line) for block in blocks(page, "sh") for line in block.splitlines())
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def slow_pages(has):
    return [pytest.param(page, marks=pytest.mark.slow) for page in sorted(PAGES) if has(page)]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """The files that the pages name. A folder comes before a hub name, so tiny models stand in for the hub's."""
    folder = tmp_path_factory.mktemp("stand-ins")
    for name in "notes.txt", "shakespeare/input.txt", "corpus/a.jsonl.gz":
        (folder / name).parent.mkdir(exist_ok=True)
        documents = gzip.compress("\n".join([json.dumps({"text": TEXT})] * 3).encode())
        (folder / name).write_bytes(documents if name.endswith(".gz") else TEXT.encode())
    for index, name in enumerate(["cat.jpg", "seven.png", *(f"photos/{n % 2}/{n}.png" for n in range(6))]):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((9, 9), 30 * index, np.uint8)).save(folder / name)
    shutil.copytree(folder / "photos", folder / "mnist")

    tokenizer = SubwordTokenizer.fit([TEXT], 260)
    tokenizer = SubwordTokenizer(tokenizer.backend, tokenizer.end_token, "{{ messages[-1].content }}")
    gpt = Loaded(random_model(gpt_config(vocab_size=260, seq_len=512, num_layers=1, tied_head=True)), tokenizer)
    gpt.export(folder / "openai-community/gpt2")
    gpt.export(folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    example("vit").export(folder / "google/vit-base-patch16-224")
    shutil.copytree(ROOT / "tests/runs", folder / "tests/runs")
    return folder


@pytest.fixture
def _among_stand_ins(stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "page"))
    monkeypatch.setattr(datasets, "download", lambda name, *_: Path(name))


def test_the_readmes_loop_learns():
    exec("\n".join(blocks("README.md", "python")), names := {})
    assert names["loss"] < 0.1


@pytest.mark.usefixtures("_among_stand_ins")
@pytest.mark.parametrize("page", slow_pages(lambda page: blocks(page, "python") and page != "README.md"))
def test_python(page):
    exec("\n".join(blocks(page, "python")), {})


@pytest.mark.usefixtures("_among_stand_ins")
@pytest.mark.parametrize(
    "page", slow_pages(lambda page: blocks(page, "yaml") or ["nnjax"] in [c[:1] for c in commands(page)])
)
def test_the_command_line(page):
    lines = [words[1:] for words in commands(page) if words[0] == "nnjax"]
    for index, recipe in enumerate(blocks(page, "yaml")):
        Path(f"{index}.yaml").write_text(recipe)
        lines.append(["train", f"{index}.yaml"])
    for words in lines:
        assert not any(word.startswith(("/", "~")) for word in words), "It would leave the test's folder."
        if words[0] == "train":
            words += ["train.steps=2", "train.batch_size=1"]
            if not words[1].startswith("finetune"):
                words += ["model.num_layers=1", "model.d_model=24", "model.num_heads=2", "model.d_ff=24"]
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code == 0, (words, result.output)


@pytest.mark.parametrize("page", sorted(PAGES))
def test_other_commands_exist(page):
    """These run the tests themselves or need a GPU, so they are only looked up."""
    assert set(re.findall(r"^```(\w+)", PAGES[page], re.MULTILINE)) <= {"python", "sh", "yaml", "text"}
    for program, *arguments in commands(page):
        assert program in ("nnjax", "make", "python")
        if program == "make":
            subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True)
    for module in re.findall(r"python -m ([\w.]+)", PAGES[page]):
        assert find_spec(module), module


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", PAGES[page]):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings], target


def test_every_page_recipe_and_public_name_is_listed():
    assert [page for page in PAGES if f"]({page})" not in PAGES["README.md"]] == ["README.md"]
    assert not [path for path in RECIPES.glob("*.yaml") if f"`{path.stem}`" not in PAGES["docs/recipes.md"]]
    for section in re.split(r"^## ", PAGES["docs/api.md"], flags=re.MULTILINE)[1:]:
        module = importlib.import_module(re.search(r"`([\w.]+)`", section)[1])
        assert not [name for name in module.__all__ if f"`{name}`" not in section], module


def test_the_readme_repeats_the_benchmarks_figures():
    assert chart.table(list(chart.results())) + "\n" in PAGES["README.md"], "Run python -m benchmarks.chart."
