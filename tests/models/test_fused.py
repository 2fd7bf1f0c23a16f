"""Whole models with every fused kernel, and with rematerialisation, against the plain definitions."""

import dataclasses

import jax
import numpy as np
import pytest

import nnjax
from nnjax.models import build_model
from nnjax.training import classification, next_token
from pallas_kernels import backends
from tests.helpers import gpt_config

SIZES = {"d_model": 512, "num_heads": 8, "d_ff": 1536, "num_layers": 2}
TEXT = {**SIZES, "vocab_size": 5003, "seq_len": 512}
CONFIGS = {
    "gpt2": nnjax.GPTConfig(**TEXT, activation="gelu_tanh", tied_head=True),
    "modern": nnjax.GPTConfig(
        **TEXT, positions="rope", norm="rms", activation="swiglu", num_kv_heads=2, qk_norm=True, bias=False, remat=True
    ),
    "vit": nnjax.ViTConfig(
        **SIZES, image_size=28, patch_size=2, num_classes=10, class_token=True, activation="gelu_erf"
    ),
}


def differentiate(config):
    """A lowered function of nothing but the model, and the model."""
    rng, model = np.random.default_rng(0), build_model(config)
    if config.kind == "vit":
        objective, batch = classification(), (rng.standard_normal((44, 28, 28, 1), "f4"), rng.integers(10, size=44))
    else:
        tokens = rng.zipf(1.3, (16, config.seq_len + 1)) % config.vocab_size
        objective, batch = next_token(), (tokens[:, :-1], tokens[:, 1:])
    function = jax.jit(jax.value_and_grad(lambda model: objective(model, batch, jax.random.key(0))["loss"].mean))
    return function.lower(model), model


def results(config):
    lowered, model = differentiate(config)
    return lowered.as_text(debug_info=True), [np.asarray(x) for x in jax.tree.leaves(lowered.compile()(model))]


@pytest.mark.gpu
@pytest.mark.skipif(backends.hopper_refusal() is not None, reason="needs a Hopper GPU")
@pytest.mark.parametrize(("name", "fp8"), [*((name, False) for name in CONFIGS), ("gpt2", True)])
def test_fused_kernels_round_no_worse_than_the_unfused_model(name, fp8):
    config = CONFIGS[name]
    text, fused = results(dataclasses.replace(config, fp8=fp8))
    with nnjax.use_references():
        unfused, exact = (results(dataclasses.replace(config, dtype=dtype))[1] for dtype in ("bfloat16", "float32"))
    assert all(f"{kernel}_gradient" in text for kernel in ("norm", "linear", "feed_forward"))
    assert ("f8E4M3" in text) == fp8
    np.testing.assert_allclose(fused[0], exact[0], rtol=2e-3)
    roundings = 16 if fp8 else 2  # E4M3 has three bits after the point, and bfloat16 seven
    for ours, plain, truth in zip(fused[1:], unfused[1:], exact[1:], strict=True):
        assert np.linalg.norm(ours - truth) <= roundings * (
            np.linalg.norm(plain - truth) + 2**-9 * np.linalg.norm(truth)
        )


@pytest.mark.slow
def test_remat_keeps_the_gradients_and_saves_memory():
    config = gpt_config(d_model=64, d_ff=256, num_layers=6, seq_len=64, dropout=0.1)
    gradients, kept = [], []
    for remat in (False, True):
        lowered, model = differentiate(dataclasses.replace(config, remat=remat))
        gradients.append(jax.tree.leaves(lowered.compile()(model)))
        pullback = jax.eval_shape(lambda m: jax.vjp(lambda m: m(np.zeros((16, 64), int)), m)[1], model)
        kept.append(sum(x.size for x in jax.tree.leaves(pullback)))
    for plain, recomputed in zip(*gradients, strict=True):
        np.testing.assert_allclose(recomputed, plain, atol=1e-6)
    assert kept[1] < kept[0] / 4
