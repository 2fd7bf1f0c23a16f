"""Tokenising once, into memory-mapped files named after the data and the tokenizer."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from nnjax.data.cache import cache_folder
from nnjax.data.progress import Track
from nnjax.data.text.readers import Piece, file_format, read_ids, read_pieces
from nnjax.data.tokenizer import SubwordTokenizer, Tokenizer

_VERSION = 1
_BLOCK_CHARACTERS, _BLOCK_PIECES = 2**20, 2**12
_REMEMBERED_FROM_BYTES = 2**20


class Tokens(NamedTuple):
    ids: np.ndarray
    ends: np.ndarray | None = None
    """The place after each document's last token, or None for one unbroken text."""

    def cut(self, at: int) -> tuple["Tokens", "Tokens"]:
        if self.ends is None:
            return Tokens(self.ids[:at]), Tokens(self.ids[at:])
        return Tokens(self.ids[:at], self.ends), Tokens(self.ids[at:], self.ends[self.ends.searchsorted(at) :] - at)


@dataclass(frozen=True)
class Corpus:
    files: Sequence[Path]
    text_key: str

    @property
    def has_documents(self) -> bool:
        return len(self.files) > 1 or file_format(self.files[0]) != "text"

    @cached_property
    def digests(self) -> list[str]:
        return list(map(_file_digest, self.files))

    @property
    def key(self) -> list[Any]:
        return [self.digests, list(map(file_format, self.files)), self.text_key]

    def texts(self, track: Track, task: str) -> Iterator[str]:
        return filter(None, track(task, read_pieces(self.files, self.text_key)))

    def tokens(self, tokenizer: Tokenizer, track: Track) -> Tokens:
        dtype = np.min_scalar_type(len(tokenizer) - 1).newbyteorder("<")

        def write(folder: Path) -> None:
            if all(file_format(file) == "tokens" for file in self.files):
                blocks = _mark_ends(track("Reading tokens", read_ids(self.files, len(tokenizer))), tokenizer.end_token)
            else:
                pieces = track("Tokenising", read_pieces(self.files, self.text_key))
                blocks = _encode(pieces, tokenizer, tokenizer.end_token if self.has_documents else None)
            with (folder / "ids").open("wb") as ids_file, (folder / "ends").open("wb") as ends_file:
                for ids, ends in blocks:
                    ends_file.write((ends + ids_file.tell() // dtype.itemsize).astype("<i8").tobytes())
                    ids_file.write(ids.astype(dtype).tobytes())

        folder = cached(["tokens", self.key, tokenizer.to_dict()], write)
        return Tokens(_mapped(folder / "ids", dtype), _mapped(folder / "ends", "<i8") if self.has_documents else None)


def digest_of(key: Any) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()


def cached(key: Any, write: Callable[[Path], Any]) -> Path:
    """The folder for `key`, which `write` fills if it is absent or cut short. It appears whole or not at all."""
    folder = cache_folder() / "text" / digest_of([_VERSION, key])
    partial = folder.with_suffix(".partial")
    with FileLock(folder.with_suffix(".lock")):
        if (folder / ".sizes").exists() and (folder / ".sizes").read_text() == _sizes(folder):
            return folder
        for stale in folder, partial:
            shutil.rmtree(stale, ignore_errors=True)
        try:
            partial.mkdir()
            write(partial)
            (partial / ".sizes").write_text(_sizes(partial))
            for path in partial.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            return partial.rename(folder)
        except OSError as error:
            if error.filename:
                raise
            raise OSError(f"Could not fill {folder.parent}: {error}. Point XDG_CACHE_HOME at another disk.") from None
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _sizes(folder: Path) -> str:
    return json.dumps({path.name: path.stat().st_size for path in sorted(folder.glob("[!.]*"))})


def _file_digest(path: Path) -> str:
    """Of the content. A large file is read again only when its size or times change."""

    def read() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    if (status := path.stat()).st_size < _REMEMBERED_FROM_BYTES:
        return read()
    key = ["digest", str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return (cached(key, lambda folder: (folder / "sha256").write_text(read())) / "sha256").read_text()


def _mapped(path: Path, dtype: Any) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.zeros(0, dtype)


def _mark_ends(blocks: Iterable[np.ndarray], end_token: int | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    return ((ids, np.flatnonzero(ids == end_token) + 1) for ids in blocks)


def _encode(
    pieces: Iterable[Piece], tokenizer: Tokenizer, end_token: int | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Blocks of ids, with the places in each where documents end. A document starts as a prompt would."""
    start = tokenizer.encode("")
    start, end = start[start != tokenizer.end_token], np.array([] if end_token is None else [end_token], np.int32)
    starting, known = True, set[str]()
    for block in _blocks(pieces):
        texts = [piece for piece in block if piece is not None]
        if isinstance(tokenizer, SubwordTokenizer):
            if lost := tokenizer.dropped(new := set().union(*texts) - known):
                raise ValueError(f"The tokenizer has no token for {lost[:10]}. Leave those characters out of the text.")
            known |= new
        encoded, parts = iter(tokenizer.encode_pieces(texts)), []
        for piece in block:
            ids = end if piece is None else next(encoded)
            parts.append(np.concatenate([start, ids]) if starting and len(start) else ids)
            starting = piece is None
        yield np.concatenate(parts), np.cumsum(list(map(len, parts)))[[piece is None for piece in block]]


def _blocks(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Enough at a time for a tokenizer to use all cores."""
    block, characters = [], 0
    for piece in pieces:
        block.append(piece)
        characters += len(piece or "")
        if characters >= _BLOCK_CHARACTERS or len(block) == _BLOCK_PIECES:
            yield block
            block, characters = [], 0
    if block:
        yield block
