"""Greedy decoding of GPT-2 124M with random weights: nnjax's `generate`, a bare JAX loop, and transformers.

    python -m benchmarks.generate [--batches 1 32] [--prompt 128] [--new 256] [--torch-python PYTHON]

Weights are float32 on a CPU and bfloat16 on an accelerator. The prompt's time counts.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room on the same card.

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import nnjax
from benchmarks.timing import milliseconds
from nnjax.data.tokenizer import CharTokenizer
from nnjax.inference import Loaded

SIZES = {"vocab_size": 50257, "seq_len": 1024, "d_model": 768, "num_heads": 12, "d_ff": 3072, "num_layers": 12}


def ours(model: nnjax.GPT, prompts: np.ndarray, new: int) -> Callable[[], Any]:
    """From strings to strings, with one character for each token."""
    tokenizer = CharTokenizer("".join(map(chr, range(SIZES["vocab_size"]))))
    return partial(Loaded(model, tokenizer).generate, list(map(tokenizer.decode, prompts)), new, temperature=0)


def bare_loop(model: nnjax.GPT, prompts: np.ndarray, new: int) -> Callable[[], Any]:
    """One compiled call for these very lengths, with no biases, norm scales, positions or padding."""
    pure, (batch, length), heads = nnx.as_pure(model), prompts.shape, SIZES["num_heads"]
    table = jnp.pad(pure.token_embedding.embedding, [(0, -SIZES["vocab_size"] % 128), (0, 0)])
    blocks = [
        {
            "qkv": jnp.hstack(
                [part.kernel for part in (each.attention.query, each.attention.key, each.attention.value)]
            ),
            "output": each.attention.output.kernel,
            "up": each.feed_forward.up.kernel,
            "down": each.feed_forward.down.kernel,
        }
        for each in pure.blocks
    ]

    def normalized(x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype)

    @jax.jit
    def run(table: jax.Array, blocks: list[dict[str, jax.Array]], prompts: jax.Array) -> jax.Array:
        def extend(state: Any, slot: Any) -> Any:
            tokens, caches = state
            x, count, filled = table[tokens], tokens.shape[1], []
            hidden = jnp.arange(length + new)[None] > slot + jnp.arange(count)[:, None]
            for block, (keys, values) in zip(blocks, caches, strict=True):
                q, k, v = (normalized(x) @ block["qkv"]).reshape(batch, count, 3, heads, -1).transpose(2, 0, 3, 1, 4)
                keys = jax.lax.dynamic_update_slice(keys, k, (0, 0, slot, 0))
                values = jax.lax.dynamic_update_slice(values, v, (0, 0, slot, 0))
                scores = jnp.einsum("bhqd,bhkd->bhqk", q, keys).astype(jnp.float32) * q.shape[-1] ** -0.5
                weights = jax.nn.softmax(jnp.where(hidden, -jnp.inf, scores)).astype(x.dtype)
                x += jnp.einsum("bhqk,bhkd->bqhd", weights, values).reshape(x.shape) @ block["output"]
                x += jax.nn.gelu(normalized(x) @ block["up"]) @ block["down"]
                filled.append((keys, values))
            chosen = (table @ normalized(x[:, -1]).T).argmax(0)
            return (chosen[:, None], filled), chosen

        empty = jnp.zeros((batch, heads, length + new, SIZES["d_model"] // heads), table.dtype)
        state, first = extend((prompts, [(empty, empty)] * len(blocks)), 0)
        return jnp.vstack([first, jax.lax.scan(extend, state, length + jnp.arange(new - 1))[1]])

    return partial(run, table, blocks, prompts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--prompt", type=int, default=128, help="tokens in each prompt")
    parser.add_argument("--new", type=int, default=256, help="tokens to add")
    parser.add_argument("--torch-python", default=sys.executable, help="a Python with transformers, or none")
    options = parser.parse_args()

    config = nnjax.GPTConfig(**SIZES, activation="gelu_tanh", tied_head=True)
    model = jax.tree.map(lambda array: array.astype(config.compute_dtype()), nnjax.GPT(config, rngs=nnx.Rngs(0)))
    print(f"{jax.devices()[0].device_kind}, {config.compute_dtype()}, jax {jax.__version__}; tokens a second")
    for batch in options.batches:
        prompts = np.random.default_rng(0).integers(SIZES["vocab_size"], size=(batch, options.prompt), dtype=np.int32)
        for name, prepare in ("nnjax", ours), ("bare JAX loop", bare_loop):
            time = milliseconds(prepare(model, prompts, options.new), jax.block_until_ready, calls=1, rounds=3)
            print(f"batch {batch:<4}{name:<24}{1000 * batch * options.new / time:>10,.1f}", flush=True)
        if options.torch_python != "none":
            sizes = map(str, (batch, options.prompt, options.new))
            subprocess.run([options.torch_python, "-m", "benchmarks.generate_torch", *sizes], check=True)


if __name__ == "__main__":
    main()
