import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnjax.data.batches import IGNORED, shuffled
from nnjax.data.config import DataConfig
from nnjax.data.datasets import download
from nnjax.data.text import TextData
from nnjax.data.text.cache import Tokens
from nnjax.data.tokenizer import CharTokenizer

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def load(tmp_path, content, seq_len=4, **options):
    (path := tmp_path / "text.txt").write_bytes(content)
    return TextData.load(DataConfig(path=str(path), **options), seq_len)


@quick
@given(st.text(min_size=1))
def test_tokenizer_round_trip(text):
    tokenizer = CharTokenizer.fit([text])
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_tokenizer_with_long_text_and_many_characters():
    characters = "".join(map(chr, range(0x4E00, 0x4F01)))
    np.testing.assert_array_equal(CharTokenizer(characters).encode(characters * 5000), np.tile(np.arange(257), 5000))
    with pytest.raises(ValueError, match="no token for 'é'"):
        CharTokenizer("abc").encode("aé")


@quick
@given(st.integers(1, 20), st.integers(1, 30), st.integers(0, 9))
def test_each_epoch_visits_every_example_once(count, batch_size, seed):
    examples, epochs = np.concatenate([shuffled(count, batch_size, seed, step) for step in range(count)], axis=1)
    assert (np.sort(examples.reshape(batch_size, count)) == np.arange(count)).all()
    np.testing.assert_array_equal(epochs, np.repeat(np.arange(batch_size), count))


@quick
@given(st.integers(2, 60), st.integers(1, 9), st.integers(1, 5))
def test_windows_stay_inside_the_text_and_validation_scores_all_of_it(length, seq_len, batch_size):
    data = TextData(CharTokenizer("a"), Tokens(np.arange(length + seq_len - 1)), Tokens(np.arange(length)), seq_len)
    inputs, targets = np.concatenate(list(data.validation_batches(batch_size)), axis=1)
    np.testing.assert_array_equal(targets[targets != IGNORED], np.arange(1, length))
    np.testing.assert_array_equal(inputs[targets != IGNORED], np.arange(length - 1))
    inputs, targets = data.training_batch(200, seed=0, step=3)
    np.testing.assert_array_equal(targets, inputs + 1)
    assert set(targets.ravel()) == set(data.training.ids[1:])


def test_a_batch_depends_on_the_seed_and_the_step_alone():
    data = TextData(CharTokenizer("a"), Tokens(np.arange(999)), Tokens(np.arange(9)), 4)
    batches = [
        data.training_batch(8, seed, step).inputs.tobytes() for seed, step in [(0, 10**6), (0, 1), (1, 1), (0, 10**6)]
    ]
    assert batches[0] == batches[3]
    assert len(set(batches)) == 3


def test_the_end_is_held_out_and_windows_text_reads_the_same(tmp_path):
    text = "naïve 文字\n" * 9 + "the end.\n"
    data = load(tmp_path, text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert data.tokenizer.decode(data.training.ids) == text[:81]
    assert data.tokenizer.decode(data.validation.ids) == "the end.\n"


def test_a_validation_file_may_add_characters(tmp_path):
    (other := tmp_path / "other.txt").write_text("xyz")
    data = load(tmp_path, b"abcabc", validation_path=str(other))
    assert [data.tokenizer.decode(split.ids) for split in (data.training, data.validation)] == ["abcabc", "xyz"]


def test_download_verifies_the_checksum_and_then_works_offline(tmp_path):
    (tmp_path / "a.txt").write_text("text")
    checksums = {"a.txt": hashlib.sha256(b"text").hexdigest()}
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        try:
            download("good", url, checksums)
            with pytest.raises(ValueError, match="does not match the known hash"):
                download("bad", url, {"a.txt": "0" * 64})
            with pytest.raises(OSError, match=r"Could not download .*missing.txt.*give data.path"):
                download("absent", url, {"missing.txt": "0" * 64})
        finally:
            server.shutdown()
        (tmp_path / "a.txt").unlink()
    assert (download("good", url, checksums) / "a.txt").read_text() == "text"
