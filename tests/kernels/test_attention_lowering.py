"""The kernels lower for their hardware from any machine, which checks layouts, primitives and shared memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import assume_target, attention
from pallas_kernels.attention import tpu


def lowered(target, shape, documents=False, **options):
    """The text of both passes, with the backend that is chosen by default."""
    batch, length, heads, key_heads, width = shape
    q, k = (jax.ShapeDtypeStruct((batch, length, h, width), jnp.bfloat16) for h in (heads, key_heads))
    ids = jax.ShapeDtypeStruct((batch, length), jnp.int32) if documents else None

    def both_passes(q, k, v, ids):
        out, pullback = jax.vjp(jax.checkpoint(functools.partial(attention, segment_ids=ids, **options)), q, k, v)
        return pullback(out)

    with assume_target(target):
        traced = jax.jit(both_passes).trace(q, k, k, ids)
        return traced.lower(lowering_platforms=({"hopper": "cuda", "tpu": "tpu"}[target],)).as_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "options", "kernels"),
    [
        ((2, 8192, 32, 8, 128), {"causal": True}, ["forward", "dkv"]),
        ((16, 197, 12, 12, 64), {}, ["forward", "dq", "dkv"]),
        ((2, 700, 4, 2, 192), {"documents": True, "causal": True}, ["forward", "dq", "dkv"]),
        ((8, 1025, 4, 1, 248), {"documents": True, "window": 99, "alibi_slopes": np.ones(4)}, ["forward", "dq", "dkv"]),
    ],
)
def test_hopper(shape, options, kernels):
    text = lowered("hopper", shape, **options)
    assert [name for name in ("forward", "dq", "dkv") if f"attention_{name}" in text] == kernels
    assert f"{shape[1]}x{shape[1]}x" not in text


@pytest.mark.parametrize("shape", [(2, 2048, 8, 2, 128), (3, 197, 4, 4, 72)])
@pytest.mark.parametrize("masked", [False, True])
def test_tpu(shape, masked):
    options = {"documents": True, "causal": True, "window": 99, "alibi_slopes": np.ones(shape[2])} if masked else {}
    assert lowered("tpu", shape, **options).count("tpu_custom_call") >= 3


@pytest.mark.parametrize("width", [8, 128, 256, 1024])
def test_tpu_blocks_fit_the_vector_memory(width):
    assert tpu.vmem_bytes(tpu.block_size(65536, width), width) <= tpu.VMEM_BUDGET
