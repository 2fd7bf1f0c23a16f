"""Tokenizers, end tokens and chat templates, as transformers stores them."""

import dataclasses
import json
from typing import Any

from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers
from tokenizers import Tokenizer as Backend

from nnjax.data.tokenizer import END_OF_TEXT, CharTokenizer, SubwordTokenizer, Tokenizer
from nnjax.pretrained.files import Files

_SPECIAL_TOKENS = "bos_token", "eos_token", "unk_token", "pad_token"
_DEFAULTS = {  # of transformers' tokenizer classes
    "gpt2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT),
    "llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "qwen2": dict.fromkeys(("eos_token", "unk_token", "pad_token"), END_OF_TEXT),
}


def read_tokenizer(files: Files) -> SubwordTokenizer | None:
    if (definition := files.text("tokenizer.json")) is None:
        return None
    config, settings = files.json("config.json"), files.json("tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # Then the older file counts, as in transformers.
        settings |= files.json("special_tokens_map.json")
    template = files.text("chat_template.jinja") or settings.get("chat_template")
    if isinstance(template, list):
        template = next((each["template"] for each in template if each["name"] == "default"), None)
    special = _special_tokens(settings, config.get("model_type"), template or "")
    ends = (config | files.json("generation_config.json")).get("eos_token_id")
    ends = [] if ends is None else ends if isinstance(ends, list) else [ends]
    tokenizer = SubwordTokenizer.from_json(definition, chat_template=template, special_tokens=special, stop_tokens=ends)
    _add_tokens(tokenizer.backend, settings.get("added_tokens_decoder") or {}, files.name)
    named = tokenizer.backend.token_to_id(special["eos_token"]) if "eos_token" in special else None
    known = (token for token in (named, *ends) if token is not None and 0 <= token < len(tokenizer))
    return dataclasses.replace(tokenizer, end_token=next(known, None))


def _special_tokens(settings: dict[str, Any], model_type: str | None, template: str) -> dict[str, str]:
    """The usual four if they are stated, and any that the template names."""
    kind = str(settings.get("tokenizer_class") or model_type).lower().partition("tokenizer")[0]
    return {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in (_DEFAULTS.get(kind, {}) | settings).items()
        if name.endswith("_token") and token and isinstance(token, str | dict)
        if name in template or (name in _SPECIAL_TOKENS and name in settings)
    }


def _add_tokens(backend: Backend, listed: dict[str, Any], source: str) -> None:
    """Those that tokenizer_config.json lists and tokenizer.json lacks."""
    for number, token in sorted(listed.items(), key=lambda item: int(item[0])):
        if backend.token_to_id(token["content"]) is None:
            backend.add_tokens([AddedToken(**token)])
            if backend.token_to_id(token["content"]) != int(number):
                raise ValueError(
                    f"In tokenizer_config.json of {source}, added_tokens_decoder gives {token['content']!r} the id "
                    f"{number}, which is not the next free one of tokenizer.json."
                )


def is_qwens(tokenizer: Tokenizer) -> bool:
    """Whether it is Qwen2's, which normalises to NFC and splits off each digit."""
    if not isinstance(tokenizer, SubwordTokenizer) or not isinstance(tokenizer.backend.normalizer, normalizers.NFC):
        return False
    splitter = tokenizer.backend.pre_tokenizer
    return splitter is not None and [word for word, _ in splitter.pre_tokenize_str("(a12")] == ["(a", "1", "2"]


def write_tokenizer(tokenizer: Tokenizer, seq_len: int) -> dict[str, Any]:
    """The content of each file."""
    subwords = tokenizer if isinstance(tokenizer, SubwordTokenizer) else _as_subwords(tokenizer)
    settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": seq_len}
    settings["clean_up_tokenization_spaces"] = False
    if subwords.end_token is not None:
        settings["eos_token"] = settings["pad_token"] = subwords.backend.id_to_token(subwords.end_token)
    settings |= subwords.special_tokens or {}
    if subwords.chat_template is not None:
        settings["chat_template"] = subwords.chat_template
    return {"tokenizer.json": json.loads(subwords.backend.to_str()), "tokenizer_config.json": settings}


def start_token(tokenizer: Tokenizer) -> int | None:
    """What transformers generates from without a prompt: the start token, or else the end of a document before."""
    if isinstance(tokenizer, SubwordTokenizer) and (name := (tokenizer.special_tokens or {}).get("bos_token")):
        return tokenizer.backend.token_to_id(name)
    return tokenizer.end_token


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
