"""Every release must open the runs in tests/runs and get the same results. Add runs there; never remake one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import nnjax
from nnjax.checkpoint import Run
from nnjax.cli.training import run_training
from nnjax.metrics import read_metrics
from tests.helpers import assert_close, jit

RUNS = Path(__file__).parents[1] / "runs" / "format-1"


def test_stored_gpt():
    loaded = nnjax.load(RUNS / "gpt")
    assert loaded.generate(["one", "two th"], max_new_tokens=12, temperature=0) == [" two three. ", "ree. one two"]
    logits = jit(lambda model: model(np.array([[5, 4, 2, 0, 7, 8, 5]]))[0, -1])(loaded.model)
    assert_close(logits, [11.9188, 2.6474, 1.8956, -7.1732, 2.1166, -3.7596, -9.2420, -4.8979, -1.5684], 1e-4)


def test_stored_vit_with_batch_norm():
    loaded, pixels = nnjax.load(RUNS / "vit"), np.full((5, 7, 3), [130, 20, 110], np.uint8)
    for images in pixels, pixels[None] / 255, [Image.fromarray(pixels)]:
        assert loaded.classify(images, top_k=1) == [[("red", pytest.approx(0.69546, abs=1e-4))]]


def test_a_stored_run_resumes_where_it_stopped(tmp_path):
    run = shutil.copytree(RUNS / "stopped", tmp_path / "run")
    run_training(str(run / "config.yaml"), [f"data.path={run / 'documents.jsonl'}"], run)
    metrics = read_metrics(run / "metrics.jsonl")
    assert [line["step"] for line in metrics] == [1, 2, 4, 6, 8, 10]
    assert_close([line["loss"] for line in metrics[3:]], [5.03956, 4.78847, 4.49605], 1e-4)
    model, tokenizer = Run(run).load(best=True)
    assert (tokenizer.decode(tokenizer.encode("one três")), len(tokenizer)) == ("one três", model.config.vocab_size)


def edit(run, version=1, **model):
    description = json.loads((run / "run.json").read_text())
    description["format"], description["model"] = version, description["model"] | model
    (run / "run.json").write_text(json.dumps(description))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: (run / "run.json").unlink(), "is not a run"),
        (lambda run: (run / "run.json").write_text("{"), "run.json is damaged"),
        (lambda run: edit(run, version=2), "has format 2, but this nnjax reads up to 1"),
        (lambda run: edit(run, bias=True), r"lacks .*\.bias"),
        (lambda run: edit(run, tied_head=True), "has no place for head.kernel"),
        (lambda run: edit(run, vocab_size=10), r"head.kernel has shape \[8, 9\]"),
        (lambda run: shutil.rmtree(run / "checkpoints"), "has no checkpoint"),
        (lambda run: (run / "checkpoints/100/model/_METADATA").write_text("{"), "Checkpoint 100 of .* is damaged"),
    ],
)
def test_damage_is_named(tmp_path, damage, message):
    damage(run := shutil.copytree(RUNS / "gpt", tmp_path / "run"))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        nnjax.load(run)
