"""Prompts, conversations and streamed text."""

import dataclasses
import random
import sys

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from typer.testing import CliRunner

import nnjax
from nnjax.cli import app
from nnjax.data.tokenizer import ByteTokenizer, SubwordTokenizer
from nnjax.generation import sandbox
from nnjax.generation.text import decode_pieces, encode_end_token, encode_prompt, render_chat
from nnjax.inference import Loaded
from pallas_kernels import assume_target, backends
from tests.helpers import gpt_config, random_model
from tests.pretrained.examples import example, sentence_pieces

TEMPLATE = """\
{% for message in messages %}
    {% if message.role == 'tool' %}{{ raise_exception('No tools.') }}{% endif %}
{{ 'b' if message.role == 'user' else 'c' }}{{ message.content }}{{ eos_token }}{% endfor %}
{{ 'd' if add_generation_prompt }}"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    example("gpt2").export(folder := tmp_path_factory.mktemp("chat"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def loaded(folder):
    return nnjax.load(folder)


def test_a_chat_is_the_continuation_of_its_template(loaded):
    [answer] = loaded.generate("ba<|endoftext|>d", 12, end_tokens=())
    assert answer
    assert loaded.generate(["a"], 12, chat=True, end_tokens=()) == [answer]
    assert loaded.generate([{"role": "user", "content": "a"}], 12, end_tokens=()) == [answer]
    assert "".join(loaded.stream("a", 12, chat=True, end_tokens=())) == answer
    assert loaded.generate("a", 12, chat=True, end_tokens=answer[-1]) == [answer.partition(answer[-1])[0]]


@pytest.mark.parametrize(("count", "brief"), [(5, True), (5000, False)])
def test_only_brief_commands_do_without_kernels(folder, tmp_path, monkeypatch, count, brief):
    seen = []
    monkeypatch.setattr(Loaded, "stream", lambda *_, **__: (seen.append(backends.using_references()) or c for c in "a"))
    monkeypatch.setattr(
        "nnjax.training.evaluate",
        lambda _, __, batches: seen.append(backends.using_references()) or {"loss": len(list(batches))},
    )
    monkeypatch.setattr("nnjax.evaluation.evaluation_batches", lambda *_: iter(range(count // 10)))
    with assume_target("hopper"):
        CliRunner().invoke(app, ["generate", str(folder), "a", f"--max-new-tokens={count}"], catch_exceptions=False)
        assert nnjax.evaluate(nnjax.load(folder), tmp_path)["loss"] == count // 10
    assert seen == [brief, brief]


def test_the_command_prints_the_prompt_or_the_answer_alone(folder, loaded):
    def output(*arguments):
        options = "--max-new-tokens=12", "--temperature=1", "--seed=2"
        return CliRunner().invoke(app, ["generate", str(folder), *arguments, *options], catch_exceptions=False).stdout

    [text], [answer] = (loaded.generate(prompt, 12, seed=2) for prompt in ("ab", "ce<|endoftext|>ba<|endoftext|>d"))
    assert text and answer
    assert (output("ab"), output("a", "--system", "e"), output("")) == (f"ab{text}\n", f"{answer}\n", "")


def test_a_message_is_data_and_a_template_is_confined(loaded):
    assert render_chat(loaded.tokenizer, [{"role": "user", "content": "{{ 1 }}<"}]) == "b{{ 1 }}<<|endoftext|>d"
    for template in "{{ ''.__class__.__name__ }}", "{{ messages.clear() }}":
        with pytest.raises(ValueError, match="unsafe"):
            render_chat(dataclasses.replace(loaded.tokenizer, chat_template=template), [{"role": "", "content": ""}])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "within 1 seconds"),
        ("{{ 9 ** (9 ** 9) > 1 }}", "within 1 seconds"),
        ("{{ messages[0].content * 5000000 }}", "over 4,000,000 characters"),
        pytest.param(
            "{{ messages[0].content.center(2 ** 31) }}",
            "1,024 MiB",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits memory"),
        ),
    ],
)
def test_a_template_is_stopped_at_its_limits_and_the_next_one_works(loaded, monkeypatch, template, message):
    monkeypatch.setattr(sandbox, "SECONDS", 1)
    messages = [{"role": "user", "content": "é"}]
    with pytest.raises(ValueError, match=message):
        render_chat(dataclasses.replace(loaded.tokenizer, chat_template=template), messages)
    assert render_chat(loaded.tokenizer, messages) == "bé<|endoftext|>d"


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "prompt is empty"),
        ("a" * 9, {}, "9 tokens, but the model reads at most 8"),
        ("a?", {}, "no token for '\\?'"),
        ("a", {"end_tokens": ["ab"]}, "'ab' is 2 tokens"),
        ([{"role": "tool", "content": "a"}], {}, "No tools"),
        ([{"text": "a"}], {}, "list of messages"),
        ([{"role": "user", "content": b"a"}], {}, "only strings.*bytes"),
    ],
)
def test_mistakes_are_explained(loaded, prompt, options, message):
    with pytest.raises(ValueError, match=message):
        loaded.generate(prompt, **options)


def test_chat_needs_a_template():
    with pytest.raises(ValueError, match="no chat template"):
        example("gpt2").generate("a", chat=True)


def test_a_stream_splits_no_character_and_loses_no_space():
    pieces = decode_pieces(ByteTokenizer(), [97], ([byte] for byte in "é😀!".encode() + b"\xe6"))
    assert list(pieces) == ["é", "😀", "!", "\N{REPLACEMENT CHARACTER}"]
    backend = Tokenizer(models.WordLevel({"▁to": 0, "▁be": 1}))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    assert list(decode_pieces(SubwordTokenizer(backend), [0], [[1], [], [0, 1]])) == [" be", " to be"]


def test_text_stays_whole_where_bytes_stand_in_for_characters():
    vocabulary = [*(f"<0x{byte:02X}>" for byte in range(256)), *"ab "]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer, draw = SubwordTokenizer(backend), random.Random(0)
    for _ in range(200):
        prompt, text = ("".join(draw.choices("aéé文文😀😀", k=draw.randint(1, 12))) for _ in range(2))
        tokens, size = [*tokenizer.encode(text).tolist(), 0xE6], draw.choice([1, 2, 5, 100])
        pieces = (tokens[start : start + size] for start in range(0, len(tokens), size))
        decoded = "".join(decode_pieces(tokenizer, tokenizer.encode(prompt).tolist(), pieces))
        assert decoded == text + "\N{REPLACEMENT CHARACTER}"


def test_an_exported_model_of_bytes_keeps_its_tokens(tmp_path):
    Loaded(random_model(gpt_config(vocab_size=257, tied_head=True)), ByteTokenizer()).export(tmp_path / "model")
    tokenizer, text = nnjax.load(tmp_path / "model").tokenizer, "".join(map(chr, range(0x800))) + " 文😀"
    assert tokenizer.encode(text).tolist() == list(text.encode())
    assert tokenizer.decode(list(text.encode()[:-1])) == text[:-1] + "\N{REPLACEMENT CHARACTER}"
    assert len({path.stat().st_mode for path in (tmp_path / "model").iterdir()}) == 1


@pytest.mark.parametrize("unknown", ["?", "\t"])
def test_text_loses_no_character_that_an_exported_model_lacks(loaded, tmp_path, unknown):
    (tmp_path / "a.txt").write_text(f"abc{unknown} abc")
    with pytest.raises(ValueError, match="no token for"):
        nnjax.evaluate(loaded, tmp_path / "a.txt")


@pytest.mark.parametrize("prompt", [[0, 2], [2]])
def test_a_replacement_character_in_the_prompt_costs_no_space(prompt):
    backend = Tokenizer(models.WordLevel({"▁to": 0, "▁be": 1, "\N{REPLACEMENT CHARACTER}": 2}))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    assert list(decode_pieces(SubwordTokenizer(backend), prompt, [[1]])) == [" be"]


def test_sentence_pieces_end_within_a_line_and_lose_no_space():
    tokenizer = sentence_pieces()
    assert [encode_end_token(tokenizer, end) for end in (".", " .", "\n", "</s>")] == [3, 6, 4, 8]
    assert encode_prompt(tokenizer, "a▁b", chat=False) == [5, 0, 2]
    assert tokenizer.dropped(set("a b▁?")) == ["?"]
