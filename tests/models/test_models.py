import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import nnjax
from nnjax import losses
from nnjax.models import build_model
from tests import oracles
from tests.helpers import (
    assert_close,
    assert_gradient_matches_differences,
    cast,
    gpt_config,
    jit,
    mlp_config,
    normal,
    random_model,
    vit_config,
)

TOKENS = np.random.default_rng(0).integers(11, size=(2, 8))
IMAGES = normal(3, 4, 6, 3)
GPTS = {
    "learned": gpt_config(),
    "sinusoidal": gpt_config(positions="sinusoidal", activation="gelu_tanh", tied_head=True),
    "rope": gpt_config(
        positions="rope", rope_layout="half", norm="rms", activation="swiglu", num_kv_heads=1, bias=False
    ),
    "modern": gpt_config(positions="rope", qk_norm=True, activation="relu_squared", remat=True),
    "alibi": gpt_config(positions="alibi", activation="relu", dropout=0.5),
}
MODELS = {
    **{name: (config, oracles.gpt, TOKENS) for name, config in GPTS.items()},
    "vit": (vit_config(), oracles.vit, IMAGES),
    "vit_class_token": (vit_config(class_token=True, positions="learned", activation="gelu_erf"), oracles.vit, IMAGES),
    "mlp": (mlp_config(), oracles.mlp, IMAGES),
}
call = jit(lambda model, inputs, **options: model(inputs, **options))


@pytest.mark.parametrize("name", MODELS)
def test_matches_the_oracle_in_float64(name):
    config, oracle, inputs = MODELS[name]
    model = cast(random_model(config), np.float64)
    with jax.enable_x64():
        assert_close(call(model, inputs.copy()), oracle(nnx.as_pure(model), inputs), 1e-13)


@pytest.mark.parametrize(
    ("make", "oracle", "inputs"),
    [(gpt_config, oracles.gpt, TOKENS), (vit_config, oracles.vit, IMAGES), (mlp_config, oracles.mlp, IMAGES)],
)
def test_computes_in_bfloat16_on_request(make, oracle, inputs):
    model = random_model(make(dtype="bfloat16"))
    logits = call(model, inputs)
    assert logits.dtype == jnp.bfloat16
    assert_close(logits, oracle(nnx.as_pure(model), inputs), 5e-2)


@pytest.mark.parametrize("name", ["sinusoidal", "modern", "vit_class_token", "mlp"])
def test_gradients(name):
    config, oracle, inputs = MODELS[name]
    model = cast(random_model(config), np.float64)
    with jax.enable_x64():
        gradient = jit(jax.grad(lambda model, inputs: jnp.sin(model(inputs)).sum()))(model, inputs.copy())
    assert_gradient_matches_differences(gradient, lambda at: np.sin(oracle(nnx.as_pure(at), inputs)).sum(), model)


@pytest.mark.parametrize("name", GPTS)
def test_packed_and_padded_documents_equal_separate_ones(name):
    model = random_model(GPTS[name])
    ids = np.array([[7, 7, 7, 2, 2, 2, 2, -1], [-1, -1, -1, -1, -1, 0, 0, 0]])
    logits = np.asarray(call(model, np.where(ids < 0, -100, TOKENS), segment_ids=ids))
    for document in np.s_[:1, :3], np.s_[:1, 3:7], np.s_[1:, 5:]:
        assert_close(logits[document], oracles.gpt(nnx.as_pure(model), TOKENS[document]))


def test_padding_inside_a_document_and_ids_of_64_bits():
    model, ids = random_model(gpt_config(num_layers=1)), np.array([[7, 7, 7, -1, 7, 7, 9, 9]]) << 32
    logits = np.asarray(model(TOKENS[:1], segment_ids=ids))
    for document in [0, 1, 2, 4, 5], [6, 7]:
        assert_close(logits[:, document], oracles.gpt(nnx.as_pure(model), TOKENS[:1, document]))


def test_explicit_positions_and_tokens_out_of_range():
    model, positions = random_model(gpt_config()), np.arange(8)[::-1]
    logits = call(model, TOKENS, positions=positions)
    table = model.position_embedding.table.embedding
    table.set_value(table.get_value()[positions])
    assert_close(logits, oracles.gpt(nnx.as_pure(model), TOKENS))
    assert np.isnan(call(model, np.full_like(TOKENS, 11), positions=positions)).all()


