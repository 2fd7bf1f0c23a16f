"""Train a small GPT with our float16 Newton-Schulz and with the plain float32 one, and compare them.

    python -m benchmarks.muon_accuracy TEXT    # a text file, or gzipped JSON Lines with a `text` field

It prints the validation losses, and the errors against the float64 polynomial on the run's gradients.
"""

import argparse
import gzip
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from nnjax import GPT, GPTConfig, losses, optim
from tests.optim.formulas import plain_iteration, relative_error

CONFIG = GPTConfig(vocab_size=256, d_model=128, seq_len=64, num_heads=4, d_ff=512, num_layers=2, positions="rope")
STEPS, BATCH, SEEDS = 400, 16, 3
RATE = optax.warmup_cosine_decay_schedule(0, 6e-3, 20, STEPS)


def read_bytes(path: Path) -> np.ndarray:
    if path.suffix != ".gz":
        return np.fromfile(path, np.uint8)
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        return np.frombuffer("\n".join(json.loads(line)["text"] for line in lines).encode(), np.uint8)


def windows(text: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    starts = random.integers(len(text) - CONFIG.seq_len, size=(count, 1))
    return text[starts + np.arange(CONFIG.seq_len + 1)].astype(np.int32)


def is_hidden(params: Any) -> Any:
    names = optim.parameter_groups(params)["muon"]
    return jax.tree.map_with_path(
        lambda path, _: jax.tree_util.keystr(path, simple=True, separator="/") in names, params
    )


def plain_muon_adamw() -> optax.GradientTransformation:
    def orthogonalise(update: jax.Array, _: Any) -> jax.Array:
        return 0.2 * max(update.shape) ** 0.5 * plain_iteration(update, jnp.float32)

    muon = optax.chain(optax.trace(0.95, nesterov=True), optax.stateless_with_tree_map(orthogonalise))
    halves = optax.partition({True: muon, False: optax.scale_by_adam()}, is_hidden)
    return optax.chain(halves, optax.scale_by_learning_rate(RATE))


def loss(params: Any, tokens: jax.Array) -> jax.Array:
    graph = nnx.graphdef(nnx.eval_shape(lambda: GPT(CONFIG, rngs=nnx.Rngs(0))))
    return losses.cross_entropy(nnx.merge(graph, params)(tokens[:, :-1]), tokens[:, 1:])


def trainer(optimizer: optax.GradientTransformation, text: np.ndarray) -> Callable[[int], tuple[float, list[Any]]]:
    """A function from a seed to the final validation loss and a sample of the hidden matrices' gradients."""
    training, validation = np.split(text, [len(text) * 9 // 10])

    @jax.jit
    def step(params: Any, state: Any, tokens: jax.Array) -> Any:
        grads = jax.grad(loss)(params, tokens)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, grads

    def run(seed: int) -> tuple[float, list[Any]]:
        params = nnx.to_pure_dict(nnx.state(GPT(CONFIG, rngs=nnx.Rngs(seed))))
        state, random, sample = optimizer.init(params), np.random.default_rng(seed), []
        for done in range(STEPS):
            params, state, grads = step(params, state, windows(training, BATCH, random))
            if done % 100 == 0:
                sample += jax.tree.leaves(jax.tree.map(lambda g, h: g if h else None, grads, is_hidden(grads)))
        return float(jax.jit(loss)(params, windows(validation, 512, np.random.default_rng(0)))), sample

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    text = read_bytes(parser.parse_args().text)
    ours = optim.muon_adamw(RATE, weight_decay=0, ns_dtype=jnp.float16)
    for name, optimizer in {"plain float32": plain_muon_adamw(), "nnjax float16": ours}.items():
        final_losses, samples = zip(*map(trainer(optimizer, text), range(SEEDS)), strict=True)
        print(f"{name}: validation loss", *(f"{value:.4f}" for value in final_losses), flush=True)

    grads = jax.device_get(samples[0])
    errors = np.array([relative_error(optim.newton_schulz(g, dtype=jnp.float16), g) for g in grads])
    plain = np.array([relative_error(plain_iteration(g, jnp.bfloat16), g) for g in grads])
    print(
        f"{len(grads)} gradients: median error {np.median(errors):.3f}, plain bfloat16 {np.median(plain):.3f};", end=" "
    )
    print(f"largest ratio {(errors / plain).max():.2f}")


if __name__ == "__main__":
    main()
