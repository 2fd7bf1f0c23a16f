"""Tiny models that transformers has an equivalent of."""

import json

import numpy as np
import tokenizers
from tokenizers import decoders, normalizers

from nnjax.data.images import Preprocessing
from nnjax.data.tokenizer import CharTokenizer, SubwordTokenizer
from nnjax.inference import Loaded
from nnjax.ops import RopeScaling
from tests.helpers import gpt_config, normal, random_model, vit_config

_LLAMA = {"positions": "rope", "norm": "rms", "activation": "swiglu", "bias": False, "d_model": 16}
_VIT = {"positions": "learned", "class_token": True, "image_size": 4}
CONFIGS = {
    "gpt2": gpt_config(tied_head=True, activation="gelu_tanh"),
    "gpt2-unbiased": gpt_config(bias=False, norm_eps=0.01),
    "llama": gpt_config(
        **_LLAMA, num_kv_heads=1, rope_scaling=RopeScaling(factor=4, low_turns=0.3, original_length=7), rope_base=30
    ),
    "llama-biased": gpt_config(**_LLAMA | {"bias": True}, tied_head=True, rope_layout="half"),
    "llama-qkv": gpt_config(**_LLAMA, qkv_bias=True),
    "mistral": gpt_config(**_LLAMA, window=3),
    "qwen2": gpt_config(**_LLAMA, qkv_bias=True, window=4),
    "vit": vit_config(**_VIT),
    "vit-unbiased": vit_config(**_VIT, bias=False, activation="relu"),
}


def example(name):
    config = CONFIGS[name]
    if name == "qwen2":
        return Loaded(random_model(config), None)
    if config.kind == "gpt":
        return Loaded(random_model(config), CharTokenizer("\n abcdeé日😀", documents=True))
    return Loaded(random_model(config), Preprocessing((4, 4, 3), (0.4, 0.5, 0.6), (0.3, 0.2, 0.1), tuple("vwxyz")))


def inputs_for(config):
    if config.kind == "gpt":
        return np.random.default_rng(0).integers(config.vocab_size, size=(2, config.seq_len))
    return normal(2, *config.image_shape).astype(np.float32)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def sentence_pieces():
    """A tokenizer in the style of Llama 2's, where "." alone is "▁.", another token than after a word."""
    vocabulary = {token: index for index, token in enumerate(["▁", "a", "b", ".", "\n", "▁a", "▁."])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a"), ("▁", ".")]))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    backend.add_special_tokens(["<s>", "</s>", "<unk>"])
    return SubwordTokenizer(backend, end_token=8)
