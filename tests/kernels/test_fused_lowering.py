"""The fused and decoding kernels lower for Hopper. Unlike the interpreter, that checks layouts and memory accesses."""

import re

import jax
import jax.numpy as jnp
import pytest

import pallas_kernels
from pallas_kernels import assume_target
from pallas_kernels.decode_linear.api import decode_linear
from pallas_kernels.product.fp8 import quantize

pytestmark = pytest.mark.slow


def like(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def kernels(function, *arguments):
    with assume_target("hopper"), jax.default_device("cpu"):
        text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    return set(re.findall(r"([a-z_]+)_mosaic_gpu\\00", text)) - {"stable"}  # a dialect, and no kernel


@pytest.mark.parametrize(("width", "gated", "fp8"), [(768, False, True), (896, True, False)])
def test_a_block_and_its_loss(width, gated, fp8):
    def loss(x, vector, square, up, down, head, labels):
        x, y = pallas_kernels.residual_norm(x, vector, vector, eps=1e-5)
        x = sum(pallas_kernels.linear(y, *[(square, vector)] * 3, fp8=fp8), x)
        gate = up if gated else None
        x = pallas_kernels.feed_forward(x, up, (down, vector), gate=gate, activation="silu", residual=x, fp8=fp8)
        return pallas_kernels.linear_cross_entropy(x, head, labels, fp8=fp8)

    weights = like(width), like(width, width), (like(width, 3072), like(3072)), like(3072, width), like(width, 50257)
    found = kernels(jax.value_and_grad(loss, range(6)), like(8200, width), *weights, like(8200, dtype=jnp.int32))
    with_gradients = {name + suffix for name in ("norm", "linear", "feed_forward") for suffix in ("", "_gradient")}
    assert found == with_gradients | {"head"} | ({"quantize"} if fp8 else set())


@pytest.mark.parametrize("width", [64, 320, 896, 1280, 4096])
def test_rounding_to_fp8(width):
    assert kernels(quantize, like(2**16, width)) == {"quantize"}


@pytest.mark.parametrize("width", [64, 128, 576, 2048, 8192])
def test_decoding_behind_a_norm(width):
    def project(x, kernel, vector):
        return decode_linear(x, (kernel, None), norm=(vector, vector, 1e-5))

    assert kernels(project, like(3, width), like(width, 256), like(width)) == {"decode_linear"}
