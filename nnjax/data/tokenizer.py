"""Text to token ids and back."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
import tokenizers
from numpy.typing import ArrayLike

END_OF_TEXT = "<|endoftext|>"
SPACE_MARK = "▁"  # SentencePiece's spelling of a space


@runtime_checkable
class Tokenizer(Protocol):
    @property
    def end_token(self) -> int | None:
        """The id that follows each document, if there is one."""

    def __len__(self) -> int: ...

    def encode(self, text: str) -> np.ndarray:
        """The ids of a prompt, with any start token that the model expects."""

    def encode_pieces(self, pieces: Sequence[str]) -> list[np.ndarray]:
        """The ids of each piece, with nothing added."""

    def decode(self, tokens: ArrayLike) -> str: ...

    def to_dict(self) -> dict[str, Any]:
        """JSON for `tokenizer_from_dict`."""


@dataclass(frozen=True)
class CharTokenizer:
    """One token for each character: its index in `characters`. With `documents`, one more ends each document."""

    characters: str
    documents: bool = False

    @classmethod
    def fit(cls, texts: Iterable[str], *, documents: bool = False) -> Self:
        seen = np.zeros(0x110000, bool)
        for text in texts:
            seen[_code_points(text)] = True
        return cls("".join(map(chr, np.flatnonzero(seen))), documents)

    @property
    def end_token(self) -> int | None:
        return len(self.characters) if self.documents else None

    def __len__(self) -> int:
        return len(self.characters) + self.documents

    def encode(self, text: str) -> np.ndarray:
        ids = self._ids.take(_code_points(text), mode="clip")
        if ids.min(initial=0) < 0:
            unknown = sorted(set(text).difference(self.characters))
            raise ValueError(
                f"The model has no token for {', '.join(map(repr, unknown[:10]))}, which its training text lacked. "
                "Leave those characters out."
            )
        return ids

    def encode_pieces(self, pieces: Sequence[str]) -> list[np.ndarray]:
        return list(map(self.encode, pieces))

    def decode(self, tokens: ArrayLike) -> str:
        ids = _checked(tokens, self)
        return self._points[ids[ids < len(self.characters)]].tobytes().decode("utf-32-le", "surrogatepass")

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "characters", "characters": self.characters, "documents": self.documents}

    @cached_property
    def _points(self) -> np.ndarray:
        return _code_points(self.characters)

    @cached_property
    def _ids(self) -> np.ndarray:
        """The id of each code point, or −1. The last entry stands for all higher code points."""
        ids = np.full(self._points.max(initial=0) + 2, -1, np.int32)
        ids[self._points] = np.arange(len(self._points))
        return ids


@dataclass(frozen=True)
class ByteTokenizer:
    """One token for each byte of UTF-8, and one that ends a document."""

    @property
    def end_token(self) -> int:
        return 256

    def __len__(self) -> int:
        return 257

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8).astype(np.int32)

    def encode_pieces(self, pieces: Sequence[str]) -> list[np.ndarray]:
        return list(map(self.encode, pieces))

    def decode(self, tokens: ArrayLike) -> str:
        ids = _checked(tokens, self)
        return ids[ids != self.end_token].astype(np.uint8).tobytes().decode(errors="replace")

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "bytes"}


@dataclass(frozen=True)
class SubwordTokenizer:
    """A tokenizer of the `tokenizers` library. Decoding leaves out its special tokens."""

    backend: tokenizers.Tokenizer
    end_token: int | None = None
    chat_template: str | None = None
    special_tokens: dict[str, str] | None = None
    """Those that a chat template may name, such as {"bos_token": "<s>"}."""
    stop_tokens: Sequence[int] = ()
    """Other ids at which generation ends, such as a chat's end of turn."""

    @classmethod
    def from_json(cls, definition: str, end_token: int | None = None, **options: Any) -> Self:
        """From the text of a tokenizer.json, but for any truncation and padding that it asks for."""
        try:
            backend = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # The library raises no narrower type.
            raise ValueError(f"This is no valid tokenizer.json: {error}") from None
        backend.no_truncation()
        backend.no_padding()
        return cls(backend, end_token, **options)

    @classmethod
    def fit(cls, texts: Iterable[str], vocab_size: int) -> Self:
        """A byte-level BPE of at most `vocab_size` tokens, which can encode any text."""
        splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        backend.pre_tokenizer, backend.decoder = splitter, tokenizers.decoders.ByteLevel()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=splitter.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(texts, trainer)
        return cls(backend, backend.token_to_id(END_OF_TEXT))

    def __len__(self) -> int:
        return self._size

    def encode(self, text: str) -> np.ndarray:
        text.encode()  # Names a lone surrogate, for which the library gives an obscure TypeError.
        return np.array(self.backend.encode(text).ids, np.int32)

    def encode_pieces(self, pieces: Sequence[str]) -> list[np.ndarray]:
        encodings = self.backend.encode_batch_fast(list(pieces), add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def decode(self, tokens: ArrayLike) -> str:
        return self.backend.decode(_checked(tokens, self).tolist())

    def dropped(self, characters: Iterable[str]) -> list[str]:
        """Those that leave no trace in the ids, unless normalising or splitting into words is meant to remove them."""
        backend = self.backend

        def is_dropped(character: str) -> bool:
            meant = backend.normalizer.normalize_str(character) if backend.normalizer else character
            text = backend.decode(backend.encode(character, add_special_tokens=False).ids, skip_special_tokens=False)
            if backend.pre_tokenizer or backend.normalizer:
                meant, text = meant.replace(SPACE_MARK, " ").strip(), text.strip()
            return bool(meant) and not text

        return sorted(filter(is_dropped, characters))

    def to_dict(self) -> dict[str, Any]:
        options = {
            name: getattr(self, name) for name in ("end_token", "chat_template", "special_tokens", "stop_tokens")
        }
        return {"kind": "subwords", **options, "definition": json.loads(self.backend.to_str())}

    @cached_property
    def _size(self) -> int:
        return max(self.backend.get_vocab().values(), default=-1) + 1


def tokenizer_from_dict(stored: dict[str, Any]) -> Tokenizer:
    options = dict(stored)
    kind = options.pop("kind")
    if kind == "subwords":
        return SubwordTokenizer.from_json(json.dumps(options.pop("definition")), **options)
    return {"characters": CharTokenizer, "bytes": ByteTokenizer}[kind](**options)


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def _checked(tokens: ArrayLike, tokenizer: Tokenizer) -> np.ndarray:
    ids, size = np.asarray(tokens), len(tokenizer)
    if (unknown := ids[(ids < 0) | (ids >= size)]).size:
        raise ValueError(f"There is no token {unknown[0]}: ids run from 0 to {size - 1}.")
    return ids.astype(np.int64, casting="same_kind") if ids.size else np.zeros(0, np.int64)
