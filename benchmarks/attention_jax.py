"""The contenders of the attention benchmark that run in JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.attention_cases import Case
from pallas_kernels import attention

Attend = Callable[..., jax.Array]
wait = jax.block_until_ready


def passes(contender: str, case: Case) -> list[Callable[[], Any]]:
    """Calls that run the forward pass, and both passes, on new inputs."""
    forward, both, constants = _jitted(contender, case)
    q, k, v, d_out = _inputs(jax.random.key(0), tuple(case.shapes()))
    return [lambda: forward(q, k, v, **constants), lambda: both(q, k, v, d_out, **constants)]


@functools.partial(jax.jit, static_argnums=1)
def _inputs(key: jax.Array, shapes: tuple) -> list[jax.Array]:
    return [jax.random.normal(jax.random.fold_in(key, i), shape, jnp.bfloat16) for i, shape in enumerate(shapes)]


@functools.cache
def _jitted(contender: str, case: Case) -> tuple[Callable, Callable, dict]:
    attend, constants = CONTENDERS[contender](case)

    def gradients(q: jax.Array, k: jax.Array, v: jax.Array, d_out: jax.Array, **constants: jax.Array) -> tuple:
        return jax.vjp(functools.partial(attend, **constants), q, k, v)[1](d_out)

    return jax.jit(attend), jax.jit(gradients), jax.device_put(constants)


def nnjax(case: Case, **options: Any) -> tuple[Attend, dict]:
    """The ids and slopes are arguments of the timed call, so all work on them is counted."""
    masks = {"documents": {"segment_ids": case.documents()}, "alibi": {"alibi_slopes": case.slopes()}}
    return functools.partial(attention, causal=case.causal, **options), masks.get(case.mask, {})


def cudnn(case: Case) -> tuple[Attend, dict]:
    if case.mask == "documents":  # cuDNN's packed layout takes each document's length and start, then -1s
        from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

        ids = case.documents()
        starts = np.stack([np.searchsorted(row, np.arange(ids.max() + 2)) for row in ids])
        lengths = np.diff(starts)
        starts[:, 1:][lengths == 0] = lengths[lengths == 0] = -1
        layout = dict.fromkeys(("q_seqlen", "kv_seqlen"), lengths) | dict.fromkeys(("q_offsets", "kv_offsets"), starts)
        return functools.partial(dot_product_attention, scale=case.width**-0.5, mask_type=MaskType.CAUSAL), layout

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        position, bias = jnp.arange(case.length), None
        if case.mask == "alibi":
            bias = jnp.einsum("h,qk->hqk", case.slopes(), position[None] - position[:, None])[None].astype(q.dtype)
        return jax.nn.dot_product_attention(q, k, v, bias, is_causal=case.causal, implementation="cudnn")

    return attend, {}


def tokamax(case: Case) -> tuple[Attend, dict]:
    from absl import flags
    from tokamax._src.ops.attention import api, base

    flags.FLAGS.mark_as_parsed()
    first_key = bias = None
    if case.mask == "documents":
        first_key = jnp.int32([[row.searchsorted(row)] for row in case.documents()])
    if case.mask == "alibi":  # a bias for each key is enough, since softmax ignores a shift of a row
        bias = jnp.float32(np.outer(case.slopes(), np.arange(case.length) - case.length + 1))[None, :, None]
    mask = base.Mask(k_start=first_key, is_causal=case.causal)
    return lambda q, k, v: api.IMPLEMENTATIONS["mosaic_gpu"](q, k, v, bias=bias, mask=mask), {}


CONTENDERS: dict[str, Callable[[Case], tuple[Attend, dict]]] = {
    "nnjax": nnjax,
    "nnjax, deterministic": functools.partial(nnjax, deterministic=True),
    "cuDNN, JAX": cudnn,
    "tokamax": tokamax,
}
