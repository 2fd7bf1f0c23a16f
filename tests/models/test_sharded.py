"""Models in a user's own loop, on a mesh of four devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P
from jax.sharding import AxisType, NamedSharding

import nnjax
from nnjax import layers, losses

SIZES = {"d_model": 16, "num_heads": 4, "d_ff": 32, "num_layers": 1}
TEXT = {"vocab_size": 12, "seq_len": 8, **SIZES}
CONFIGS = {
    "gpt2": nnjax.GPTConfig(tied_head=True, **TEXT),
    "llama": nnjax.GPTConfig(positions="rope", norm="rms", qk_norm=True, activation="swiglu", num_kv_heads=2, **TEXT),
    "vit": nnjax.ViTConfig(image_size=4, patch_size=2, num_classes=12, class_token=True, positions="learned", **SIZES),
}


def tensor_parallel(name, x):
    if any(part in name for part in ("query.", "key.", "value.", "up.", "gate.", "head.")):
        return P(*[None] * (x.ndim - 1), "model")
    return P("model") if any(part in name for part in ("output.kernel", "down.kernel", "token_embedding")) else P()


# The spec of each weight, and the batch's.
LAYOUTS = {
    "unplaced": (None, P("data")),
    "tensor": (tensor_parallel, P("data")),
    "fsdp": (lambda name, x: P(*[None] * (x.ndim - 1), "data"), P("data")),
    "sequence": (lambda name, x: P(), P("data", "model")),
}


def make_mesh(kind):
    return jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=jax.devices("cpu"))


@jax.jit
@jax.value_and_grad
def loss_and_gradients(model, inputs, labels):
    loss = losses.cross_entropy(model(inputs), labels)
    if isinstance(model, nnjax.ViT):
        return loss
    hidden, head = model.hidden_states(inputs), model.output_layer()
    return loss + losses.linear_cross_entropy(hidden, head.kernel, labels, label_smoothing=0.1, bias=head.bias)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout", "kind"),
    [
        *(("gpt2", layout, AxisType.Explicit) for layout in LAYOUTS),
        ("llama", "tensor", AxisType.Explicit),
        ("llama", "tensor", AxisType.Auto),
        ("vit", "fsdp", AxisType.Explicit),
    ],
)
def test_a_mesh_changes_neither_loss_nor_gradients(name, layout, kind):
    mesh, (rule, rows), rng = make_mesh(kind), LAYOUTS[layout], np.random.default_rng(0)

    def place(path, x):
        return jax.device_put(x, NamedSharding(mesh, rule(jax.tree_util.keystr(path, simple=True, separator="."), x)))

    with jax.default_device("cpu"):
        model = (nnjax.ViT if name == "vit" else nnjax.GPT)(CONFIGS[name], rngs=nnx.Rngs(0))
        batch = list(rng.integers(12, size=(2, 4, 8)))
        if name == "vit":
            batch = [rng.standard_normal((4, 4, 4, 1), np.float32), batch[1][:, 0]]
        expected = loss_and_gradients(model, *batch)
        placed = jax.tree.map_with_path(place, model) if rule else model
        actual = loss_and_gradients(placed, *jax.device_put(batch, NamedSharding(mesh, rows)))
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=2e-5), actual, expected)
    if rule and kind == AxisType.Explicit:
        for gradient, weight in zip(jax.tree.leaves(actual[1]), jax.tree.leaves(placed), strict=True):
            assert gradient.sharding.is_equivalent_to(weight.sharding, weight.ndim)


def test_a_tensor_parallel_block_gathers_nothing():
    mesh = make_mesh(AxisType.Explicit)
    with jax.default_device("cpu"):
        block = layers.GPTBlock.init(jax.random.key(0), d_model=16, num_heads=4, d_ff=32)
        specs = jax.tree.map_with_path(lambda path, x: tensor_parallel(jax.tree_util.keystr(path), x), block)
        with jax.set_mesh(mesh):
            arguments = jax.device_put((block, jnp.ones((4, 8, 16))), (specs, P("data")))
            text = jax.jit(lambda block, x: block(x)).lower(*arguments).compile().as_text()
    assert "all-gather" not in text and text.count(" all-reduce(") == 2


def test_outside_jit_and_without_a_current_mesh():
    with jax.default_device("cpu"):
        layer, x = layers.Linear.init(jax.random.key(0), 6, 2), np.random.default_rng(0).random((4, 6), np.float32)
        y = layer(jax.device_put(x, NamedSharding(make_mesh(AxisType.Explicit), P("data", "model"))))
    np.testing.assert_allclose(y, x @ np.asarray(layer.kernel), atol=1e-6)
    assert y.sharding.spec[0] == "data"
