"""Sampling from a GPT."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray

from nnjax import ops
from nnjax.checks import check_sizes
from nnjax.models import GPT


def generate(
    model: GPT,
    prompts: Sequence[np.ndarray],
    max_new_tokens: int,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    seed: int = 0,
    vocab_size: int | None = None,
) -> Int[np.ndarray, "prompts max_new_tokens"]:
    """Continue each prompt of token ids. Each new token is drawn given the last `seq_len` before it.

    A temperature of 0 takes the likeliest token. Only ids below `vocab_size` are drawn, if the model has spare ones.
    """
    vocab_size = vocab_size or model.config.vocab_size
    top_k = vocab_size if top_k is None else min(top_k, vocab_size)
    check_sizes(max_new_tokens=max_new_tokens, top_k=top_k)
    if not 0 <= temperature < np.inf:
        raise ValueError(f"temperature is {temperature}, but must be 0 or more.")
    if not len(prompts) or not all(map(len, prompts)):
        raise ValueError("The prompt is empty. Give at least one character to continue.")

    lengths = np.array([min(len(prompt), model.config.seq_len) for prompt in prompts], np.int32)
    # Powers of two, so that similar calls share their compiled code.
    width = min(model.config.seq_len, _power_of_two(int(lengths.max()) + max_new_tokens))
    window = np.zeros((len(prompts), width), np.int32)
    for row, prompt, length in zip(window, prompts, lengths, strict=True):
        row[:length] = prompt[-length:]
    if window.min() < 0 or window.max() >= model.config.vocab_size:
        raise ValueError(f"A prompt has a token outside the model's ids, 0 to {model.config.vocab_size - 1}.")
    tokens = np.zeros((len(prompts), _power_of_two(max_new_tokens)), np.int32)
    settings = max_new_tokens, float(temperature), jax.random.key(seed)
    tokens = _decode(*nnx.split(model), window, lengths, tokens, *settings, top_k=top_k, vocab_size=vocab_size)
    return np.asarray(tokens)[:, :max_new_tokens]


def _power_of_two(size: int) -> int:
    return 1 << int(size - 1).bit_length()


@partial(jax.jit, static_argnames=("graph", "top_k", "vocab_size"))
def _decode(
    graph: nnx.GraphDef[GPT],
    weights: Any,
    window: Int[Array, "prompts width"],
    lengths: Int[Array, " prompts"],
    tokens: Int[Array, "prompts capacity"],
    count: int,
    temperature: float,
    key: PRNGKeyArray,
    *,
    top_k: int,
    vocab_size: int,
) -> Int[Array, "prompts capacity"]:
    """Fill `count` columns of `tokens`. Each row of `window` fills from the left, and slides once it is full."""
    rows, width = jnp.arange(len(window)), window.shape[1]

    def extend(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        window, lengths, tokens = state
        model = nnx.merge(graph, weights)
        logits = ops.widen(model.output_layer()(model.hidden_states(window)[rows, lengths - 1]))
        logits, candidates = jax.lax.top_k(logits[:, :vocab_size], top_k)
        # The largest of logits + temperature·Gumbel noise is a draw from softmax(logits / temperature).
        noise = jax.random.gumbel(jax.random.fold_in(key, index), logits.shape)
        token = candidates[rows, jnp.argmax(logits + temperature * noise, axis=-1)]
        window = jnp.where((lengths == width)[:, None], jnp.roll(window, -1, axis=1), window)
        lengths = jnp.minimum(lengths + 1, width)
        return window.at[rows, lengths - 1].set(token), lengths, tokens.at[:, index].set(token)

    return jax.lax.fori_loop(0, count, extend, (window, lengths, tokens))[2]
