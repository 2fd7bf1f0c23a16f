"""What every optimizer promises: its formula, its dtypes, and the same update inside optax's and Flax's wrappers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from nnjax import optim
from tests.optim import formulas
from tests.optim.formulas import assert_trees_close, first_update, follow, random_tree, train

RATE = 1 / 64  # exact in every dtype
every_optimizer = pytest.mark.parametrize("name", optim.OPTIMIZERS)

OTHER_OPTIONS = {
    "sgd": {},
    "sgd_momentum": {"beta": 0.5},
    "adam": {"b1": 0.0, "b2": 0.9, "eps": 0.1},
    "adamw": {"b1": 0.5, "weight_decay": 0.3},
    "muon": {"momentum": 0.8, "nesterov": False, "ns_steps": 3, "ns_eps": 0.1},
    "muon_adamw": {"momentum": 0.5, "b2": 0.9, "adamw_scale": 3, "weight_decay": 0.3},
}


def gradients(steps, dtype=np.float32):
    return [random_tree(1 + step, dtype) for step in range(steps)]


def expected(name, grads, dtype=np.float32):
    return follow(getattr(formulas, name), random_tree(0, dtype), grads, lambda _: RATE)


@every_optimizer
@pytest.mark.parametrize("defaults", [True, False])
def test_fifty_scheduled_steps_follow_the_formula_in_float64(name, defaults):
    options, params, grads = {} if defaults else OTHER_OPTIONS[name], random_tree(0, float), gradients(50, float)

    def rate(done):
        return 0.1 / (done + np.float64(1))

    with jax.enable_x64():
        result, _ = train(optim.create_optimizer(name, rate, **options), params, grads)
    assert_trees_close(result, follow(getattr(formulas, name), params, grads, rate, **options), 1e-12)


@every_optimizer
def test_half_precision_keeps_float32_state_and_zero_gradients_give_zero(name):
    dtype = jnp.float16
    optimizer, zeros = optim.create_optimizer(name, RATE), jax.tree.map(np.zeros_like, random_tree(0, dtype))
    for update in jax.tree.leaves(first_update(optimizer, zeros)):
        assert update.dtype == dtype
        assert not np.asarray(update).any()
    state = jax.eval_shape(optimizer.init, zeros)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state)} <= {"float32", "int32"}


@every_optimizer
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 0.02), (jnp.float16, 0.003)])
def test_injected_hyperparameters(name, dtype, tolerance):
    """optax rounds them to the weights' dtype, in which b2 may become 1 and eps 0."""
    optimizer = optax.inject_hyperparams(optim.OPTIMIZERS[name])(learning_rate=RATE)
    grads = [jax.tree.map(np.zeros_like, random_tree(0, dtype)), *gradients(2, dtype)]
    result, state = train(optimizer, random_tree(0, dtype), grads)
    assert_trees_close(result, expected(name, grads, dtype), tolerance)
    updates, _ = jax.eval_shape(optimizer.update, grads[1], state, result)
    assert all(update.dtype == dtype for update in updates.values())


def test_the_number_of_newton_schulz_steps_can_be_injected():
    result, _ = train(optax.inject_hyperparams(optim.muon)(RATE, ns_steps=3), random_tree(0), gradients(2))
    assert_trees_close(result, follow(formulas.muon, random_tree(0), gradients(2), lambda _: RATE, ns_steps=3), 1e-5)


@every_optimizer
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 0.02)])
def test_multi_steps_and_apply_if_finite(name, dtype, tolerance):
    optimizer = optax.MultiSteps(optax.apply_if_finite(optim.create_optimizer(name, RATE), 1), 2)
    grads = gradients(2, dtype)
    result, _ = train(optimizer, random_tree(0, dtype), [grads[0], grads[0], grads[1], grads[1]])
    assert_trees_close(result, expected(name, grads, dtype), tolerance)


@every_optimizer
def test_masked_and_partition(name):
    optimizer, params = optim.create_optimizer(name, RATE), random_tree(0)
    labels = {key: "frozen" if key == "down" else "first" if key == "bias" else "second" for key in params}
    inner = optax.masked(optimizer, {key: key != "down" for key in params})
    parts = optax.partition({"first": optimizer, "second": inner, "frozen": optax.set_to_zero()}, labels)
    result, _ = train(parts, params, gradients(3))
    assert_trees_close(result, expected(name, gradients(3)) | {"down": params["down"]}, 1e-5)


@every_optimizer
def test_nnx_optimizer(name):
    model = nnx.Dict({key: nnx.Param(jnp.asarray(value)) for key, value in random_tree(0).items()})
    optimizer = nnx.Optimizer(model, optim.create_optimizer(name, RATE), wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer, grads: optimizer.update(model, grads))
    for grads in gradients(3):
        step(model, optimizer, nnx.State({key: nnx.Param(value) for key, value in grads.items()}))
    assert_trees_close(nnx.to_pure_dict(nnx.state(model)), expected(name, gradients(3)), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "setting"), [("adam", "b2"), ("muon", "momentum")])
