"""Reading and writing transformers' folders. tests/parity holds both to transformers itself."""

import json
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import nnjax
from nnjax.inference import Loaded
from tests.helpers import assert_close, gpt_config, jit, mlp_config, random_model, vit_config
from tests.pretrained.examples import edit_json, example, inputs_for


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in "gpt2", "llama", "qwen2", "vit":
        example(name).export(root / name)
    return root


@pytest.fixture
def copy(folders, tmp_path):
    return lambda name: shutil.copytree(folders / name, tmp_path / name)


def assert_same_weights(folder, other):
    jax.tree.map(np.testing.assert_array_equal, nnjax.load(folder).model, nnjax.load(other).model)


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen2", "vit"])
def test_an_exported_model_loads_as_it_was(folders, name):
    old, new = example(name), nnjax.load(str(folders / name))
    logits = jit(lambda model: model(inputs_for(model.config)))
    assert_close(logits(new.model), logits(old.model))
    if name == "vit":
        assert new.preprocessor == old.preprocessor
    elif old.preprocessor:
        assert new.tokenizer.encode("é 😀\na").tolist() == old.tokenizer.encode("é 😀\na").tolist()
        assert new.end_tokens == (new.tokenizer.end_token,) == (10,)


def test_shards_without_a_prefix_and_with_buffers(folders, copy):
    folder = copy("gpt2")
    stored = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    stored = {name.removeprefix("transformer."): array for name, array in stored.items()}
    stored |= {"h.0.attn.bias": np.ones((1, 1, 8, 8), bool), "lm_head.weight": stored["wte.weight"].copy()}
    places = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(stored)}
    for shard in set(places.values()):
        save_file({name: stored[name] for name in stored if places[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}), encoding="utf-8-sig")
    assert_same_weights(folder, folders / "gpt2")

    (folder / "model-1.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"lacks model-1\.safetensors"):
        nnjax.load(folder)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"wte.weight": "../x.safetensors"}}')
    with pytest.raises(ValueError, match="outside its folder"):
        nnjax.load(folder)


def test_an_index_left_from_an_earlier_save_is_ignored(folders, copy):
    folder = copy("gpt2")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"wte.weight": "gone.safetensors"}}')
    assert_same_weights(folder, folders / "gpt2")


def test_tokens_that_only_the_tokenizers_config_lists(copy):
    path = copy("gpt2") / "tokenizer_config.json"
    edit_json(path, added_tokens_decoder={"11": {"content": "<pad>", "special": True}})
    assert nnjax.load(path.parent).tokenizer.encode("a<pad>").tolist() == [2, 11]
    edit_json(path, added_tokens_decoder={"12": {"content": "<pad>"}})
    with pytest.raises(ValueError, match="gives '<pad>' the id 12"):
        nnjax.load(path.parent)


def test_an_end_token_that_the_tokenizer_lacks_ends_no_document(copy):
    folder = copy("gpt2")
    edit_json(folder / "tokenizer_config.json", eos_token=None)
    (folder / "generation_config.json").write_text('{"eos_token_id": 50256}')
    assert nnjax.load(folder).tokenizer.end_token is None


@pytest.mark.slow
def test_bfloat16_in_memory_and_on_disk(folders, tmp_path):
    half = nnjax.load(folders / "llama", jnp.bfloat16)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(half.model)} == {half.model.config.dtype} == {"bfloat16"}
    assert len(half.generate("a", 3, end_tokens=(), temperature=0)) == 1
    half.export(tmp_path)
    restored = nnjax.load(tmp_path).model.head.kernel.get_value()
    assert (restored.dtype, (restored == half.model.head.kernel.get_value()).all()) == (np.float32, True)
    with pytest.raises(ValueError, match="dtype is 'int8'"):
        nnjax.load(tmp_path, "int8")


UP = "transformer.h.1.mlp.c_fc.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored.pop(UP), f"lacks the tensor {UP}"),
        (lambda stored: stored.update({"score.weight": stored[UP]}), "has the tensor score.weight"),
        (lambda stored: stored.update({UP: stored[UP].T.copy()}), rf"{UP} has shape \[12, 8\], but .* \[8, 12\]"),
        (lambda stored: stored.update({UP: stored[UP].astype(np.int8)}), f"{UP} is I8"),
        (lambda stored: stored.update({"lm_head.weight": -stored["transformer.wte.weight"]}), "lm_head.weight differs"),
    ],
)
def test_a_wrong_tensor_is_named(copy, change, message):
    path = copy("gpt2") / "model.safetensors"
    change(stored := {name: array.copy() for name, array in load_file(path).items()})
    save_file(stored, path)
    with pytest.raises(ValueError, match=message):
        nnjax.load(path.parent)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("gpt2/config", {"model_type": "bert"}, "model_type is 'bert'"),
        ("gpt2/config", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx is True"),
        ("gpt2/config", {"activation_function": "mish"}, "activation_function is 'mish'"),
        ("gpt2/config", {"quantization_config": {"bits": 4}}, "quantization_config is"),
        ("gpt2/config", {"n_embd": "8"}, r"In config\.json"),
        ("llama/config", {"rope_scaling": {"type": "yarn", "factor": 2}}, "rope_type is 'yarn'"),
        ("llama/config", {"rope_scaling": {"rope_type": "llama3"}}, "lacks 'factor'"),
        ("llama/config", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama/config", {"head_dim": 32}, "head_dim is 32"),
        ("llama/config", {"attention_bias": True}, "attention_bias and mlp_bias"),
        ("qwen2/config", {"max_window_layers": 1}, "max_window_layers"),
        ("vit/config", {"problem_type": "multi_label_classification"}, "problem_type is"),
        ("vit/preprocessor_config", {"size": {"shortest_edge": 6}}, "size is"),
        ("vit/preprocessor_config", {"do_center_crop": True, "do_resize": False}, "do_resize is False"),
    ],
)
def test_a_setting_that_is_not_implemented_is_named(copy, file, changes, message):
    name, file = file.split("/")
    edit_json((folder := copy(name)) / f"{file}.json", **changes)
    with pytest.raises(ValueError, match=message):
        nnjax.load(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "never loads pickle"),
        (lambda folder: (folder / "model.safetensors").write_text("version 1"), "model.safetensors .* is damaged"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json .* is not valid JSON"),
        (lambda folder: (folder / "config.json").unlink(), "is not a run or a model"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "without a tokenizer.json"),
        (shutil.rmtree, "There is no folder"),
    ],
)
def test_a_damaged_folder_is_explained(copy, damage, message):
    damage(folder := copy("gpt2"))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        nnjax.load(folder).generate("a")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (gpt_config(), "head_bias=True"),
        (gpt_config(positions="alibi", num_kv_heads=1), "num_kv_heads=1 .*positions='alibi'"),
        (gpt_config(positions="rope", activation="swiglu"), "norm='layer'"),
        (gpt_config(positions="rope", activation="swiglu", norm="rms", window=2), " bias=True"),
        (vit_config(positions="learned"), "class_token=False"),
        (mlp_config(), "kind is 'mlp'"),
    ],
)
def test_export_names_what_has_no_equivalent_and_writes_nothing(tmp_path, config, message):
    with pytest.raises(ValueError, match=message):
        Loaded(random_model(config), None).export(tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_export_overwrites_nothing(folders):
    with pytest.raises(FileExistsError, match="never overwritten"):
        example("gpt2").export(folders / "llama")


def test_export_fills_an_empty_working_folder(folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example("gpt2").export(".")
    assert sorted(os.listdir()) == sorted(os.listdir(folders / "gpt2"))
