"""Tokens as batches for a language model."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from nnjax.data.batches import IGNORED, WHOLE, Batch, PackedBatch, in_order, shuffled
from nnjax.data.config import DataConfig
from nnjax.data.progress import Track, untracked
from nnjax.data.text.cache import Corpus, Tokens, cached, digest_of
from nnjax.data.text.readers import find_files
from nnjax.data.tokenizer import ByteTokenizer, CharTokenizer, SubwordTokenizer, Tokenizer, tokenizer_from_dict

_GOLDEN_RATIO = (1 + 5**0.5) / 2
_BPE_SAMPLE_BYTES = 20 * 2**20


@dataclass(frozen=True)
class TextData:
    """Windows of `seq_len` tokens, with the tokens that follow them as targets."""

    tokenizer: Tokenizer
    training: Tokens
    validation: Tokens
    seq_len: int
    fingerprint: str = ""
    """Tells this data from other data, wherever the files lie."""

    @classmethod
    def load(cls, config: DataConfig, seq_len: int, track: Track = untracked, given: Tokenizer | None = None) -> Self:
        """Without validation files, the end of the text is held out. A tokenizer that is not `given` is fitted."""
        if config.flip or config.shift or config.channels_first is not None:
            raise ValueError("data.flip, data.shift and data.channels_first are for images. Leave them out for text.")
        path = config.location()
        corpora = _apart(path, config.validation_location(), config.text_key)
        tokenizer = given or _fit_tokenizer(config, corpora, track)
        splits = [corpus.tokens(tokenizer, track) for corpus in corpora]
        for location, split in zip([path, config.validation_path], splits, strict=False):
            if not len(split.ids):
                raise ValueError(f"{location} is empty.")
        training, validation = splits if len(splits) == 2 else _hold_out(splits[0], config.validation_fraction)
        if len(training.ids) <= seq_len or len(validation.ids) < 2:
            raise ValueError(
                f"The text of {path} is too short: it leaves {len(training.ids)} tokens for training and "
                f"{len(validation.ids)} for validation, where model.seq_len={seq_len} needs {seq_len + 1} and 2. "
                "Give more text, or lower model.seq_len."
            )
        if isinstance(tokenizer, CharTokenizer) and tokenizer.characters.isspace():
            raise ValueError(f"{path} is empty, but for white space.")
        return cls(tokenizer, training, validation, seq_len, digest_of([corpus.digests for corpus in corpora]))

    def check_ids(self, vocab_size: int) -> None:
        """A pretrained model may lack a token that was added to its tokenizer, such as one for padding."""
        for tokens in self.training, self.validation:
            _check_ids(tokens, self.tokenizer, vocab_size)

    @property
    def preprocessor(self) -> Tokenizer:
        return self.tokenizer

    @property
    def num_outputs(self) -> int:
        return len(self.tokenizer)

    def __str__(self) -> str:
        training, validation = len(self.training.ids), len(self.validation.ids)
        return f"{training:,} tokens for training and {validation:,} for validation, {self.num_outputs:,} distinct"

    def training_batch(self, batch_size: int, seed: int, step: int, share: slice = WHOLE) -> Batch | PackedBatch:
        """Each epoch cuts the text into windows at other places, and visits them in another order."""
        last_start = len(self.training.ids) - self.seq_len - 1
        windows, epochs = shuffled(last_start // self.seq_len + 1, batch_size, seed, step)
        offsets = (epochs * _GOLDEN_RATIO % 1 * self.seq_len).astype(int)
        starts = (windows * self.seq_len + offsets) % (last_start + 1)
        return _windows(self.training, starts[share], self.seq_len)

    def validation_batches(self, batch_size: int, share: slice = WHOLE) -> Iterator[Batch | PackedBatch]:
        return _adjacent_windows(self.validation, self.seq_len, batch_size, share)


def evaluation_batches(
    location: str | Path,
    tokenizer: Tokenizer,
    seq_len: int,
    batch_size: int,
    vocab_size: int,
    text_key: str = "text",
    track: Track = untracked,
) -> Iterator[Batch | PackedBatch]:
    """All of a file, a folder or a glob, as training would score it for validation."""
    tokens = Corpus(find_files(location), text_key).tokens(tokenizer, track)
    if len(tokens.ids) < 2:
        raise ValueError(f"{location} is too short: it has {len(tokens.ids)} tokens, and scoring needs 2.")
    _check_ids(tokens, tokenizer, vocab_size)
    return _adjacent_windows(tokens, seq_len, batch_size, WHOLE)


def _check_ids(tokens: Tokens, tokenizer: Tokenizer, vocab_size: int) -> None:
    if vocab_size < len(tokenizer) and (largest := int(tokens.ids.max())) >= vocab_size:
        name = f" ({tokenizer.backend.id_to_token(largest)!r})" if isinstance(tokenizer, SubwordTokenizer) else ""
        raise ValueError(
            f"The text has the token {largest}{name}, which the tokenizer knows, but the model's ids end at "
            f"{vocab_size - 1}. Leave it out of the text."
        )


def _adjacent_windows(tokens: Tokens, seq_len: int, batch_size: int, share: slice) -> Iterator[Batch | PackedBatch]:
    """Every token but each document's first is a target exactly once."""
    for windows in in_order(math.ceil((len(tokens.ids) - 1) / seq_len), batch_size, share):
        yield _windows(tokens, windows * seq_len, seq_len)


