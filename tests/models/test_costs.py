"""The cost table, against the arrays and the products of real models."""

import math

import jax
import numpy as np
import pytest
from flax import nnx
from jax.extend.core import jaxprs_in_params

import nnjax
from nnjax.models import GPTConfig, build_model
from nnjax.models.costs import costs, total
from tests.helpers import gpt_config, mlp_config, vit_config

ELEMENTWISE = {"softmax", "activation", "norms"}
OWNERS = {
    "token embedding": "token_embedding",
    "patch embedding": "patch_embedding",
    "class token": "class_embedding",
    "positions": "position_embedding",
    "attention projections": ".attention.",
    "feed-forward": ".feed_forward.",
    "norms": "norm",
    "head": ".head",
    "hidden layer 0": "hidden[0]",
    "hidden layer 1": "hidden[1]",
}


def product_flops(jaxpr):
    flops = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
            flops += 2 * depth * equation.outvars[0].aval.size
        flops += sum(map(product_flops, jaxprs_in_params(equation.params)))
    return flops


@pytest.mark.parametrize(
    "config",
    [
        gpt_config(),
        gpt_config(positions="rope", norm="rms", activation="swiglu", num_kv_heads=1, bias=False, tied_head=True),
        vit_config(final_norm=False, norm="batch"),
        vit_config(class_token=True, positions="learned", num_layers=3),
        mlp_config(),
    ],
)
def test_costs_are_the_real_counts(config):
    model, rows = nnx.eval_shape(lambda: build_model(config)), costs(config)
    leaves = [
        (jax.tree_util.keystr(path), leaf.get_value().size)
        for path, leaf in jax.tree.leaves_with_path(model, is_leaf=lambda node: isinstance(node, nnx.Variable))
        if isinstance(leaf, nnx.Param)
    ]
    assert total(rows).parameters == sum(size for _, size in leaves)
    for row in rows:
        assert row.parameters == sum(size for name, size in leaves if OWNERS.get(row.component, "nothing") in name)

    inputs = np.zeros((1, 8), int) if config.kind == "gpt" else np.zeros((1, *config.image_shape))
    gradient = jax.grad(lambda model, inputs: model(inputs).sum(), argnums=(0, 1), allow_int=True)
    products = total([row for row in rows if row.component not in ELEMENTWISE])
    with nnjax.use_references():
        assert product_flops(jax.make_jaxpr(lambda model: model(inputs))(model).jaxpr) == products.forward
        assert product_flops(jax.make_jaxpr(gradient)(model, inputs).jaxpr) == products.forward + products.backward


def test_gpt2_has_its_published_size():
    sizes = {"vocab_size": 50257, "seq_len": 1024, "d_model": 768, "num_heads": 12, "d_ff": 3072, "num_layers": 12}
    assert total(costs(GPTConfig(**sizes, tied_head=True))).parameters == 124_439_808
