"""Text in every format and with every tokenizer, from the files to the batches."""

import gzip
import json
import os
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from nnjax.data.batches import IGNORED
from nnjax.data.cache import cache_folder
from nnjax.data.config import DataConfig
from nnjax.data.progress import untracked
from nnjax.data.text import TextData, evaluation_batches
from nnjax.data.text.cache import Tokens
from nnjax.data.text.readers import find_files, read_pieces
from nnjax.data.tokenizer import ByteTokenizer, CharTokenizer, SubwordTokenizer, tokenizer_from_dict

DOCUMENTS = [f"naïve 文字 {number}\n\nи\u2028🙂 the end." for number in range(10, 30)]
LINES = [json.dumps({"id": 1, "text": text}, ensure_ascii=index % 2) for index, text in enumerate(DOCUMENTS)]
BYTES = [token for text in DOCUMENTS for token in (*text.encode(), 256)]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    content = content.encode() if isinstance(content, str) else content
    Path(name).write_bytes(gzip.compress(content) if name.lower().endswith(".gz") else content)
    return name


def parquet(name, **columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), name, row_group_size=7)
    return name


def folder():
    for index, text in enumerate(DOCUMENTS):
        write(f"a[1]/{index // 10}/{index:02}.TXT", text.replace("\n", "\r\n").encode("utf-8-sig"))
    write("a[1]/.DS_Store", b"\xff")
    write("a[1]/0/empty.txt", "")
    Path("a[1]/1/loop").symlink_to("..")
    return "a[1]"


def load(path, track=untracked, given=None, **options):
    return TextData.load(DataConfig(path=path, **options), 4, track, given)


def all_ids(data):
    return [*data.training.ids.tolist(), *data.validation.ids.tolist()]


@pytest.mark.parametrize(
    "make",
    [
        folder,
        lambda: folder() and "a*/**/*.TXT",
        lambda: write("a.jsonl", "\n".join(LINES)),
        lambda: write("A.JSONL.GZ", ("\r\n\r\n".join(LINES) + "\r\n \r\n").encode("utf-8-sig")),
        lambda: parquet("a.PARQUET", id=range(20), text=DOCUMENTS),
        lambda: write("a/1.ndjson", "\n".join(LINES[:5])) and parquet("a/2.parquet", text=DOCUMENTS[5:]) and "a",
        lambda: write("a.bin", np.array(BYTES, "<u2").tobytes()),
    ],
)
def test_every_format_gives_the_same_documents(make):
    data = load(make(), tokenizer="bytes", validation_fraction=0.11)
    assert all_ids(data) == BYTES
    assert data.tokenizer.decode(data.validation.ids) == "".join(DOCUMENTS[18:])
    inputs, targets, segments = next(data.validation_batches(99))
    assert targets[targets != IGNORED].tolist() == [t for text in DOCUMENTS[18:] for t in (*text.encode()[1:], 256)]
    assert (np.diff(segments) == (inputs[:, :-1] == 256))[:-1].all()


@pytest.mark.parametrize("options", [{}, {"tokenizer": "bytes"}, {"tokenizer": "bpe", "vocab_size": 280}])
def test_every_tokenizer_keeps_the_text_and_can_be_stored(options):
    data = load(write("a.jsonl", "\n".join(LINES).replace('"text"', '"body"')), text_key="body", **options)
    tokenizer = tokenizer_from_dict(json.loads(json.dumps(data.tokenizer.to_dict())))
    assert all_ids(data) == [token for text in DOCUMENTS for token in (*tokenizer.encode(text), tokenizer.end_token)]
    assert tokenizer.decode(all_ids(data)) == "".join(DOCUMENTS)
    assert len(tokenizer) == options.get("vocab_size", 257 if options else len(set("".join(DOCUMENTS))) + 1)


def test_bpe_learns_nothing_from_the_held_out_text():
    tokenizer = load(write("a.txt", "seen " * 90 + "xyzw " * 10), tokenizer="bpe", vocab_size=999).tokenizer
    assert [len(tokenizer.encode(word)) for word in (" seen", " xyzw")] == [1, 5]


@pytest.mark.parametrize("words", [["the", " ", " ", "\r\n", "naïve", "文字", "'s", "12", "."], ["ab\n", "c.\n"]])
def test_a_long_text_is_tokenised_as_if_in_one_piece(words):
    text = "".join(np.random.default_rng(0).choice(words, 80_000))
    tokenizer = SubwordTokenizer.fit([text[:5000]], 300)
    tokenizer.backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 7)])
    expected = tokenizer.backend.encode(text.replace("\r\n", "\n")).ids
    assert all_ids(load(write("a.txt", text), given=tokenizer)) == expected
    *pieces, end = (piece for _, piece in read_pieces(find_files("a.txt"), "text"))
    assert ("".join(pieces), end) == (text.replace("\r\n", "\n"), None)


