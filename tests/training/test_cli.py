"""The commands, from a file on disk to text on the screen."""

import json
import os
import re
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import psutil
import pytest
from flax import nnx
from PIL import Image
from scipy import special
from typer.testing import CliRunner

import nnjax
from nnjax.cli import app
from nnjax.cli.display import printable, training_progress
from nnjax.cli.peaks import peak_flops
from nnjax.cli.plot import draw_curves, plot_runs
from nnjax.cli.summary import summary
from nnjax.config import load_recipe
from nnjax.models import abstract_model
from nnjax.sharding import Layout
from tests import oracles

TEXT = "[red]abc: " * 60
TINY = ["model.d_model=16", "model.num_heads=2", "model.d_ff=16", "model.num_layers=1", "train.batch_size=8"]


def nnjax_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def metrics_of(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def text_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    (folder / "text.txt").write_text(TEXT)
    settings = f"data.path={folder / 'text.txt'}", "model.seq_len=8", "train.steps=40", "train.eval_every=20"
    result = nnjax_command(
        "train",
        "shakespeare-cpu",
        *TINY,
        *settings,
        "model.dtype=float32",
        "train.tensorboard=true",
        "--out",
        folder / "run",
    )
    assert result.exit_code == 0, result.output
    return folder / "run", result.output


def test_training_says_what_runs_and_logs_it(text_run):
    run, output = text_run
    for line in r"device +\w+", r"attention +\w+", r"muon .*attention/query/kernel", r"adamw .*token_embedding":
        assert re.search(f"^{line}", output, re.MULTILINE)
    assert re.search(r"step 40/40  loss [\d.]+  [\d,]+ tokens/s  0:00:00 left  val_loss", output)
    metrics = metrics_of(run)
    assert [(line["step"], "val_loss" in line) for line in metrics] == [(s, s % 20 == 0) for s in (1, 10, 20, 30, 40)]
    assert metrics[-1]["loss"] < 0.1 < 2 < metrics[0]["loss"]
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["20", "40"]


def test_the_saved_model_has_the_logged_loss_on_the_whole_held_out_text(text_run):
    loaded = nnjax.load(text_run[0])
    model, tokens = jax.device_get(nnx.as_pure(loaded.model)), loaded.preprocessor.encode(TEXT[540:])
    logits = np.concatenate([oracles.gpt(model, tokens[None, :-1][:, at : at + 8])[0] for at in range(0, 59, 8)])
    expected = -special.log_softmax(logits, -1)[range(59), tokens[1:]].mean()
    assert metrics_of(text_run[0])[-1]["val_loss"] == pytest.approx(expected, abs=1e-3)


def test_generate_continues_the_text(text_run):
    result = nnjax_command("generate", text_run[0], "[re", "--max-new-tokens", 22, "--temperature", 0)
    assert result.output == TEXT[:25] + "\n"


def test_an_existing_run_is_never_overwritten(text_run):
    run, _ = text_run
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    for out in run, run / "run.json", run.parent:
        result = nnjax_command("train", "demo", "--out", out)
        assert (result.exit_code, "already exists" in result.stderr) == (1, True)
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_other_settings_or_data_are_refused_with_the_difference(text_run, tmp_path):
    run, _ = text_run
    result = nnjax_command(
        "train", run / "config.yaml", "train.seed=1", "model.d_ff=8", "train.log_every=3", "--out", run
    )
    differences = ["  model.d_ff: 16 in the run, 8 now", "  train.seed: 0 in the run, 1 now"]
    assert (result.exit_code, result.stderr.splitlines()[1:]) == (1, differences)
    (moved := tmp_path / "moved.txt").write_text(TEXT[::-1])
    assert "other data" in nnjax_command("train", run / "config.yaml", f"data.path={moved}", "--out", run).stderr

    moved.write_text(TEXT)
    before = metrics_of(run)
    assert nnjax_command("train", run / "config.yaml", f"data.path={moved}", "--out", run).exit_code == 0
    assert metrics_of(run) == before


def test_a_run_lends_its_weights_or_its_tokenizer(text_run, tmp_path):
    (text := tmp_path / "text.txt").write_text("abc: " * 60)
    (recipe := tmp_path / "recipe.yaml").write_text(json.dumps({"model": {"pretrained": str(text_run[0])}}))
    command = "train", recipe, f"data.path={text}", "train.steps=1", "train.batch_size=1", "--out", tmp_path / "run"
    assert "model.d_ff is 8, but" in nnjax_command(*command, "model.d_ff=8").stderr
    assert nnjax_command(*command).exit_code == 0
    assert "is finished" in nnjax_command(*command).stderr
    assert load_recipe(str(tmp_path / "run/config.yaml")).base.source == str(text_run[0])
    before, after = (nnjax.load(run).model.head.kernel[...] for run in (text_run[0], tmp_path / "run"))
    assert 0 < abs(before - after).max() < 0.01

    data = load_recipe("demo", [f"data.path={text}", f"data.tokenizer={text_run[0]}"]).load_data()
    assert data.tokenizer.characters == "".join(sorted(set(TEXT)))


def test_tensorboard_gets_the_metrics(text_run):
    events = min((text_run[0] / "tensorboard").iterdir())
    assert struct.pack("<f", metrics_of(text_run[0])[-1]["val_loss"]) in events.read_bytes()


def test_plot_draws_each_run(text_run, tmp_path):
    (other := tmp_path / "$\\x$").mkdir()
    (other / "metrics.jsonl").write_text('{"step": 1, "loss": 2}\n{"step": 2, "loss": null}\n{"step": 3, "lo')
    training, validation = draw_curves([text_run[0], other], "step").axes
    assert validation.lines[0].get_xydata().tolist() == [
        [line["step"], line["val_loss"]] for line in metrics_of(text_run[0]) if "val_loss" in line
    ]
    np.testing.assert_array_equal(training.lines[1].get_xydata(), [[1, 2], [2, np.nan]])
    plot_runs([text_run[0], other], tmp_path / "curves.png", "seconds")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="has no metrics"):
        draw_curves([tmp_path], "step")