def test_settings_can_be_mapped_over_and_differentiated(name, setting):
    def outcome(value):
        optimizer = optim.OPTIMIZERS[name](RATE, **{setting: value})
        first, second = (grads["up"] for grads in gradients(2, float))
        return optimizer.update(second, optimizer.update(first, optimizer.init(first))[1])[0].sum()

    with jax.enable_x64():
        values, slopes = jax.jit(jax.vmap(jax.value_and_grad(outcome)))(0.9 + np.array([-1e-5, 0, 1e-5]))
        np.testing.assert_allclose(slopes[1], (values[2] - values[0]) / 2e-5, rtol=1e-4)


def test_tree_map_params_finds_the_moments():
    optimizer = optim.muon_adamw(RATE, matrices={"down": None})
    marked = optax.tree_map_params(optimizer, lambda _: "moment", jax.eval_shape(optimizer.init, random_tree(0)))
    assert sum(leaf == "moment" for leaf in jax.tree.leaves(marked)) == 1 + 2 * 5


def test_pieces_chain_with_optax():
    chain = optax.chain(optax.clip(0.5), optim.scale_by_muon(), optax.scale_by_learning_rate(RATE))
    clipped = jax.tree.map(lambda g: g.clip(-0.5, 0.5), gradients(3))
    assert_trees_close(train(chain, random_tree(0), gradients(3))[0], expected("muon", clipped), 1e-5)


def test_momentum_is_optax_sgd_at_a_smaller_rate():
    ours, theirs = (train(o, random_tree(0), gradients(5))[0] for o in (optim.sgd_momentum(1), optax.sgd(0.1, 0.9)))
    assert_trees_close(ours, theirs, 1e-5)


def test_second_moment_of_bf16_weights_does_not_stick():
    ones = np.ones(2, jnp.bfloat16)
    _, state = train(optim.scale_by_adam(), ones, [ones] * 5000)
    np.testing.assert_allclose(state.mean_square, 1 - 0.999**5000, rtol=1e-3)


@pytest.mark.parametrize("name", ["adamw", "muon_adamw"])
@pytest.mark.parametrize("as_function", [True, False])
def test_a_decay_mask_holds_on_both_halves(name, as_function):
    params = random_tree(0)
    decays = {"up", "down", "embedding", "column"} if as_function else {"up", "embedding"}
    mask = optim.decay_mask if as_function else {key: key in decays for key in params}
    result, _ = train(optim.create_optimizer(name, 1, 0.25, mask=mask), params, [jax.tree.map(np.zeros_like, params)])
    assert_trees_close(result, {key: p * (0.75 if key in decays else 1) for key, p in params.items()}, 1e-6)


def test_no_name_gives_adam():
    result, _ = train(optim.create_optimizer(learning_rate=RATE, weight_decay=0), random_tree(0), gradients(3))
    assert_trees_close(result, expected("adam", gradients(3)), 1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "adamW"}, "no optimizer 'adamW'. Choose one of sgd, .* muon_adamw"),
        *(({"name": name, "weight_decay": 0.1}, "choose adamw or muon_adamw") for name in ("sgd", "adam", "muon")),
        ({"beta1": 0.9}, "no option 'beta1'. It takes learning_rate, b1"),
        ({"learning_rate": -1}, "learning_rate must be a number of 0 or more, but it is -1"),
        ({"learning_rate": "3e-4"}, "learning_rate must be a number"),
        ({"b2": 1}, "b2 must be a number from 0 up to"),
        ({"eps": float("nan")}, "eps must be"),
        ({"name": "adamw", "weight_decay": -0.1}, "weight_decay must be"),
        ({"name": "muon", "ns_steps": 0}, "steps .* is 0"),
        ({"name": "muon", "ns_steps": 2.5}, "steps .* is 2.5"),
        ({"name": "muon_adamw", "ns_steps": 0}, "steps .* is 0"),
        ({"name": "muon", "ns_coefficients": (1, 2)}, r"coefficients \(a, b, c\)"),
        ({"name": "muon", "ns_coefficients": [(1, 2, 3)] * 2, "ns_steps": 5}, "5 steps and 2 triples"),
        ({"name": "muon", "ns_dtype": "int32"}, "floating-point"),
        ({"name": "muon", "matrices": {"kernel": "in"}}, "a word for each axis"),
    ],
)
def test_bad_settings_raise_at_construction(settings, message):
    with pytest.raises(ValueError, match=message):
        optim.create_optimizer(**settings)


def test_an_integer_parameter_is_named():
    with pytest.raises(TypeError, match="'layer/steps' is int32"):
        optim.adam(RATE).init({"layer": {"steps": np.int32(0)}})
