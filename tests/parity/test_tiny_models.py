"""Each family's settings, read and written, against transformers on random weights."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import normalizers

import nnjax
from nnjax.data.tokenizer import ByteTokenizer, SubwordTokenizer
from nnjax.generation import generate
from nnjax.generation.text import render_chat
from nnjax.inference import Loaded
from nnjax.pretrained.tokenizer import is_qwens
from tests.helpers import assert_close, gpt_config, jit, random_model
from tests.pretrained.examples import CONFIGS, edit_json, example, inputs_for, sentence_pieces

SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2}
TEXT = {**SIZES, "vocab_size": 50, "max_position_embeddings": 40, "bos_token_id": None, "eos_token_id": None}
LLAMA = {**TEXT, "intermediate_size": 24, "num_key_value_heads": 2}
VIT = {**SIZES, "intermediate_size": 24, "patch_size": 2, "num_labels": 3}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 32}
SETTINGS = [
    ("gpt2", TEXT),
    ("gpt2", TEXT | {"tie_word_embeddings": False, "n_inner": 20, "activation_function": "gelu"}),
    ("llama", LLAMA | {"rms_norm_eps": 0.1}),
    ("llama", LLAMA | {"rope_parameters": LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}),
    ("llama", LLAMA | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    ("mistral", LLAMA | {"sliding_window": 5}),
    ("mistral", LLAMA | {"sliding_window": None}),
    ("qwen2", LLAMA | {"sliding_window": 5}),
    ("qwen2", LLAMA | {"sliding_window": 5, "use_sliding_window": True, "max_window_layers": 0}),
    ("vit", VIT | {"image_size": 6}),
    ("vit", VIT | {"image_size": [4, 6], "num_channels": 1, "qkv_bias": False, "hidden_act": "quick_gelu"}),
]


def auto_class(images):
    return transformers.AutoModelForImageClassification if images else transformers.AutoModelForCausalLM


def assert_same_logits(ours, theirs):
    inputs = inputs_for(ours.config)
    with torch.no_grad():
        expected = theirs(torch.tensor(inputs if inputs.ndim == 2 else inputs.transpose(0, 3, 1, 2))).logits
    assert_close(jit(lambda model: model(inputs))(ours), expected.numpy(), 2e-5)


@pytest.mark.parametrize(("model_type", "settings"), SETTINGS)
def test_reading(tmp_path, model_type, settings):
    torch.manual_seed(0)
    theirs = auto_class(model_type == "vit").from_config(transformers.AutoConfig.for_model(model_type, **settings))
    for parameter in theirs.eval().parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    theirs.save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    ours = nnjax.load(tmp_path).model
    assert_same_logits(ours, theirs)
    if model_type != "vit":
        expected = theirs.generate(torch.tensor([[3, 1, 4]]), max_new_tokens=20, repetition_penalty=1.5)
        assert generate(ours, [[3, 1, 4]], 20, temperature=0, repetition_penalty=1.5) == expected[:, 3:].tolist()


@pytest.mark.parametrize("name", CONFIGS)
def test_writing(tmp_path, name):
    ours = example(name)
    ours.export(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == name.partition("-")[0]
    theirs, report = auto_class("vit" in name).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_same_logits(ours.model, theirs)
    if "vit" in name:
        image = Image.fromarray(np.random.default_rng(0).integers(256, size=(8, 16, 3), dtype=np.uint8))
        pixels = transformers.ViTImageProcessorPil.from_pretrained(tmp_path)(image, return_tensors="np").pixel_values
        assert_close(ours.preprocessing.normalize(ours.preprocessing.pixels(image)[None]), pixels.transpose(0, 2, 3, 1))
        assert tuple(theirs.config.id2label.values()) == ours.preprocessing.classes
    elif ours.preprocessor:
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
        assert tokenizer("é 😀\na").input_ids == ours.tokenizer.encode("é 😀\na").tolist()
        assert tokenizer.eos_token_id == theirs.generation_config.eos_token_id == 10
        assert (tokenizer.model_max_length, theirs.generation_config.bos_token_id) == (8, 10)


def test_writing_bytes(tmp_path):
    Loaded(random_model(gpt_config(vocab_size=257, tied_head=True)), ByteTokenizer()).export(tmp_path)
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(tmp_path), " é <0x41>😀\n"
    assert (tokenizer(text).input_ids, tokenizer.decode(list(text.encode()))) == (list(text.encode()), text)


@pytest.mark.parametrize(
    ("settings", "older"),
    [
        ({}, {"bos_token": {"content": "<s>"}, "eos_token": "<unk>"}),
        ({"added_tokens_decoder": {}}, {"eos_token": "<unk>"}),
        ({"tokenizer_class": "LlamaTokenizerFast"}, {}),
        ({"sep_token": "<unk>"}, {}),
    ],
)
def test_a_template_gets_the_tokens_wherever_they_are_named(tmp_path, settings, older):
    Loaded(example("llama").model, sentence_pieces()).export(tmp_path)
    template = (
        "{{ bos_token }}{% generation %}{{ messages[0].content }}{{ sep_token }}{% endgeneration %}{{ eos_token }}"
    )
    edit_json(tmp_path / "tokenizer_config.json", chat_template=template, **settings)
    (tmp_path / "special_tokens_map.json").write_text(json.dumps(older))
    messages = [{"role": "user", "content": "a"}]
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(messages, tokenize=False)
    assert render_chat(nnjax.load(tmp_path).tokenizer, messages) == expected


def test_only_qwens_tokenizer_is_taken_for_it():
    assert is_qwens(SubwordTokenizer(transformers.Qwen2Tokenizer().backend_tokenizer))
    other = transformers.GPT2Tokenizer().backend_tokenizer
    other.normalizer = normalizers.NFC()
    assert not is_qwens(SubwordTokenizer(other))


def test_the_original_length_at_the_top_of_a_config(tmp_path):
    example("llama").export(tmp_path)
    edit_json(tmp_path / "config.json", original_max_position_embeddings=3)
    assert_same_logits(nnjax.load(tmp_path).model, auto_class(images=False).from_pretrained(tmp_path))
