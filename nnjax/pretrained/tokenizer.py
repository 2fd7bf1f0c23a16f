"""Tokenizers, end tokens and chat templates, as transformers stores them."""

import dataclasses
import json
from typing import Any

from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers, pre_tokenizers

from nnjax.data.tokenizer import END_OF_TEXT, CharTokenizer, SubwordTokenizer, Tokenizer
from nnjax.pretrained.files import Files

_SPECIAL_TOKENS = "bos_token", "eos_token", "unk_token", "pad_token"


def read_tokenizer(files: Files) -> SubwordTokenizer | None:
    if (definition := files.text("tokenizer.json")) is None:
        return None
    settings = files.json("tokenizer_config.json")
    template = files.text("chat_template.jinja") or settings.get("chat_template")
    if isinstance(template, list):
        template = next((each["template"] for each in template if each["name"] == "default"), None)
    special = {name: _content(settings[name]) for name in _SPECIAL_TOKENS if settings.get(name)}
    ends = (files.json("config.json") | files.json("generation_config.json")).get("eos_token_id")
    ends = [] if ends is None else ends if isinstance(ends, list) else [ends]
    tokenizer = SubwordTokenizer.from_json(definition, chat_template=template, special_tokens=special, stop_tokens=ends)
    end_token = tokenizer.backend.token_to_id(special["eos_token"]) if "eos_token" in special else None
    return dataclasses.replace(tokenizer, end_token=next(iter(ends), None) if end_token is None else end_token)


def _content(token: str | dict[str, Any]) -> str:
    return token["content"] if isinstance(token, dict) else token


def is_qwens(tokenizer: Tokenizer) -> bool:
    """Whether it is Qwen2's, the one among these families that normalises to NFC."""
    return isinstance(tokenizer, SubwordTokenizer) and isinstance(tokenizer.backend.normalizer, normalizers.NFC)


def write_tokenizer(tokenizer: Tokenizer) -> dict[str, Any]:
    """The content of each file."""
    subwords = tokenizer if isinstance(tokenizer, SubwordTokenizer) else _as_subwords(tokenizer)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    if subwords.end_token is not None:
        settings["eos_token"] = settings["pad_token"] = subwords.backend.id_to_token(subwords.end_token)
    settings |= subwords.special_tokens or {}
    if subwords.chat_template is not None:
        settings["chat_template"] = subwords.chat_template
    return {"tokenizer.json": json.loads(subwords.backend.to_str()), "tokenizer_config.json": settings}


def _as_subwords(tokenizer: Tokenizer) -> SubwordTokenizer:
    """Characters or bytes, as a BPE without merges."""
    tokens = tokenizer.characters if isinstance(tokenizer, CharTokenizer) else _byte_letters()
    backend = Backend(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    if isinstance(tokenizer, CharTokenizer):
        backend.decoder = decoders.Fuse()
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
    if tokenizer.end_token is not None:
        backend.add_special_tokens([END_OF_TEXT])
    return SubwordTokenizer(backend, tokenizer.end_token)


def _byte_letters() -> str:
    """A byte-level BPE spells each printable byte as itself, and the others in order from U+0100."""
    letters, others = set(pre_tokenizers.ByteLevel.alphabet()), map(chr, range(256, 512))
    return "".join(chr(byte) if chr(byte) in letters else next(others) for byte in range(256))
