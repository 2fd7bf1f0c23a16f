"""Starting from a model, and scoring one."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image
from safetensors.numpy import load_file, save_file
from scipy import special
from typer.testing import CliRunner

import nnjax
from nnjax.cli import app
from nnjax.finetuning import describe, start_from
from tests import oracles
from tests.helpers import assert_close, jit
from tests.pretrained.examples import example


def test_a_shorter_context_keeps_the_logits_and_other_changes_are_refused(tmp_path):
    (old := example("gpt2")).export(tmp_path)
    (config, tokenizer), tokens = describe(tmp_path), np.array([[1, 2, 3, 4]])
    model = start_from(tmp_path, dataclasses.replace(config, seq_len=4, dropout=0.1), tokenizer)
    assert_close(jit(lambda model: model(tokens))(model), oracles.gpt(nnx.as_pure(old.model), tokens))
    for change, message in ({"seq_len": 9}, "has learned 8 positions"), ({"activation": "relu"}, "model.activation is"):
        with pytest.raises(ValueError, match=message):
            start_from(tmp_path, dataclasses.replace(config, **change), tokenizer)


def test_other_classes_get_a_new_head_even_if_there_was_none(tmp_path):
    (old := example("vit")).export(tmp_path)
    config, preprocessing = describe(tmp_path)
    renamed = dataclasses.replace(preprocessing, classes=tuple("abcde"))
    same, new = (start_from(tmp_path, config, each) for each in (preprocessing, renamed))
    assert (same.head.kernel[...] == old.model.head.kernel[...]).all()
    assert abs(new.head.kernel[...]).max() < 0.1

    stored = load_file(tmp_path / "model.safetensors")
    stored = {name.removeprefix("vit.").replace("classifier", "pooler.dense"): x.copy() for name, x in stored.items()}
    save_file(stored, tmp_path / "model.safetensors")
    jax.tree.map(np.testing.assert_array_equal, start_from(tmp_path, config, renamed), new)
    jax.tree.map(np.testing.assert_array_equal, same.encoder, new.encoder)
    with pytest.raises(ValueError, match=r"lacks the tensor classifier\."):
        nnjax.load(tmp_path)


def test_perplexity_scores_each_token_but_the_first_once(tmp_path):
    (loaded := example("gpt2")).export(tmp_path / "model")
    (tmp_path / "text.txt").write_text(text := "a bad deed\nbec", encoding="utf-8")
    tokens, losses = loaded.tokenizer.encode(text), []
    for start in range(0, len(tokens) - 1, 6):
        window = tokens[start : start + 7]
        logits = oracles.gpt(nnx.as_pure(loaded.model), window[None, :-1])[0]
        losses += [-row[token] for row, token in zip(special.log_softmax(logits, -1), window[1:], strict=True)]
    result = CliRunner().invoke(app, ["evaluate", str(tmp_path / "model"), str(tmp_path / "text.txt"), "--seq-len=6"])
    assert result.stdout.split()[::2] == ["loss", "perplexity"]
    assert_close(list(map(float, result.stdout.split()[1::2])), [np.mean(losses), np.exp(np.mean(losses))], 1e-4)


def test_accuracy_matches_classes_by_name_or_number(tmp_path):
    loaded, pixels = example("vit"), np.random.default_rng(0).integers(256, size=(35, 4, 4, 3), dtype=np.uint8)
    logits, labels = (
        oracles.vit(nnx.as_pure(loaded.model), loaded.preprocessing.normalize(pixels)),
        np.arange(35) % 4 + 1,
    )
    for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        (folder := tmp_path / "images" / "v1xyz"[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{index}.png")
    loss = -special.log_softmax(logits, -1)[np.arange(35), labels].mean()
    expected = {"loss": loss, "accuracy": (logits.argmax(-1) == labels).mean()}
    assert nnjax.evaluate(loaded, tmp_path / "images") == pytest.approx(expected, abs=1e-5)
    folder.rename(tmp_path / "images" / "cat")
    with pytest.raises(ValueError, match=r"has the classes \['cat'\]"):
        nnjax.evaluate(loaded, tmp_path / "images")
