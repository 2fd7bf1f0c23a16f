"""Files as a stream of documents, in pieces of bounded size."""

import codecs
import glob
import gzip
import io
import itertools
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

Piece = str | None
"""Some of a document's text, or None at its end."""

_FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".parquet": "parquet", ".bin": "tokens"}
_PIECE = 2**16
_UP_TO_LAST_WORD = re.compile(r".*\S(?:(?= \S)|\n(?=\S))", re.DOTALL)


def file_format(path: Path) -> str:
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix, "text")


def find_files(location: str | Path) -> list[Path]:
    """A file, or the files in a folder or matching a glob, in order of name. Hidden ones count only if named."""
    path = Path(location).expanduser()
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    files: dict[Path, Path] = {}
    _collect(matches, files)
    if not (found := [file for file in files.values() if not file.is_dir()]):
        raise FileNotFoundError(f"{location} {'holds no files' if matches else 'does not exist'}.")
    return found


def _collect(paths: Iterable[Path], seen: dict[Path, Path]) -> None:
    """Links are followed, but nothing is visited twice. A run may lie among its own data, and is no part of it."""
    for path in paths:
        if seen.setdefault(path.resolve(), path) is not path:
            continue
        if path.is_dir():
            if not ((path / "run.json").exists() and (path / "config.yaml").exists()):
                _collect(sorted(child for child in path.iterdir() if not child.name.startswith(".")), seen)
        elif not path.is_file():
            raise ValueError(f"{path} is no regular file, so it cannot be read more than once. Save it as a file.")


def read_text(path: Path) -> str:
    """The whole of a small file."""
    with path.open("rb") as file:
        text = "".join(_chunks(path, file))
    if not text.strip():
        raise ValueError(f"{path} is empty.")
    return text


def read_pieces(files: Sequence[Path], text_key: str) -> Iterator[tuple[float, Piece]]:
    """The text of each document that has any, with the share of the files that has been read."""
    return _stream(files, lambda path, file: _pieces(_documents(path, file, text_key)))


def read_ids(files: Sequence[Path], vocab_size: int) -> Iterator[tuple[float, np.ndarray]]:
    """Blocks of little-endian uint16 tokens, with the share of the files that has been read."""

    def blocks(path: Path, file: IO[bytes]) -> Iterator[np.ndarray]:
        for index, block in enumerate(iter(partial(file.read, 2 * _PIECE), b"")):
            if len(block) % 2:
                raise ValueError(f"{path} has an odd number of bytes, so it is no file of uint16 tokens.")
            ids = np.frombuffer(block, "<u2")
            if ids.max() >= vocab_size:
                raise ValueError(
                    f"Token {index * _PIECE + ids.argmax() + 1:,} of {path} is {ids.max()}, but the tokenizer's ids "
                    f"end at {vocab_size - 1}. Set data.tokenizer to the one that wrote the file."
                )
            yield ids

    return _stream(files, blocks)


def _stream(files: Sequence[Path], read: Callable[[Path, Any], Iterable[Any]]) -> Iterator[tuple[float, Any]]:
    done, total = 0, max(1, sum(map(os.path.getsize, files)))
    for path in files:
        with path.open("rb") as raw, gzip.open(raw) if path.suffix.lower() == ".gz" else raw as file:
            try:
                for item in read(path, file):
                    yield (done + raw.tell()) / total, item
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise ValueError(f"{path} is a damaged gzip file: {error}.") from None
        done += path.stat().st_size


def _documents(path: Path, file: IO[bytes], text_key: str) -> Iterator[Iterable[str]]:
    kind = file_format(path)
    if kind == "tokens":
        raise ValueError(f"{path} holds tokens, not text. Give token files alone, and their data.tokenizer.")
    if kind == "text":
        yield _chunks(path, file)
        return
    unit, records = ("Line", _json_lines) if kind == "json" else ("Row", _parquet_rows)
    for number, text in records(path, file, text_key):
        if not isinstance(text, str):
            raise ValueError(f"{unit} {number} of {path} has {text!r:.40} as {text_key!r}, but must have text there.")
        if _first_undecodable(text) >= 0:
            raise ValueError(f"{unit} {number} of {path} is not valid Unicode. Save the file as UTF-8.")
        yield [text[at : at + _PIECE] for at in range(0, len(text), _PIECE)]


def _pieces(documents: Iterable[Iterable[str]]) -> Iterator[Piece]:
    """Cut long documents between words, where a tokenizer would cut them too."""
    for chunks in documents:
        text = ""
        for chunk in chunks:
            if text:
                cut = match.end() if (match := _UP_TO_LAST_WORD.match(text)) else len(text)
                yield text[:cut]
                text = text[cut:]
            text += chunk
        if text:
            yield from (text, None)


def _first_undecodable(text: str) -> int:
    """The place of a lone surrogate, or −1."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return -1


def _chunks(path: Path, file: IO[bytes]) -> Iterator[str]:
    # Bytes that are not UTF-8 become lone surrogates, so that their line can be told.
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")("surrogateescape"), True)
    line = 1
    for block in itertools.chain(iter(partial(file.read, _PIECE), b""), [b""]):
        chunk = decoder.decode(block, final=not block)
        # No text has a NUL, but UTF-16 and most binary files do.
        if (at := _first_undecodable(chunk)) >= 0 or (at := chunk.find("\0")) >= 0:
            line += chunk.count("\n", 0, at)
            raise ValueError(
                f"{path} is not UTF-8 text: line {line} has the byte {ord(chunk[at]) & 255:#x}. "
                "Save it as UTF-8, or leave it out."
            )
        line += chunk.count("\n")
        if chunk:
            yield chunk


def _json_lines(path: Path, file: IO[bytes], text_key: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(file, 1):
        try:
            if not (text := line.decode("utf-8-sig").rstrip()):
                continue
            record = json.loads(text)
        except UnicodeDecodeError:
            raise ValueError(f"Line {number} of {path} is not UTF-8 text. Save the file as UTF-8.") from None
        except json.JSONDecodeError as error:
            raise ValueError(
                f"Line {number} of {path} is not valid JSON at column {error.colno} ({error.msg}). "
                "Each line must hold one whole object."
            ) from None
        if not isinstance(record, dict):
            raise ValueError(f'Line {number} of {path} is no object such as {{"{text_key}": "..."}}.')
        if text_key not in record:
            raise ValueError(f"Line {number} of {path} has no {text_key!r}, only {list(record)}. Set data.text_key.")
        yield number, record[text_key]


def _parquet_rows(path: Path, file: IO[bytes], text_key: str) -> Iterator[tuple[int, Any]]:
    import pyarrow.parquet

    number = 0
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        if text_key not in (columns := table.schema_arrow.names):
            raise ValueError(f"{path} has no column {text_key!r}, only {columns}. Set data.text_key.")
        for rows in table.iter_batches(256, columns=[text_key], use_threads=False):
            for value in rows[0]:
                yield number + 1, value.as_py()
                number += 1
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} cannot be read as Parquet from row {number + 1} on: {error}") from None