def test_images_train_and_classify(tmp_path):
    random = np.random.default_rng(0)
    for index in range(12):
        name, colour = [("red", [200, 30, 30]), ("blue", [30, 30, 200])][index % 2]
        (tmp_path / "images" / name).mkdir(parents=True, exist_ok=True)
        pixels = colour + random.integers(-30, 30, (20 + index, 30 - index, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "images" / name / f"{index}.JPG")
    settings = f"data.path={tmp_path / 'images'}", "model.image_size=8", "train.steps=30", "optimizer.name=adam"
    options = "optimizer.learning_rate=0.02", "data.shift=1", "--out", tmp_path / "run"
    assert nnjax_command("train", "cifar10-vit", *TINY, *settings, *options).exit_code == 0
    assert metrics_of(tmp_path / "run")[-1]["val_accuracy"] == 1

    Image.new("RGBA", (50, 9), (200, 30, 30, 255)).save(image := tmp_path / "new.png")
    output = nnjax_command("classify", tmp_path / "run", image).output
    assert re.fullmatch(rf"{re.escape(str(image))}\n +[89]\d.\d%  red\n +[\d.]+%  blue\n", output)
    assert "gone.png does not exist" in nnjax_command("classify", tmp_path / "run", "gone.png").stderr
    assert "Use classify" in nnjax_command("generate", tmp_path / "run", "a").stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("dmeo", "neither a file nor a recipe. The recipes are cifar10-vit, demo"),
        ("demo train.stpes=3", "Did you mean train.steps?"),
        ("demo model.d_model=-4", "d_model is -4"),
        ("demo model.vocab_size=10", "model.vocab_size is 10, but the data needs"),
        ("demo model.num_layers=1000000000", "choose a smaller model or batch"),
        ("demo train.batch_size=1000000000", "choose a smaller model or batch"),
        ("demo data.flip=true", "are for images"),
        ("demo data.path=missing.txt", "'missing.txt', which does not exist"),
        ("demo data.path=empty.txt", "empty.txt is empty"),
        ("demo data.path=short.txt", "short.txt is too short"),
        ("demo data.path=latin.txt", "latin.txt is not UTF-8 text"),
        ("demo data.path=.", "latin.txt is not UTF-8 text"),
        ("demo data.path=*.jsonl", "'*.jsonl', which does not exist"),
        ("demo data.tokenizer=bpe", "Give both, as with data.vocab_size=4096"),
        ("demo train.accumulate=3", "must divide batch_size, 16"),
        ("mnist-vit data.path=short.txt", "is no .npz file"),
        ("mnist-vit data.path=.", "has no images in folders"),
        ("vit-b16", "Give your copy, or other images, as data.path"),
    ],
)
def test_a_mistake_gives_one_line_before_anything_compiles(tmp_path, monkeypatch, caplog, arguments, message):
    monkeypatch.chdir(tmp_path)
    for name, content in {"empty.txt": b"", "short.txt": b"To be", "latin.txt": b"caf\xe9 " * 99}.items():
        Path(name).write_bytes(content)
    with jax.log_compiles():
        result = nnjax_command("train", *arguments.split(), "--out", "run")
    assert result.exit_code == 1
    assert re.fullmatch(f"Error: .*{re.escape(message)}.*\n", result.stderr)
    assert not caplog.records
    assert not Path("run").exists()