def test_more_than_65536_tokens():
    text = "".join(map(chr, range(0x10000, 0x10000 + 70_000)))
    assert all_ids(load(write("a.txt", text))) == list(range(70_000))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: write("a.txt", b"fine\r\n" * 20_000 + b"caf\xe9"),
            "a.txt is not UTF-8 text: line 20001 has the byte 0xe9",
        ),
        (lambda: write("a.txt", "text".encode("utf-16")), "a.txt is not UTF-8 text: line 1"),
        (lambda: write("a.txt", "text".encode("utf-16-le")), "a.txt is not UTF-8 text: line 1 has the byte 0x0"),
        (lambda: write("a.jsonl", f'{LINES[0]}\n\n{{"text": }}'), "Line 3 of a.jsonl is not valid JSON at column 10"),
        (lambda: write("a.jsonl", b'{"text": "\xe9"}'), "Line 1 of a.jsonl is not UTF-8"),
        (lambda: write("a.jsonl", '{"text": "\\ud800"}'), "Line 1 of a.jsonl is not valid Unicode"),
        (lambda: write("a.jsonl", '{"body": "a"}'), "Line 1 of a.jsonl has no 'text', only ['body']"),
        (lambda: write("a.jsonl", '["a"]'), "Line 1 of a.jsonl is no object"),
        (lambda: write("a.jsonl", "\n"), "a.jsonl is empty"),
        (lambda: parquet("a.parquet", text=["a"] * 8 + [None]), "Row 9 of a.parquet has None as 'text'"),
        (lambda: parquet("a.parquet", body=["a"]), "a.parquet has no column 'text', only ['body']"),
        (lambda: write("a.parquet", "text"), "a.parquet cannot be read as Parquet"),
        (lambda: os.truncate(write("a.txt.gz", "text" * 99), 20) or "a.txt.gz", "a.txt.gz is a damaged gzip file"),
        (lambda: write("a.bin", b"a\0b"), "a.bin has an odd number of bytes"),
        (lambda: write("a.bin", b"a\0\1\1"), "Token 2 of a.bin is 257, but the tokenizer's ids end at 256"),
        (lambda: write("a/a.bin", b"a\0") and write("a/b.txt", "b") and "a", "a.bin holds tokens, not text"),
    ],
)
def test_bad_input_is_named_with_its_place_and_leaves_no_cache(make, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        load(make(), tokenizer="bytes")
    assert not [path for path in cache_folder().rglob("ids") if path.stat().st_size]


def test_text_is_tokenised_once_for_each_content_and_tokenizer():
    def reads(path, **options):
        tasks = []
        data = load(path, lambda task, items: tasks.append(task) or untracked(task, items), **options)
        assert data.tokenizer.decode(data.training.ids[:9]) == Path(path).read_text()[:9]
        return bool(tasks)

    assert [reads(write("a.txt", "abc" * 2**19)), reads("a.txt"), reads(write("b.txt", "abc" * 2**19))] == [1, 0, 0]
    assert reads("a.txt", tokenizer="bytes")
    before = os.stat("a.txt")
    os.utime(write("a.txt", "cba" * 2**19), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert reads("a.txt")
    for path in cache_folder().rglob("ids"):
        os.truncate(path, 5)
    assert reads("a.txt")


def test_memory_does_not_grow_with_the_text():
    write("a.txt", "some words " * 3_000_000)
    tracemalloc.start()
    try:
        load("a.txt")
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_validation_files_and_their_copies_are_not_trained_on():
    for name, text in {"train": "training", "val": "held out", "copy": "held out"}.items():
        write(f"a/{name}.txt", text)
    data = load("a", validation_path="a/val.txt")
    assert [data.tokenizer.decode(split.ids) for split in (data.training, data.validation)] == ["training", "held out"]
    with pytest.raises(ValueError, match="must not overlap"):
        load("a/val.txt", validation_path="a")


def test_evaluation_scores_a_whole_file():
    batches = evaluation_batches(write("a.txt", "abcdefg"), ByteTokenizer(), seq_len=4, batch_size=1, vocab_size=257)
    assert [batch.targets.tolist() for batch in batches] == [[list(b"bcde")], [[*b"fg", IGNORED, IGNORED]]]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(2, 12), min_size=5, max_size=9), st.integers(1, 4), st.integers(5, 8))
def test_packed_rows_keep_documents_and_splits_apart(lengths, seq_len, cut):
    document_of = np.repeat(range(len(lengths)), lengths)
    splits = Tokens(np.arange(sum(lengths)), np.cumsum(lengths)).cut(cut)
    data = TextData(CharTokenizer("a"), *splits, seq_len)
    inputs, targets, segments = data.training_batch(30, 0, 1)
    assert max(inputs.max(), targets.max()) < cut
    np.testing.assert_array_equal(segments, document_of[inputs] - document_of[inputs[:, :1]])
    np.testing.assert_array_equal(
        targets, np.where(document_of[inputs] == document_of[inputs + 1], inputs + 1, IGNORED)
    )
    np.testing.assert_array_equal(data.training_batch(30, 0, 1, slice(10, 20)).inputs, inputs[10:20])

    halves = [batch for share in (slice(0, 2), slice(2, 4)) for batch in data.validation_batches(4, share)]
    scored = sorted(target for batch in halves for target in batch.targets.ravel() if target != IGNORED)
    assert scored == [at for at in range(cut + 1, sum(lengths)) if document_of[at] == document_of[at - 1]]


def test_a_run_among_its_data_is_no_part_of_it():
    for name in "a.txt", "runs/one/run.json", "runs/one/config.yaml", "runs/one/metrics.jsonl", "runs/b.txt":
        write(name, "{}")
    assert find_files(".") == [Path("a.txt"), Path("runs/b.txt")]


def test_characters_that_a_tokenizer_means_to_remove_do_not_count_as_dropped():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"e": 0}, []))
    backend.normalizer = tokenizers.normalizers.BertNormalizer()
    assert SubwordTokenizer(backend).dropped("eÉ \t\u0301\x01x") == ["x"]
