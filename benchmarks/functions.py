"""Each public op, layer, loss and simple optimizer beside its peer in JAX, Flax or optax.

    python -m benchmarks.functions [PART_OF_A_NAME ...]

Unless its name says otherwise, a row is one jitted call that computes the output and its gradients, in bfloat16 on an
accelerator and float32 on a CPU. Attention, Muon, whole training steps and generation have benchmarks of their own.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx

import nnjax
from benchmarks.timing import in_turns, milliseconds
from benchmarks.train_cases import Case
from benchmarks.train_jax import Transformer, model_config, rotate
from nnjax import layers, losses, ops, optim

Call = Callable[[], Any]
Pair = Callable[[], tuple[Call, Call]]


class Size(NamedTuple):
    batch: int
    length: int
    width: int
    heads: int
    classes: int

    def __str__(self) -> str:
        return f"{self.batch}×{self.length}×{self.width}"


SMALL, LARGE_FOR_A_CPU, LARGE = Size(3, 50, 96, 3, 301), Size(4, 330, 320, 5, 5003), Size(14, 1100, 1280, 10, 32003)


def both_passes(function: Callable[..., Any], *arrays: Any, **constants: Any) -> Call:
    def passes(arrays: Any, constants: Any, slope: Any) -> Any:
        output, pull = jax.vjp(partial(function, **constants), *arrays)
        return output, pull(slope)

    output = jax.eval_shape(function, *arrays, **constants)
    return partial(jax.jit(passes), arrays, constants, _normal(*output.shape, dtype=output.dtype))


def functions(size: Size, dtype: Any) -> Iterator[tuple[str, str, Pair]]:
    """Names of ours and of the peer, and what makes the two calls."""
    x, gains = _normal(*size[:3], dtype=dtype), _normal(size.width)
    heads, table = x.reshape(*size[:2], size.heads, -1), _normal(size.width, size.classes) / size.width**0.5
    labels, key = jnp.asarray(np.random.default_rng(0).integers(size.classes, size=size[:2])), jax.random.key(0)

    def pair(ours: Any, theirs: Any, *arrays: Any, **constants: Any) -> Pair:
        return lambda: (both_passes(ours, *arrays, **constants), both_passes(theirs, *arrays, **constants))

    def entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels).mean()

    for name in "relu", "gelu", "silu", "softmax", "log_softmax":
        yield f"ops.{name}", "jax.nn", pair(getattr(ops, name), getattr(jax.nn, name), x)
    yield "ops.quick_gelu", "jax.nn", pair(ops.quick_gelu, lambda x: x * jax.nn.sigmoid(1.702 * x), x)
    gates = [_normal(size.width, 2 * size.width, dtype=dtype) / size.width**0.5] * 2
    yield "ops.swiglu", "jax.nn", pair(ops.swiglu, lambda x, a, b: jax.nn.silu(x @ a) * (x @ b), x, *gates)
    yield "ops.rope", "jax.numpy", pair(lambda x: ops.rope(x, jnp.arange(size.length), layout="half"), rotate, heads)
    dropout = linen.Dropout(0.1, deterministic=False)
    ours, theirs = partial(ops.dropout, rate=0.1), lambda x, key: dropout.apply({}, x, rng=key)
    yield "ops.dropout", "Flax", pair(ours, theirs, x, key=key)
    target = x + gains.astype(dtype)[None, None]
    yield "losses.mse", "optax", pair(losses.mse, lambda x, y: optax.squared_error(x, y).mean(), x, target)
    yield "losses.cross_entropy", "optax", pair(losses.cross_entropy, entropy, x @ table.astype(dtype), labels=labels)
    ours, theirs = losses.linear_cross_entropy, lambda x, table, labels: entropy(x @ table.astype(dtype), labels)
    yield "losses.linear_cross_entropy", "optax", pair(ours, theirs, x, table, labels=labels)


def layer_pairs(size: Size, dtype: Any) -> Iterator[tuple[str, str, Pair]]:
    x, key, width = _normal(*size[:3], dtype=dtype), jax.random.key(0), size.width
    dense = partial(linen.Dense, dtype=dtype)

    def pair(name: str, arguments: tuple[Any, ...], peer: Any, inputs: jax.Array = x, **options: Any) -> Any:
        def calls() -> tuple[Call, Call]:
            ours, theirs = getattr(layers, name).init(*arguments, **options), peer.init(key, inputs)
            applied = lambda layer, x: layer(x), lambda state, x: peer.apply(state, x, mutable="batch_stats")[0]
            if jnp.issubdtype(inputs.dtype, jnp.integer):
                return both_passes(applied[0], ours, x=inputs), both_passes(applied[1], theirs, x=inputs)
            return both_passes(applied[0], ours, inputs), both_passes(applied[1], theirs, inputs)

        return f"layers.{name}", "Flax", calls

    def attention(causal: bool) -> linen.Module:
        def attend(query: jax.Array, key: jax.Array, value: jax.Array, **_: Any) -> jax.Array:
            backend = "cudnn" if jax.default_backend() == "gpu" else "xla"
            return jax.nn.dot_product_attention(query, key, value, is_causal=causal, implementation=backend)

        return linen.MultiHeadDotProductAttention(size.heads, dtype=dtype, attention_fn=attend)

    tokens = jnp.asarray(np.random.default_rng(0).integers(size.classes, size=size[:2]))
    side = 8 * round(size.length**0.5)
    images, patches = _normal(size.batch, side, side, 3, dtype=dtype), linen.Conv(width, (8, 8), 8, dtype=dtype)
    feed_forward = linen.Sequential([dense(4 * width), linen.gelu, dense(width)])
    yield pair("Linear", (key, width, 3 * width), dense(3 * width))
    yield pair("Embedding", (key, size.classes, width), linen.Embed(size.classes, width), tokens)
    yield pair("LayerNorm", (width,), linen.LayerNorm(dtype=dtype))
    yield pair("RMSNorm", (width,), linen.RMSNorm(dtype=dtype))
    yield pair("BatchNorm", (width,), linen.BatchNorm(use_running_average=False, dtype=dtype))
    yield pair("PatchEmbedding", (key, side, 8, width), patches, images, channels=3)
    yield pair("FeedForward", (key, width, 4 * width), feed_forward, activation="gelu_tanh")
    yield pair("MultiHeadAttention", (key, width, size.heads), attention(causal=False))
    yield pair("CausalSelfAttention", (key, width, size.heads), attention(causal=True))


def models_and_optimizers(size: Size, _: Any) -> Iterator[tuple[str, str, Pair]]:
    sizes = {"width": size.width, "heads": size.heads, "key_heads": size.heads, "hidden": 4 * size.width}
    case = Case(family="gpt2", batch=size.batch, length=size.length, blocks=2, outputs=size.classes, **sizes)
    tokens, peer = jnp.asarray(case.examples()[0]), Transformer(case)
    ours = partial(nnjax.GPT, model_config(case), rngs=nnx.Rngs(0))
    theirs = partial(peer.init, jax.random.key(0), tokens[:1])

    def forward(wrap: Any) -> tuple[Call, Call]:
        return partial(wrap(nnjax.GPT.__call__), ours(), tokens), partial(wrap(peer.apply), theirs(), tokens)

    def step(rule: optax.GradientTransformation) -> Call:
        @partial(jax.jit, donate_argnums=0)
        def update(carry: Any, gradients: Any) -> Any:
            updates, state = rule.update(gradients, carry[1], carry[0])
            return optax.apply_updates(carry[0], updates), state

        def call() -> Any:
            nonlocal carry
            carry = update(carry, gradients)
            return carry

        gradients = theirs()
        carry = theirs(), rule.init(gradients)
        return call

    yield "GPT, making one", "Flax", lambda: (ours, theirs)
    yield "GPT, forward without jit", "Flax", partial(forward, lambda function: function)
    yield "GPT, forward", "Flax", partial(forward, jax.jit)
    for name, rule in {"sgd": optax.sgd, "sgd_momentum": partial(optax.sgd, momentum=0.9), "adam": optax.adam}.items():
        rules = getattr(optim, name)(1e-3), rule(1e-3)
        yield f"optim.{name}, a step", "optax", lambda rules=rules: (step(rules[0]), step(rules[1]))


def rows(size: Size) -> Iterator[tuple[str, str, Pair]]:
    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    for group in functions, layer_pairs, models_and_optimizers:
        yield from group(size, dtype)


def cells(calls: tuple[Call, Call], budget_ms: float = 50) -> str:
    """Our time, the peer's, and the speed-up. Slow calls are repeated less."""
    repeats = max(1, min(50, round(budget_ms / milliseconds(calls[1], jax.block_until_ready, calls=1, rounds=1))))
    ours, theirs = in_turns(calls, jax.block_until_ready, repeats)
    return f"{ours:.3g} / {theirs:.3g} | {theirs / ours:.2f}"


def _normal(*shape: int, dtype: Any = jnp.float32) -> jax.Array:
    return jax.random.normal(jax.random.key(0), shape, dtype)


def main(wanted: list[str]) -> None:
    sizes = SMALL, LARGE_FOR_A_CPU if jax.default_backend() == "cpu" else LARGE
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}; milliseconds for nnjax / the peer\n")
    print("| Function | Peer | {} | Speed-up | {} | Speed-up |\n".format(*sizes) + "| --- " * 6 + "|")
    for (name, peer, small), (_, _, large) in zip(*map(rows, sizes), strict=True):
        if not wanted or any(part in name for part in wanted):
            print(f"| `{name}` | {peer} | {cells(small())} | {cells(large())} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