def test_the_summary_says_when_fp8_is_unused(text_run):
    recipe = load_recipe(str(text_run[0] / "config.yaml"), ["model.fp8=true"])
    text = summary(recipe, abstract_model(recipe.model_config()), recipe.load_data(), Layout())
    assert re.search("^fp8 +unused: it needs", text, re.MULTILINE)


def test_remat_admits_a_batch_that_would_not_fit_without(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=2**30))
    monkeypatch.setattr(type(jax.local_devices()[0]), "memory_stats", lambda _: None)
    batch = f"train.batch_size={16384 * jax.device_count()}"
    command = "train", "demo", batch, "model.dtype=float32", "data.path=missing", "--out", tmp_path / "run"
    assert "set model.remat=true" in nnjax_command(*command).stderr
    assert "'missing', which does not exist" in nnjax_command(*command, "model.remat=true").stderr


def test_compiling_would_have_been_noticed(caplog):
    with jax.log_compiles():
        jax.jit(lambda x: x + 1)(1)
    assert caplog.records


@pytest.mark.parametrize(("prompt", "message"), [("", "prompt is empty"), ("abé", "no token for 'é'")])
def test_a_prompt_that_cannot_be_continued(text_run, prompt, message):
    result = nnjax_command("generate", text_run[0], prompt)
    assert (result.exit_code, message in result.stderr) == (1, True)


def test_info_needs_no_data_for_a_known_dataset():
    assert re.search(r"total +86,567,656 ", nnjax_command("info", "vit-b16").output)
    assert re.search(r"token embedding +4,160 ", nnjax_command("info", "shakespeare-cpu", "model.d_model=64").output)


def test_the_progress_bar_shows_loss_rate_utilisation_and_time_left(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    with training_progress(steps=111, per_step=500, unit="tokens", seconds_at_peak=0.2) as show:
        show({"step": 1, "seconds": 30, "loss": 4})
        show({"step": 11, "seconds": 35, "loss": 3})
    assert "step 11/111  loss 3.0000  1,000 tokens/s  40% MFU  0:00:50 left" in capsys.readouterr().out


def test_only_whole_known_devices_have_a_peak():
    kinds = "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "TPU v5 lite", "NVIDIA A100-SXM4-40GB MIG 1g.5gb", "cpu"
    assert list(map(peak_flops, kinds)) == [989e12, 756e12, 197e12, None, None]


@pytest.mark.slow
def test_a_second_command_compiles_nothing(text_run, tmp_path):
    command = [sys.executable, "-m", "nnjax", "generate", text_run[0], "abc", "--max-new-tokens", "3"]
    environment = {name: value for name, value in os.environ.items() if "_CACHE" not in name}
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_EXPLAIN_CACHE_MISSES": "1"}
    first, second = (subprocess.run(command, env=environment, capture_output=True, text=True, check=True) for _ in "12")
    assert first.stdout == second.stdout
    assert ["PERSISTENT COMPILATION CACHE MISS" in result.stderr for result in (first, second)] == [True, False]


def test_escape_codes_in_text_are_spelt_out():
    assert printable("a\x1b[2J\tb\n") == "a\\x1b[2J\tb\n"


@pytest.mark.parametrize(
    ("arguments", "output", "unneeded"),
    [
        ("--help", "generate", "jax|numpy"),
        pytest.param("plot tests/runs/format-1/gpt --out {}/curves.png", "Wrote", "jax", marks=pytest.mark.slow),
        pytest.param("info vit-b16", "total", "orbax", marks=pytest.mark.slow),
    ],
)
def test_a_command_imports_only_what_it_needs(tmp_path, arguments, output, unneeded):
    command = [sys.executable, "-X", "importtime", "-m", "nnjax", *arguments.format(tmp_path).split()]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=Path(nnjax.__file__).parents[1])
    assert output in result.stdout
    assert not re.search(rf"\| +({unneeded})\b", result.stderr)
