import jax
import numpy as np

from nnjax import layers
from nnjax.models import abstract_model
from tests.helpers import gpt_config, mlp_config, randomized, vit_config


def test_a_layer_shows_shapes_and_the_settings_in_use():
    layer = randomized(lambda: layers.FeedForward.init(jax.random.key(0), 2, 3, activation="relu", bias=False))
    assert repr(layer).splitlines() == [
        "FeedForward(activation='relu')  # 12 numbers",
        "├─ up: Linear(kernel=float32[2, 3])",
        "└─ down: Linear(kernel=float32[3, 2])",
    ]
    assert str(jax.tree.map(lambda _: "muon", layer.up)) == "Linear(kernel='muon')"


def test_equal_blocks_are_shown_once_and_others_each():
    gpt = str(abstract_model(gpt_config(num_layers=5, bias=False)))
    assert ("bias=False" in gpt, "blocks: 5 × GPTBlock" in gpt, gpt.count("query: Linear")) == (True, True, 1)
    mlp = repr(abstract_model(mlp_config(hidden_sizes=(7, 7, 7))))
    assert "├─ 0: Linear(kernel=float32[72, 7]" in mlp
    assert "└─ 1–2: Linear(kernel=float32[7, 7]" in mlp


def test_statistics_are_shown_only_where_there_are_some():
    assert "statistics" not in repr(abstract_model(vit_config()))
    assert "statistics=<10 arrays>" in repr(abstract_model(vit_config(norm="batch")))


def test_a_layer_of_your_own_is_a_tree_unless_it_has_a_repr():
    @layers.layer
    class Scale:
        factor: np.ndarray

    @layers.layer
    class Named:
        def __repr__(self):
            return "mine"

    assert (repr(Scale(np.ones(3, np.int8))), str(Named())) == ("Scale(factor=int8[3])", "mine")