@pytest.mark.parametrize(("make", "inputs"), [(gpt_config, TOKENS), (vit_config, IMAGES), (mlp_config, IMAGES)])
def test_dropout_follows_the_key(make, inputs):
    model = random_model(make(dropout=0.3))
    first, again, other = (call(model, inputs, key=jax.random.key(seed)) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, other)


def test_batch_norm_updates_in_training_and_separates_examples_afterwards():
    model = random_model(vit_config(norm="batch", num_layers=1))
    logits, trained = jit(lambda model: (model(IMAGES, key=jax.random.key(0)), model))(model)
    pure = nnx.as_pure(model)
    assert_close(logits, oracles.vit(pure, IMAGES))
    first_input = oracles.patch_embedding(pure.patch_embedding, IMAGES) + oracles.sinusoids(6, 8)
    before, after = pure.statistics.blocks[0][0], nnx.as_pure(trained).statistics.blocks[0][0]
    assert_close(after.mean, 0.9 * before.mean + 0.1 * first_input.mean((0, 1)))
    assert_close(
        np.asarray(call(trained, IMAGES * [[[[1]]], [[[5]]], [[[0]]]]))[0], np.asarray(call(trained, IMAGES))[0]
    )


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("name", ["rope", "vit_class_token"])
def test_a_batch_split_over_devices_gives_the_same_logits(name, axis_type):
    config, oracle, inputs = MODELS[name]
    model, mesh = random_model(config), jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh), jax.default_device("cpu"):
        logits = call(model, jax.device_put(inputs[:2], jax.P("data")))
        loss = jit(lambda logits: losses.cross_entropy(logits, jnp.zeros_like(logits[..., 0], int)))(logits)
    assert_close(loss, -np.log(oracles.softmax(np.asarray(logits))[..., 0]).mean())
    assert logits.sharding.spec[0] == "data"
    assert_close(logits, oracle(nnx.as_pure(model), inputs[:2]))


def test_trains_with_flax_own_tools():
    model = nnjax.GPT(gpt_config(num_layers=1, tied_head=True), rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.01), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda model: losses.cross_entropy(model(TOKENS), TOKENS[::-1]))(model)
        optimizer.update(model, gradients)
        return loss

    assert step(model, optimizer) > step(model, optimizer)


def test_forward_mode_on_the_references():
    """The length is past the point where attention starts to use its own backward pass."""
    model, tokens = random_model(gpt_config(num_layers=1, seq_len=600)), np.zeros((1, 600), int)

    def tangent(model):
        return jax.jvp(lambda model: model(tokens), [model], [model])[1]

    jax.eval_shape(lambda model: model(tokens), model)
    with nnjax.use_references():
        slope = jit(tangent)(model)
    ahead, behind = (jax.tree.map(lambda w, f=f: f * w.astype(float), nnx.as_pure(model)) for f in (1 + 1e-6, 1 - 1e-6))
    assert_close(slope, (oracles.gpt(ahead, tokens) - oracles.gpt(behind, tokens)) / 2e-6, 1e-4)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: gpt_config(norm="batch"), "would leak later tokens"),
        (lambda: gpt_config(positions="rotary"), "positions is 'rotary'. Choose one of 'learned'"),
        (lambda: gpt_config(num_layers=2.5), "num_layers is 2.5, but must be a whole number"),
        (lambda: vit_config(patch_size=4), "patch_size 4 does not divide images of 4×6"),
        (lambda: mlp_config(hidden_sizes=[4, 0]), "hidden_sizes[1] is 0"),
        (lambda: build_model(gpt_config())(TOKENS[0]), "tokens has shape [8], but must have shape [batch, length]"),
        (lambda: build_model(gpt_config(seq_len=4))(TOKENS), "length 8, but only 4 positions"),
        (lambda: build_model(mlp_config())(IMAGES.swapaxes(1, 2)), "must have shape [batch, 4, 6, 3]"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jax.eval_shape(mistake)


@pytest.mark.gpu
def test_default_gpu_gradients_match_the_float32_references():
    sizes = {"d_model": 256, "num_heads": 4, "num_kv_heads": 2, "seq_len": 256, "positions": "rope"}
    tokens = np.random.default_rng(0).integers(11, size=(4, 257))
    gradient = jax.jit(jax.grad(lambda model: losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])))
    fast = gradient(build_model(gpt_config(**sizes, dtype="auto")))
    with nnjax.use_references():
        exact = gradient(build_model(gpt_config(**sizes)))
    for actual, expected in zip(jax.tree.leaves(fast), jax.tree.leaves(exact), strict=True):
        assert expected.ndim == 1 or np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)
