"""The decoding loop over token ids: one compiled call reads the prompts, and another adds a few tokens at a time."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from nnjax.checks import check_sizes
from nnjax.generation.sampling import Sampler
from nnjax.models.common import weights_dtype
from nnjax.models.gpt import GPT, Cache
from pallas_kernels.backends import WITHOUT_TRITON, using_references
from pallas_kernels.compiling import FEW_TOKENS, kernels_unless, on_all_cores

_SHORTEST_PREFILL = 32
_SHORTEST_CACHE = 128
# A loop of fixed length never waits for the host, but may run past the end, which only a CPU would notice.
_STEPS_ON_ACCELERATORS = 16


class _State(NamedTuple):
    tokens: Int[Array, " batch"]
    """The newest, which the cache still lacks."""
    step: Int[Array, ""]
    seen: Bool[Array, "batch ids"] | None
    cache: Cache


def generate(model: GPT, prompts: Sequence[Sequence[int]], *arguments: Any, **options: Any) -> list[list[int]]:
    """All that `stream` yields for each prompt."""
    pieces = list(stream(model, prompts, *arguments, **options))
    return [list(chain.from_iterable(row)) for row in zip(*pieces, strict=True)]


def stream(
    model: GPT,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    *,
    end_tokens: Collection[int] = (),
    vocab_size: int | None = None,
    stride: int = 1,
    **sampling: Any,
) -> Iterator[list[list[int]]]:
    """Yield the next few tokens of each prompt, until each has `max_new_tokens` or has reached an end token.

    A row longer than the model's `seq_len` forgets its oldest tokens, `stride` at a time. Only ids below `vocab_size`
    are drawn, if the model has spare ones. `sampling` goes to `Sampler.init`.
    """
    config, sampler = model.config, Sampler.init(**sampling)
    check_sizes(max_new_tokens=max_new_tokens, stride=stride)
    arrays = list(map(np.asarray, prompts))
    rows = [array.tolist() for array in arrays]
    if not rows or not all(rows):
        raise ValueError("The prompt is empty. Give at least one character to continue.")
    if (ids := np.concatenate(arrays)).min() < 0 or ids.max() >= config.vocab_size:
        raise ValueError(f"A prompt has a token outside the model's ids, 0 to {config.vocab_size - 1}.")

    vocab_size, ended = min(vocab_size or config.vocab_size, config.vocab_size), np.zeros((len(rows), 1), bool)
    for tokens in _continue(model, rows, max_new_tokens, sampler, vocab_size, min(stride, config.seq_len)):
        ended = ended[:, -1:] | np.logical_or.accumulate(np.isin(tokens, list(end_tokens)), axis=1)
        if (tokens[~ended] < 0).any():
            raise FloatingPointError("The model's logits are not finite. Its weights may be damaged.")
        yield [row[~over].tolist() for row, over in zip(tokens, ended, strict=True)]
        if ended[:, -1].all():
            return


def _continue(
    model: GPT, rows: list[list[int]], count: int, sampler: Sampler, vocab_size: int, stride: int
) -> Iterator[Int[np.ndarray, "batch few"]]:
    """Add `count` tokens to `rows`, filling a new cache whenever one of them outgrows the context."""
    leaves, structure = jax.tree.flatten(model)
    dtype, seq_len = model.config.compute_dtype(weights_dtype(leaves)), model.config.seq_len
    # Cast once, or every token would read the matrices at their stored width.
    weights = [_on_device(leaf, dtype if leaf.ndim == 2 and leaf.dtype.kind not in "iub" else None) for leaf in leaves]
    steps = 1 if jax.default_backend() == "cpu" else _STEPS_ON_ACCELERATORS
    seen = None if sampler.repetition_penalty is None else np.zeros((len(rows), model.config.vocab_size), bool)

    def launch(done: int) -> Iterator[Array | np.ndarray]:
        contexts = [row[max(0, -((seq_len - len(row)) // stride) * stride) :] for row in rows]
        end = max(map(len, contexts))
        room = min(count - done - 1, seq_len - end)
        tokens = np.zeros((len(rows), min(_bucket(end, _SHORTEST_PREFILL), seq_len)), np.int32)
        first = np.array([end - len(context) for context in contexts], np.int32)
        for index, context in enumerate(contexts):
            tokens[index, first[index] : end] = context
            if seen is not None:
                seen[index, rows[index][-seq_len - 1 if done else 0 :]] = True
        capacity = min(_bucket(end + room, _SHORTEST_CACHE), seq_len)
        inputs = tokens, first, np.int32(end), np.int32(done), seen
        options = {"vocab_size": vocab_size, "sizes": (model.config, tokens.shape, capacity)}
        with kernels_unless(tokens.size <= FEW_TOKENS):
            state, new = _prefill(structure, weights, sampler, *inputs, capacity=capacity, **options)
        yield new
        decode = _decode_without_triton if using_references() else _decode
        for left in range(room, 0, -steps):
            state, new = decode(structure, weights, sampler, state, steps=steps, **options)
            yield new if left >= steps else np.asarray(new)[:, :left]

    done = 0
    while done < count:
        # Each call is launched before the one ahead of it is read, so that the device never idles.
        for launched, _ in pairwise(chain(launch(done), [None])):
            tokens = np.asarray(launched)
            for row, new in zip(rows, tokens.tolist(), strict=True):
                row += new
            done += tokens.shape[1]
            yield tokens


def _on_device(array: Any, dtype: Any) -> Array:
    """`jnp.asarray`, without the milliseconds that it takes to find nothing to do for a whole model."""
    ready = isinstance(array, jax.Array) and (dtype is None or array.dtype == dtype)
    return array if ready else jnp.asarray(array, dtype)


def _bucket(size: int, shortest: int) -> int:
    """The next of …, 64, 96, 128, 192, 256, …, so that similar lengths share their compiled code."""
    power = 1 << (max(size, shortest) - 1).bit_length()
    return power * 3 // 4 if max(size, shortest) <= power * 3 // 4 else power


@on_all_cores
@partial(jax.jit, static_argnames=("structure", "vocab_size", "capacity"), compiler_options=WITHOUT_TRITON)
def _prefill(
    structure: Any,
    weights: list[Array],
    sampler: Sampler,
    tokens: Array,
    first: Array,
    end: Array,
    step: Array,
    seen: Array | None,
    *,
    vocab_size: int,
    capacity: int,
) -> tuple[_State, Int[Array, "batch 1"]]:
    model = structure.unflatten(weights)
    logits, cache = model.prefill(tokens, first, end, capacity)
    if logits.shape[1] != (stated := model.config.vocab_size):
        raise ValueError(f"The model gives {logits.shape[1]} logits, but its config's vocab_size is {stated}.")
    state = _draw(sampler, logits[:, :vocab_size], step, None if seen is None else seen[:, :vocab_size], cache)
    return state, state.tokens[:, None]


def _add_tokens(
    structure: Any, weights: list[Array], sampler: Sampler, state: _State, *, vocab_size: int, steps: int
) -> tuple[_State, Int[Array, "batch steps"]]:
    def advance(state: _State, _: None) -> tuple[_State, Array]:
        logits, cache = structure.unflatten(weights).decode(state.tokens, state.cache)
        state = _draw(sampler, logits[:, :vocab_size], state.step, state.seen, cache)
        return state, state.tokens

    state, tokens = jax.lax.scan(advance, state, length=steps)
    return state, tokens.T


# XLA's Triton kernels take a second to choose, and decode a batch of 32 a tenth faster.
_decode, _decode_without_triton = (
    on_all_cores(
        jax.jit(
            _add_tokens,
            static_argnames=("structure", "vocab_size", "steps"),
            donate_argnames="state",
            compiler_options=options,
        )
    )
    for options in (None, WITHOUT_TRITON)
)


def _draw(sampler: Sampler, logits: Array, step: Array, seen: Array | None, cache: Cache) -> _State:
    """The state with one more token, which is −1 where NaN has spread through the logits."""
    tokens = jnp.where(jnp.isnan(logits[:, 0]), -1, sampler(logits, seen, step))
    if seen is not None:
        seen |= jnp.arange(seen.shape[1])[None] == tokens[:, None]
    return _State(tokens, step + 1, seen, cache)