def _windows(tokens: Tokens, starts: np.ndarray, seq_len: int) -> Batch | PackedBatch:
    places = starts[:, None] + np.arange(seq_len + 1)
    ids = tokens.ids.take(places, mode="clip").astype(np.int32)
    inputs, targets = ids[:, :-1], np.where(places < len(tokens.ids), ids, IGNORED)[:, 1:]
    if tokens.ends is None:
        return Batch(inputs, targets)
    documents = tokens.ends.searchsorted(places, side="right")
    segments = (documents - documents[:, :1]).astype(np.int32)
    return PackedBatch(inputs, np.where(segments[:, 1:] == segments[:, :-1], targets, IGNORED), segments[:, :-1])


def _apart(path: Path, validation_path: Path | None, text_key: str) -> list[Corpus]:
    """The training files and any validation files. One that is in both, or has a copy there, is for validation."""
    training = Corpus(find_files(path), text_key)
    if validation_path is None:
        return [training]
    validation = Corpus(find_files(validation_path), text_key)
    held_out = set(validation.digests)
    files = [file for file, digest in zip(training.files, training.digests, strict=True) if digest not in held_out]
    if not files:
        raise ValueError(f"All of {path} is also in {validation_path}, but training and validation must not overlap.")
    return [Corpus(files, text_key), validation]


def _hold_out(tokens: Tokens, fraction: float) -> tuple[Tokens, Tokens]:
    """Cut at the nearest end of a document, unless that would change either part by more than half."""
    cut = int(len(tokens.ids) * (1 - fraction))
    if tokens.ends is not None and len(tokens.ends):
        after = int(tokens.ends.searchsorted(cut))
        nearest = int(min(tokens.ends[max(after - 1, 0) : after + 1], key=lambda end: abs(end - cut)))
        if abs(nearest - cut) <= min(cut, len(tokens.ids) - cut) / 2:
            cut = nearest
    return tokens.cut(cut)


def _fit_tokenizer(config: DataConfig, corpora: list[Corpus], track: Track) -> Tokenizer:
    if config.pretrained_tokenizer is not None:
        raise ValueError(f"The tokenizer {config.tokenizer!r} is pretrained: load it, and pass it as `given`.")
    if config.tokenizer == "bytes":
        return ByteTokenizer()
    training_share = 1 - config.validation_fraction if config.vocab_size and len(corpora) == 1 else 1

    def write(folder: Path) -> None:
        tokenizer: Tokenizer
        if config.vocab_size is None:
            texts = itertools.chain.from_iterable(corpus.texts(track, "Finding characters") for corpus in corpora)
            tokenizer = CharTokenizer.fit(texts, documents=any(corpus.has_documents for corpus in corpora))
        else:
            sample = _even_sample(corpora[0].texts(track, "Sampling for BPE"))
            tokenizer = SubwordTokenizer.fit(_first(training_share, sample), config.vocab_size)
        (folder / "tokenizer").write_text(json.dumps(tokenizer.to_dict()))

    folder = cached(["tokenizer", [corpus.key for corpus in corpora], config.vocab_size, training_share], write)
    return tokenizer_from_dict(json.loads((folder / "tokenizer").read_text()))


def _even_sample(texts: Iterable[str]) -> list[str]:
    """Every n-th text, for the least power of two n that keeps them within the bound."""
    sample, size, stride = [], 0, 1
    for index, text in enumerate(texts):
        if index % stride == 0:
            sample.append(text)
            size += len(text.encode())
            if size > _BPE_SAMPLE_BYTES:
                sample, stride = sample[::2], 2 * stride
                size = sum(len(text.encode()) for text in sample)
    return sample


def _first(share: float, texts: list[str]) -> Iterator[str]:
    left = int(share * sum(map(len, texts)))
    for text in texts:
        yield text[: max(left, 0)]
        left -= len(text)
