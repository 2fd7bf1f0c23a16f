"""Muon on other people's models: which parameters it takes, and how they fold into matrices."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

from nnjax import optim
from tests.helpers import normal, randomized
from tests.optim.formulas import assert_trees_close, first_update, polynomial_of_svd


def orthogonal(matrix):
    return 0.2 * max(matrix.shape) ** 0.5 * polynomial_of_svd(matrix)


def linen_attention():
    return nn.MultiHeadAttention(2, qkv_features=6).init(jax.random.key(0), np.ones((1, 4)))["params"]


def nnx_attention():
    return nnx.state(nnx.MultiHeadAttention(2, 4, 6, rngs=nnx.Rngs(0)), nnx.Param)


@pytest.mark.parametrize("make", [linen_attention, nnx_attention])
def test_flax_attention_asks_how_to_fold_and_then_leaves_biases_out(make):
    grads = randomized(make)
    for optimizer in (optim.muon(1), optim.muon_adamw(1)):
        with pytest.raises(ValueError, match=r"'key/kernel' has shape \(4, 2, 3\).*FLAX_ATTENTION"):
            optimizer.init(grads)

    updates = first_update(optim.scale_by_muon(momentum=0, matrices=optim.FLAX_ATTENTION), grads)
    for module, folded in {"query": (4, 6), "key": (4, 6), "value": (4, 6), "out": (6, 4)}.items():
        bias, kernel = jax.tree.leaves(grads[module])
        expected = [bias, orthogonal(kernel.reshape(folded)).reshape(kernel.shape)]
        assert_trees_close(jax.tree.leaves(updates[module]), expected, 1e-4)


@pytest.mark.parametrize("name", ["muon", "muon_adamw"])
def test_stacked_blocks_get_the_updates_of_separate_ones(name):
    shapes = {"kernel": (6, 4), "gain": (4,), "heads": (4, 2, 3)}
    blocks = [{key: normal(*shape, seed=i) for key, shape in shapes.items()} for i in range(3)]
    options = {"name": name, "learning_rate": 1, "matrices": {"heads": "in out out"}}

    def stack(tree):
        return {"blocks": jax.tree.map(lambda *leaves: np.stack(leaves), *tree)}

    with pytest.raises(ValueError, match="stacked="):
        optim.create_optimizer(name).init(stack(blocks))
    separate = first_update(optim.create_optimizer(**options), blocks)
    together = first_update(optim.create_optimizer(**options, stacked="blocks"), stack(blocks))
    assert_trees_close(together, stack(separate), 1e-4)


def test_axes_fold_in_any_order():
    grad = normal(2, 5, 3, 4)
    update = first_update(optim.scale_by_muon(0, matrices={"experts": "out in stack out"}), {"experts": grad})
    for i in range(3):
        expected = orthogonal(grad[:, :, i].transpose(1, 0, 2).reshape(5, 8)).reshape(5, 2, 4).transpose(1, 0, 2)
        assert_trees_close(update["experts"][:, :, i], expected, 1e-4)


HIDDEN = [
    "blocks/0/attention/query/kernel",
    "params/Dense_0/kernel",
    "transformer/h/3/mlp/c_fc/weight",
    "encoder/layer/0/attention/output/dense/kernel",
    "embedding_model/blocks/0/up/kernel",
    "blocks/0/heads/1/key/kernel",
    "blocks/0/multi_head/query/kernel",
    "mlp/~/linear_0/w",
    "w1",
]
OUTER = [
    "token_embedding/embedding",
    "params/Embed_0/embedding",
    "patch_embedding/projection/kernel",
    "encoder/pos_embed",
    "transformer/wte/weight",
    "tok_emb",
    "head/kernel",
    "head/dense/kernel",
    "model/lm_head/weight",
    "params/classifier/kernel",
    "output/weight",
    "blocks/0/attention/query/bias",
    "blocks/0/norm/scale",
]


def test_roles_follow_common_names():
    params = dict.fromkeys(HIDDEN + OUTER, np.ones((2, 2)))
    assert optim.parameter_groups(params) == {"muon": sorted(HIDDEN), "adamw": sorted(OUTER)}


def test_the_listing_is_what_the_optimizer_does_and_can_be_overridden():
    grads = {name: {"kernel": normal(4, 6)} for name in ("Dense_0", "Dense_1", "head")} | {"cls": normal(1, 1, 4)}
    matrices = {"Dense_1": None, "head/*": "in out"}
    groups = optim.parameter_groups(grads, matrices=matrices)
    assert groups == {"muon": ["Dense_0/kernel", "head/kernel"], "adamw": ["Dense_1/kernel", "cls"]}

    expected = jax.tree.map(lambda g: -np.sign(g), grads)
    expected["Dense_0"] = expected["head"] = {"kernel": -orthogonal(normal(4, 6))}
    assert_trees_close(first_update(optim.muon_adamw(1, weight_decay=0, matrices=matrices), grads), expected, 1e-4)


def test_boxed_parameters_keep_their_names():
    params = {"dense": {name: nn.Partitioned(np.ones((2, 2)), (None, None)) for name in ("kernel", "bias")}}
    assert optim.parameter_groups(params, "muon") == {"muon": ["dense/kernel"], "momentum": ["dense/bias"]}
    assert optim.parameter_groups(params, "adam") == {"adam": ["dense/bias", "dense/kernel"]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"matrices": {"kernal": None}}, "'kernal' matches no parameter"),
        ({"stacked": "layers"}, "'layers' matches no parameter"),
        ({"matrices": {"kernel": "in in out"}}, r"names 3 axes, but 'dense/kernel' has shape \(2, 2\)"),
    ],
)
def test_a_declaration_that_does_not_fit_raises(options, message):
    with pytest.raises(ValueError, match=message):
        optim.muon_adamw(1, **options).init({"dense": {"kernel": np.ones((2, 2), np.float32)}})


def test_a_leading_slash_anchors_a_pattern():
    params = {"Block_0": {"Dense_1": np.ones((4, 4))}, "Dense_1": np.ones((4, 4))}
    assert optim.parameter_groups(params, matrices={"/Dense_1": None})["muon"] == ["Block_0/Dense_1"]
    assert optim.parameter_groups(params, matrices={"Dense_1": None})["muon"] == []
