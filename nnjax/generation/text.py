"""Prompts and conversations as tokens, and new tokens as text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import filterfalse
from typing import Any

from jinja2 import TemplateError

from nnjax.data.tokenizer import SPACE_MARK, SubwordTokenizer, Tokenizer
from nnjax.generation import sandbox

Conversation = Sequence[Mapping[str, Any]]
"""Messages such as {"role": "user", "content": "Hello"}."""

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_CHARACTER = 4  # tokens at most
_CONTEXT = 16  # tokens of a prompt, which are enough to decode what follows it


def encode_prompt(tokenizer: Tokenizer, prompt: str | Conversation, *, chat: bool) -> list[int]:
    """With `chat`, a string is the user's first message."""
    if isinstance(prompt, str) and not chat:
        text, tokens = prompt, tokenizer.encode(prompt)
    else:
        text = render_chat(tokenizer, [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
        text.encode()  # Names a lone surrogate.
        [tokens] = tokenizer.encode_pieces([text])  # A template writes its own start token.
    if isinstance(tokenizer, SubwordTokenizer):
        _check_known(tokenizer, text, tokens.tolist())
    return tokens.tolist()


def _check_known(tokenizer: SubwordTokenizer, text: str, tokens: list[int]) -> None:
    """A subword tokenizer drops what it has no token for, without a word. What it only normalises is not lost."""
    changed = set(text).difference(tokenizer.backend.decode(tokens, skip_special_tokens=False))
    if tokenizer.backend.token_to_id(SPACE_MARK) is not None:
        changed.discard(SPACE_MARK)
    characters = sorted(filterfalse(str.isspace, changed))
    restored = map(tokenizer.decode, tokenizer.encode_pieces(characters))
    if lost := [old for old, new in zip(characters, restored, strict=True) if not new or _BROKEN in new]:
        raise ValueError(f"The model has no token for {', '.join(map(repr, lost[:10]))}. Leave those characters out.")


def encode_end_token(tokenizer: Tokenizer, token: str | int) -> int:
    if not isinstance(token, str):
        return token
    if isinstance(tokenizer, SubwordTokenizer):  # SentencePiece would put a space before the start of a text.
        line, both = (ids.tolist() for ids in tokenizer.encode_pieces(["\n", "\n" + token]))
        if both and both[:-1] == line:
            return both[-1]
    [ids] = tokenizer.encode_pieces([token])
    if len(ids) != 1:
        raise ValueError(f"The end token {token!r} is {len(ids)} tokens to this model, but must be one.")
    return int(ids[0])


def render_chat(tokenizer: Tokenizer, messages: Conversation) -> str:
    """The conversation in the model's own format, up to where the assistant's answer begins."""
    if not isinstance(tokenizer, SubwordTokenizer) or tokenizer.chat_template is None:
        raise ValueError("This model has no chat template. Give it plain text to continue.")
    if not messages or not all(isinstance(each, Mapping) and {"role", "content"} <= each.keys() for each in messages):
        raise ValueError('A prompt is a string, or a list of messages such as {"role": "user", "content": "Hello"}.')
    variables = {"messages": list(map(dict, messages)), "add_generation_prompt": True, "tools": None, "documents": None}
    try:
        return sandbox.render(tokenizer.chat_template, {**(tokenizer.special_tokens or {}), **variables})
    except TypeError as error:
        raise ValueError(f"A message may hold only strings, numbers, lists and dicts: {error}.") from None
    except TemplateError as error:
        raise ValueError(f"The model's chat template failed: {error}") from None


def decode_pieces(tokenizer: Tokenizer, prompt: list[int], pieces: Iterable[list[int]]) -> Iterator[str]:
    """The text that each piece adds, holding back a character until all its bytes are there.

    Each is decoded behind the one before, because some tokenizers drop the space that begins a text.
    """
    contexts, held = [prompt[-_CONTEXT - more :] for more in range(_CHARACTER)], []
    before = next((each for each in contexts if not tokenizer.decode(each).startswith(_BROKEN)), contexts[0])

    def added(tokens: list[int]) -> str:
        old, both = tokenizer.decode(before), tokenizer.decode(before + tokens)
        # Where bytes stand in for characters, one that is amiss spoils all of its neighbours.
        spoiled = _BROKEN in both[: len(old)] and not both.startswith(old)
        return tokenizer.decode(tokens) if spoiled else both[len(old) :]

    for piece in pieces:
        held += piece
        for whole in range(len(held), max(len(held) - _CHARACTER, 0), -1):
            if (text := added(held[:whole])) and not text.endswith(_BROKEN):
                yield text
                before, held = held[:whole], held[whole:]
                break
    if held and (text := added(held)):
        yield text
