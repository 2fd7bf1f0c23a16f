"""The contenders of the training benchmark that run in JAX: nnjax, and the same models in plain Flax with cuDNN."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen

import nnjax
from benchmarks.train_cases import LEARNING_RATE, PATCH, Case, Step
from nnjax.models import ModelConfig, build_model
from nnjax.training import Layout, classification, next_token
from nnjax.training.optimizer import OptimizerConfig
from nnjax.training.step import State, make_train_step, split
from pallas_kernels.compiling import compiling_kernels


def ours(case: Case, optimizer: str = "muon_adamw", **model_options: Any) -> Step:
    """The step of `nnjax train`, with its schedule and its guard against gradients that are not finite."""
    graph, weights = split(build_model(model_config(case, **model_options)))
    rule = OptimizerConfig(name=optimizer, learning_rate=LEARNING_RATE).build(steps=10_000)
    objective = classification() if case.family == "vit" else next_token()
    step = make_train_step(graph, rule, objective, Layout(jax.devices()[:1]))
    state = State(weights, jax.jit(rule.init)(weights.params))
    return _warmed(step, state, (jax.device_put(case.examples()), 1), lambda outcome: float(outcome.loss.mean))


def model_config(case: Case, **options: Any) -> ModelConfig:
    options |= {"d_model": case.width, "num_heads": case.heads, "d_ff": case.hidden, "num_layers": case.blocks}
    if case.family == "vit":
        images = {"image_size": case.image_size, "channels": 3, "patch_size": PATCH, "num_classes": case.outputs}
        return nnjax.ViTConfig(**images, positions="learned", activation="gelu_tanh", **options)
    options |= {"vocab_size": case.outputs, "seq_len": case.length, "num_kv_heads": case.key_heads, "tied_head": True}
    if case.family == "gpt2":
        return nnjax.GPTConfig(activation="gelu_tanh", **options)
    return nnjax.GPTConfig(activation="swiglu", norm="rms", bias=False, positions="rope", rope_layout="half", **options)


def flax(case: Case, muon: bool = False) -> Step:
    model, batch = Transformer(case), jax.device_put(case.examples())
    rule = optax.adamw(LEARNING_RATE)
    if muon:
        rule = optax.contrib.muon(LEARNING_RATE, consistent_rms=0.2, muon_weight_dimension_numbers=_block_matrices)
    rule = optax.chain(optax.clip_by_global_norm(1.0), rule)

    def score(params: Any, inputs: jax.Array, targets: jax.Array) -> jax.Array:
        logits = model.apply(params, inputs).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    @partial(jax.jit, donate_argnums=0)
    def step(state: Any, inputs: jax.Array, targets: jax.Array) -> tuple[Any, jax.Array]:
        params, moments = state
        loss, gradients = jax.value_and_grad(score)(params, inputs, targets)
        updates, moments = rule.update(gradients, moments, params)
        return (optax.apply_updates(params, updates), moments), loss

    params = model.init(jax.random.key(0), batch[0][:1])
    return _warmed(step, (params, jax.jit(rule.init)(params)), batch, float)


class Transformer(linen.Module):
    """float32 weights, with bfloat16 products and cuDNN's attention on a GPU."""

    case: Case

    @linen.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        case, on_gpu = self.case, jax.default_backend() == "gpu"
        llama, dtype = case.family == "llama", jnp.bfloat16 if on_gpu else jnp.float32
        dense = partial(linen.Dense, dtype=dtype, use_bias=not llama)
        norm = partial(linen.RMSNorm if llama else linen.LayerNorm, dtype=dtype)
        if case.family == "vit":
            side = case.image_size // PATCH
            patches = inputs.reshape(-1, side, PATCH, side, PATCH, 3).swapaxes(2, 3)
            x = dense(case.width, name="patches")(patches.reshape(len(inputs), case.length, -1))
        else:
            table = linen.Embed(case.padded_vocabulary, case.width, dtype=dtype)
            x = table(inputs)
        if not llama:
            x += self.param("positions", linen.initializers.normal(0.02), (1, *x.shape[1:])).astype(dtype)
        for _ in range(case.blocks):
            heads = case.heads + 2 * case.key_heads
            fused = dense(heads * case.width // case.heads)(norm()(x)).reshape(*x.shape[:2], heads, -1)
            q, k, v = jnp.split(fused, [case.heads, case.heads + case.key_heads], 2)
            q, k = (rotate(q), rotate(k)) if llama else (q, k)
            mixed = jax.nn.dot_product_attention(
                q, k, v, is_causal=case.family != "vit", implementation="cudnn" if on_gpu else "xla"
            )
            x += dense(case.width)(mixed.reshape(x.shape))
            y = norm()(x)
            up = dense(case.hidden)(y)
            x += dense(case.width)(linen.silu(dense(case.hidden)(y)) * up if llama else linen.gelu(up))
        x = norm()(x)
        return dense(case.outputs, name="head")(x.mean(1)) if case.family == "vit" else table.attend(x)


def rotate(x: jax.Array) -> jax.Array:
    first, second = jnp.split(x, 2, -1)
    frequencies = 10000.0 ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False)
    angles = jnp.outer(jnp.arange(x.shape[1]), frequencies)[None, :, None]
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def _block_matrices(params: Any) -> Any:
    def axes(path: Any, array: jax.Array) -> Any:
        in_block = array.ndim == 2 and "Dense" in jax.tree_util.keystr(path)
        return optax.contrib.MuonDimensionNumbers() if in_block else None

    return jax.tree.map_with_path(axes, params)


def _warmed(step: Any, state: Any, arguments: tuple[Any, ...], loss_of: Callable[[Any], float]) -> Step:
    """Compiling includes tracing. Memory is the compiler's count of the arguments and all temporary arrays."""
    jax.block_until_ready(state)
    start = time.perf_counter()
    with compiling_kernels(lowered := step.lower(state, *arguments)):
        compiled = lowered.compile()
    seconds, memory = time.perf_counter() - start, compiled.memory_analysis()

    def call() -> Any:
        nonlocal state
        state, outcome = compiled(state, *arguments)
        return outcome

    loss_of(call())
    return Step(call, loss_of, (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 2**30, seconds)
