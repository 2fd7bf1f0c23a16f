"""On a mesh: the same numbers, the same shardings, and no work done twice."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from nnjax import optim
from tests.helpers import jit
from tests.optim import formulas
from tests.optim.formulas import assert_trees_close, follow, random_tree

SHAPES = {"up": (8, 12), "down": (12, 8), "embedding": (8, 8)}


def cpu_mesh(shape, types):
    return jax.make_mesh(shape, ("a", "b")[: len(shape)], axis_types=types, devices=jax.devices("cpu"))


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize(
    ("shape", "spec"), [((4,), jax.P()), ((4,), jax.P("a")), ((4,), jax.P(None, "a")), ((2, 2), jax.P("a", "b"))]
)
def test_sharded_weights_keep_numbers_and_shardings(axis_type, shape, spec):
    sharding = NamedSharding(cpu_mesh(shape, (axis_type,) * len(shape)), spec)
    params, grads = random_tree(0, shapes=SHAPES), random_tree(1, shapes=SHAPES)
    expected = follow(formulas.muon_adamw, params, [grads], lambda _: 1)

    optimizer = optim.muon_adamw(1, ns_dtype="float32")
    params, grads = jax.device_put((params, grads), sharding)
    updates, state = jit(optimizer.update)(grads, optimizer.init(params), params)
    assert_trees_close(jax.tree.map(np.add, params, updates), expected, 1e-4)
    assert all(leaf.sharding.is_equivalent_to(sharding, 2) for leaf in jax.tree.leaves((updates, state)) if leaf.ndim)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("spec", [jax.P(), jax.P("a")])
def test_each_device_multiplies_only_its_share(axis_type, spec):
    mesh = cpu_mesh((4,), (axis_type,))
    grads = jax.device_put([np.ones((8, 12), np.float32)] * 7, NamedSharding(mesh, spec))
    muon = optim.scale_by_muon(ns_steps=1)
    with jax.set_mesh(mesh):
        program = jit(muon.update).lower(grads, muon.init(grads)).compile().as_text()
    assert sorted(re.findall(r"(\[[\d,]+\])\S* dot\(", program)) == ["[2,8,12]", "[2,8,8]", "[2,8,8]"]


def test_inside_a_callers_shard_map():
    mesh, grads = cpu_mesh((4,), (AxisType.Auto,)), {"up": random_tree(0, shapes=SHAPES)["up"]}
    muon = optim.scale_by_muon(0, ns_dtype="float32")
    update = jax.shard_map(
        lambda g: muon.update(g, muon.init(g))[0], mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a")
    )
    expected = [0.2 * 12**0.5 * formulas.polynomial_of_svd(rows) for rows in np.split(grads["up"], 4)]
    assert_trees_close(jit(update)(grads)["up"], np.concatenate(expected), 1e-4)
