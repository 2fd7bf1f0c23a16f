"""Decoding with random weights: nnjax's `generate`, the same without kernels, a bare JAX loop, and transformers.

    python -m benchmarks.generate [--model gpt2-124m] [--batches 1 32] [--prompt 128] [--new 256]
                                  [--top-p P] [--top-k K]

Weights are float32 on a CPU and bfloat16 on an accelerator. The prompt's time counts. The bare loop and transformers
take part for greedy GPT-2 only.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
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
from pallas_kernels import assume_target, backends

SIZES = {"vocab_size": 50257, "seq_len": 1024, "d_model": 768, "num_heads": 12, "d_ff": 3072, "num_layers": 12}
LLAMA = {"positions": "rope", "norm": "rms", "activation": "swiglu", "bias": False, "tied_head": True, "seq_len": 32768}
MODELS: dict[str, dict[str, Any]] = {
    "gpt2-124m": {**SIZES, "activation": "gelu_tanh", "tied_head": True},
    "smollm2-135m": dict(LLAMA, vocab_size=49152, d_model=576, num_heads=9, num_kv_heads=3, d_ff=1536, num_layers=30),
    "llama-1b": dict(LLAMA, vocab_size=128256, d_model=2048, num_heads=32, num_kv_heads=8, d_ff=8192, num_layers=16),
}


def random_model(name: str) -> nnjax.GPT:
    config, rng = nnjax.GPTConfig(**MODELS[name]), np.random.default_rng(0)
    values = (0.02 * rng.standard_normal(2**22 + 1)).astype(config.compute_dtype())

    def draw(like: Any) -> jax.Array:
        return jnp.asarray(np.resize(np.roll(values, rng.integers(2**22))[: like.size], like.shape))

    return jax.tree.map(draw, nnx.eval_shape(lambda: nnjax.GPT(config, rngs=nnx.Rngs(0))))


def ours(model: nnjax.GPT, prompts: np.ndarray, new: int, **sampling: float) -> Callable[[], Any]:
    """From strings to strings, with one character for each token."""
    tokenizer = CharTokenizer("".join(chr(0x10000 + index) for index in range(model.config.vocab_size)))
    sampling = sampling or {"temperature": 0}
    return partial(Loaded(model, tokenizer).generate, list(map(tokenizer.decode, prompts)), new, **sampling)


def in_plain_xla(*arguments: Any, **options: Any) -> Callable[[], Any]:
    """`ours`, with the backends of a GPU that is no Hopper."""
    generate = ours(*arguments, **options)

    def call() -> Any:
        with assume_target("gpu"):
            return generate()

    return call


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
    parser.add_argument("--model", choices=MODELS, default="gpt2-124m")
    parser.add_argument("--top-p", type=float, help="sample, in place of taking the likeliest token")
    parser.add_argument("--top-k", type=int, help="sample among this many tokens")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--prompt", type=int, default=128, help="tokens in each prompt")
    parser.add_argument("--new", type=int, default=256, help="tokens to add")
    own = sys.executable if find_spec("transformers") else "none"
    parser.add_argument("--torch-python", default=own, help="a Python with transformers, or none")
    options = parser.parse_args()

    sampling = {name: value for name in ("top_p", "top_k") if (value := getattr(options, name))}
    model, with_peers = random_model(options.model), options.model == "gpt2-124m" and not sampling
    contenders: dict[str, Callable[..., Any]] = {"nnjax": partial(ours, **sampling)}
    if backends.target() == "hopper":
        contenders["nnjax, no kernels"] = partial(in_plain_xla, **sampling)
    if with_peers:
        contenders["bare JAX loop"] = bare_loop
    print(f"{jax.devices()[0].device_kind}, {model.config.compute_dtype()}, jax {jax.__version__}; tokens a second")
    for batch in options.batches:
        prompts = np.random.default_rng(0).integers(
            model.config.vocab_size, size=(batch, options.prompt), dtype=np.int32
        )
        for name, prepare in contenders.items():
            time = milliseconds(prepare(model, prompts, options.new), jax.block_until_ready, calls=1)
            print(f"batch {batch:<4}{name:<24}{1000 * batch * options.new / time:>10,.1f}", flush=True)
        if with_peers and options.torch_python != "none":
            sizes = map(str, (batch, options.prompt, options.new))
            subprocess.run([options.torch_python, "-m", "benchmarks.generate_torch", *sizes], check=True)


if __name__ == "__main__":
    main()
