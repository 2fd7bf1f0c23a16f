"""Models whose parts the user has replaced, shared or removed."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from nnjax import generation, layers, losses, optim, training
from nnjax.models import build_model
from tests.helpers import assert_close, gpt_config, jit, mlp_config, normal, random_model, vit_config

TOKENS = np.random.default_rng(0).integers(11, size=(4, 8), dtype=np.int32)
IMAGES = normal(2, 4, 6, 3).astype(np.float32)
KEY = jax.random.key(0)


@layers.layer
class Wrapped:
    """Has none of the attributes of what it wraps."""

    inner: object
    gain: float = layers.static(1.0)

    def __call__(self, x):
        return self.gain * self.inner(x)


def doubled(part):
    @layers.layer
    class Doubled(type(part)):
        def __call__(self, x, **options):
            return 2 * type(part).__call__(self, x, **options)

    return Doubled(**vars(part))


def run(model, inputs, **options):
    return jit(lambda model: model(inputs, **options))(model)


def train(model):
    return training.fit(model, optim.sgd(0.1), training.next_token(), lambda _: (TOKENS, TOKENS), steps=1)


@pytest.mark.parametrize("name", ["query", "key", "value", "output"])
def test_any_projection_may_be_wrapped(name):
    attention, x = layers.MultiHeadAttention.init(KEY, 8, 2), normal(2, 3, 8).astype(np.float32)
    wrapped = dataclasses.replace(attention, **{name: Wrapped(getattr(attention, name))})
    assert_close(*(jit(lambda layer: layer(x) + layer(x, x[:, :2]))(each) for each in (wrapped, attention)))


@pytest.mark.parametrize("config", [vit_config(num_layers=1), mlp_config()])
def test_a_classifiers_head_may_be_wrapped(config):
    model = random_model(config)
    expected, model.head = 3 * run(model, IMAGES), nnx.data(Wrapped(model.head, 3.0))
    assert_close(run(model, IMAGES), expected)


@pytest.mark.parametrize("change", [doubled, lambda head: Wrapped(head, 3.0)])
def test_the_objective_scores_the_users_own_head(change):
    model = random_model(gpt_config(num_layers=1))
    model.head = nnx.data(change(model.head))
    loss = jit(lambda model: training.next_token()(model, (TOKENS, TOKENS), None)["loss"].mean)(model)
    assert_close(loss, losses.cross_entropy(run(model, TOKENS), TOKENS))


@pytest.mark.parametrize(
    "change", [doubled, lambda block: dataclasses.replace(block, attention=doubled(block.attention))]
)
def test_generation_refuses_a_forward_pass_that_it_would_skip(change):
    model = random_model(gpt_config(num_layers=1))
    model.blocks[0] = change(model.blocks[0])
    with pytest.raises(ValueError, match="Doubled has its own __call__, which generation does not call"):
        generation.generate(model, [[1, 2]], 2)


def test_generation_refuses_a_vocabulary_that_the_config_does_not_know():
    model = random_model(gpt_config(num_layers=1))
    model.head = nnx.data(jax.tree.map(nnx.Param, layers.Linear.init(KEY, 8, 20)))
    with pytest.raises(ValueError, match="gives 20 logits, but its config's vocab_size is 11"):
        generation.generate(model, [[1, 2]], 2)


def test_the_encoder_calls_the_users_own_block():
    encoder, x = layers.TransformerEncoder.init(KEY, 8, 2, 12, 1, final_norm=False), normal(2, 3, 8).astype(np.float32)
    assert_close(run(dataclasses.replace(encoder, blocks=[doubled(encoder.blocks[0])]), x), 2 * run(encoder, x))

    encoder = layers.TransformerEncoder.init(KEY, 8, 2, 12, 1, norm="batch")
    with pytest.raises(ValueError, match="Override forward instead"):
        dataclasses.replace(encoder, blocks=[doubled(encoder.blocks[0])]).forward(x, encoder.initial_statistics())


def test_a_vit_runs_without_one_of_its_blocks():
    model, shorter = random_model(vit_config()), random_model(vit_config(num_layers=1))
    del model.encoder.blocks[1]
    nnx.update(shorter, nnx.state(model))
    assert_close(run(model, IMAGES, key=KEY), run(shorter, IMAGES))


def test_one_block_may_have_dropout():
    model = random_model(gpt_config(num_layers=1))
    model.blocks[0] = dataclasses.replace(model.blocks[0], dropout=0.5)
    assert abs(run(model, TOKENS, key=KEY) - run(model, TOKENS)).max() > 0.01


def test_training_spares_the_arrays_of_a_clone():
    model = build_model(gpt_config(num_layers=1))
    model.blocks.append(nnx.clone(model).blocks[0])
    clone, before = nnx.clone(model), [np.array(leaf) for leaf in jax.tree.leaves(model)]
    train(model)
    assert all(map(np.array_equal, jax.tree.leaves(clone), before))
    assert not all(map(np.array_equal, jax.tree.leaves(model), before))


def test_training_refuses_plain_arrays_before_it_touches_any():
    model = build_model(gpt_config(num_layers=1))
    model.head = nnx.data(nnx.as_pure(model.head))
    with pytest.raises(ValueError, match=r"head\.kernel is a plain array"):
        train(model)
    assert all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(model))
