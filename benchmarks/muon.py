"""Time one optimizer step, `optax.apply_updates` included, beside its peers.

python -m benchmarks.muon                  # every workload that suits the device
python -m benchmarks.muon gpt2-124m odd    # some of them
"""

import argparse
import itertools
import math
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.timing import milliseconds
from nnjax import optim

Shapes = list[tuple[int, ...]]

RATE = 1e-3
LAPS = 5  # the contenders take turns, because the machine's speed drifts
WORKLOADS: dict[str, Shapes] = {
    "tiny": [(16, 16), (16, 64), (64, 16)] * 2,
    "small": ([(128, 128)] * 4 + [(128, 512), (512, 128)]) * 4,
    "odd": [(333, 333), (333, 1001), (1001, 333)] * 3,
    "very-wide": [(128, 32768), (50257, 64)],
    "all-different": [(96 + 80 * i, 700 - 72 * i) for i in range(6)],
    "one-matrix": [(1024, 1024)],
    "gpt2-124m": ([(768, 768)] * 4 + [(768, 3072), (3072, 768)]) * 12,
    "llama-1b": ([(2048, 2048), (2048, 512), (2048, 8192)] * 2 + [(8192, 2048)]) * 16,
}
TOO_LARGE_FOR_A_CPU = {"gpt2-124m", "llama-1b"}


class Contender(NamedTuple):
    shapes: Shapes
    init: Callable[..., Any]
    step: Callable[..., Any]  # from (params, state, grads) to (params, state)

    def lower(self) -> jax.stages.Lowered:
        params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in self.shapes]
        return jax.jit(self.step, donate_argnums=(0, 1)).lower(params, jax.eval_shape(self.init, params), params)

    def stepper(self, compiled: jax.stages.Compiled) -> Callable[[], Any]:
        """A function that takes the next step, with random weights and gradients."""
        keys = map(jax.random.key, itertools.count())
        params, grads = ([jax.random.normal(next(keys), shape) for shape in self.shapes] for _ in range(2))
        carry = params, self.init(params)

        def take_step() -> Any:
            nonlocal carry
            carry = compiled(*carry, grads)
            return carry

        return take_step


def transformation(optimizer: optax.GradientTransformation, shapes: Shapes) -> Contender:
    def step(params: Any, state: Any, grads: Any) -> Any:
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return Contender(shapes, optimizer.init, step)


def stacked_by_hand(shapes: Shapes) -> Contender:
    """Muon in bfloat16 on weights that are stored stacked and wide, so that it gathers and transposes nothing."""

    def move(weights: jax.Array, direction: jax.Array) -> jax.Array:
        x = (direction / (jnp.linalg.norm(direction, axis=(1, 2), keepdims=True) + 1e-7)).astype(jnp.bfloat16)
        for _ in range(5):
            a = x @ x.mT
            x = 3.4445 * x + (-4.775 * a + 2.0315 * (a @ a)) @ x
        return weights - RATE * 0.2 * math.sqrt(x.shape[2]) * x

    def step(params: Any, state: Any, grads: Any) -> Any:
        state = jax.tree.map(lambda v, g: 0.95 * v + g, state, grads)
        return jax.tree.map(lambda p, v, g: move(p, g + 0.95 * v), params, state, grads), state

    counts = Counter((min(shape), max(shape)) for shape in shapes)
    return Contender([(count, *shape) for shape, count in counts.items()], optax.tree.zeros_like, step)


def contenders(shapes: Shapes) -> dict[str, Contender]:
    optimizers = {
        "muon": optim.muon(RATE),
        "optax muon": optax.contrib.muon(RATE, consistent_rms=0.2),
        "adamw": optim.adamw(RATE),
        "optax adamw": optax.adamw(RATE, weight_decay=0.01),
        "adam": optim.adam(RATE),
        "optax adam": optax.adam(RATE),
    }
    steps = {name: transformation(optimizer, shapes) for name, optimizer in optimizers.items()}
    return {"muon by hand": stacked_by_hand(shapes), **steps}


def main() -> None:
    on_cpu = jax.default_backend() == "cpu"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    chosen = parser.parse_args().workloads or [w for w in WORKLOADS if not (on_cpu and w in TOO_LARGE_FOR_A_CPU)]
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, optax {optax.__version__}; milliseconds a step")
    for workload in chosen:
        entries = contenders(WORKLOADS[workload])
        with ThreadPoolExecutor() as pool:
            programs = list(pool.map(jax.stages.Lowered.compile, map(Contender.lower, entries.values())))
        size = sum(map(math.prod, WORKLOADS[workload]))
        calls = (2 if size > 10**5 else 50) if on_cpu else (5 if size > 10**6 else 50)
        laps = [
            [
                milliseconds(entry.stepper(program), jax.block_until_ready, calls)
                for entry, program in zip(entries.values(), programs, strict=True)
            ]
            for _ in range(LAPS)
        ]
        times = dict(zip(entries, np.median(laps, axis=0), strict=True))
        print(f"{workload:14}", " | ".join(f"{name} {time:.3f}" for name, time in times.items()), flush=True)


if __name__ == "__main__":
    main()
