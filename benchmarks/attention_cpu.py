"""Time the XLA fold beside `jax.nn.dot_product_attention`, in float32: `python -m benchmarks.attention_cpu`."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from benchmarks.attention_cases import Case
from benchmarks.timing import in_turns
from pallas_kernels import attention

CASES = [
    Case(64, 16, 4, 4, 16, "none"),
    Case(12, 64, 4, 4, 32, "causal"),
    Case(8, 197, 6, 6, 64, "none"),
    Case(4, 256, 8, 2, 64, "causal"),
    Case(4, 300, 4, 4, 64, "none"),
    Case(2, 512, 4, 4, 64, "none"),
    Case(2, 512, 4, 4, 64, "causal"),
    Case(1, 1024, 4, 4, 64, "none"),
    Case(1, 2048, 4, 4, 64, "causal"),
]


def passes(attend: Callable[..., jax.Array], case: Case) -> list[Callable[[], Any]]:
    q, k, v, d_out = (jax.random.normal(jax.random.key(i), shape) for i, shape in enumerate(case.shapes()))
    forward, both = jax.jit(attend), jax.jit(lambda q, k, v, d_out: jax.vjp(attend, q, k, v)[1](d_out))
    return [functools.partial(forward, q, k, v), functools.partial(both, q, k, v, d_out)]


if __name__ == "__main__":
    print("| Shape | Mask | nnjax | `jax.nn` |\n| --- | --- | --- | --- |")
    for case in CASES:
        calls = passes(functools.partial(attention, causal=case.causal), case)
        calls += passes(functools.partial(jax.nn.dot_product_attention, is_causal=case.causal), case)
        times = in_turns(calls, jax.block_until_ready, calls=3, laps=15)
        print("| {} | {:.2f} / {:.2f} | {:.2f} / {:.2f} |".format(case, *times), flush=True)
