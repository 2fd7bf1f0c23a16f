"""Starting from a model, and scoring one."""

import dataclasses
import shutil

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
from nnjax.config import load_recipe
from nnjax.finetuning import describe, start_from
from tests import oracles
from tests.helpers import assert_close, jit
from tests.pretrained.examples import CONFIGS, edit_json, example, inputs_for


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


def test_the_same_classes_in_another_order_keep_their_logits(tmp_path):
    (old := example("vit")).export(tmp_path)
    config, preprocessing = describe(tmp_path)
    model = start_from(tmp_path, config, dataclasses.replace(preprocessing, classes=tuple("xvzwy")))
    images = inputs_for(config)
    expected = oracles.vit(nnx.as_pure(old.model), images)[:, [2, 0, 4, 1, 3]]
    assert_close(jit(lambda model: model(images))(model), expected)


def test_a_token_that_the_model_lacks_matters_only_in_the_text(tmp_path):
    example("gpt2").export(model := tmp_path / "model")
    edit_json(model / "tokenizer_config.json", added_tokens_decoder={"11": {"content": "ccc", "special": True}})
    (text := tmp_path / "text.txt").write_text("a bad deed " * 20)
    recipe = load_recipe("finetune-text", [f"model.pretrained={model}", f"data.path={text}", "model.seq_len=8"])
    assert recipe.model_config(len(recipe.load_data().tokenizer)).vocab_size == 11
    text.write_text("a bad ccc " * 20)
    for use in recipe.load_data, lambda: nnjax.evaluate(nnjax.load(model), text):
        with pytest.raises(ValueError, match=r"token 11 \('ccc'\).*end at 10"):
            use()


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


def finetune(recipe, name, tmp_path, *settings):
    example(name).export(tmp_path / "base")
    arguments = f"model.pretrained={tmp_path / 'base'}", "train.steps=40", "optimizer.learning_rate=0.02", *settings
    result = CliRunner().invoke(app, ["train", recipe, *arguments, "--out", str(tmp_path / "run")])
    assert result.exit_code == 0, result.output
    shutil.rmtree(tmp_path / "base")
    assert CliRunner().invoke(app, ["export", str(tmp_path / "run"), str(tmp_path / "new"), "--best"]).exit_code == 0
    return nnjax.load(tmp_path / "new")


@pytest.mark.slow
def test_the_text_recipe_learns_and_keeps_the_models_settings(tmp_path):
    (tmp_path / "text.txt").write_text("abcde " * 100)
    tuned = finetune("finetune-text", "llama", tmp_path, f"data.path={tmp_path / 'text.txt'}", "model.seq_len=8")
    assert tuned.generate("ab", 10, temperature=0) == ["cde abcde "]
    assert (tuned.model.config.rope_scaling, tuned.end_tokens) == (CONFIGS["llama"].rope_scaling, (10,))


@pytest.mark.slow
def test_the_image_recipe_learns_new_classes(tmp_path):
    labels = np.arange(40) % 2
    images = np.random.default_rng(0).integers(50, size=(40, 6, 6, 3)) + 200 * labels[:, None, None, None]
    np.savez(tmp_path / "images.npz", images=images, labels=np.array(["dark", "light"])[labels])
    tuned = finetune("finetune-images", "vit", tmp_path, f"data.path={tmp_path / 'images.npz'}")
    assert tuned.preprocessing == dataclasses.replace(example("vit").preprocessing, classes=("dark", "light"))
    assert nnjax.evaluate(tuned, tmp_path / "images.npz")["accuracy"] == 1
