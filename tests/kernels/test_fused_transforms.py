"""The fused operations on meshes and under JAX's transformations.

On a CPU, a program traced for Hopper keeps its gradient and sharding rules, and runs the references in them.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from pallas_kernels import (
    assume_target,
    backends,
    feed_forward,
    linear,
    linear_cross_entropy,
    residual_norm,
    use_references,
)
from tests.kernels.fused import assert_close, draw

pytestmark = pytest.mark.slow

P = jax.P
SHAPES = {
    "scale": (256,),
    "up": (256, 128),
    "up_bias": (128,),
    "down": (128, 256),
    "down_bias": (256,),
    "head": (256, 99),
}
DATA_PARALLEL = {"x": P(("rows", "columns"))}
TENSOR_PARALLEL = {"x": P("rows"), "up": P(None, "columns"), "up_bias": P("columns"), "down": P("columns")}
SHARDED_WEIGHTS = {"x": P("rows"), "up": P(None, "rows"), "down": P("rows"), "head": P("rows")}


@pytest.fixture(autouse=True)
def _fuse_everything(monkeypatch):
    monkeypatch.setattr(backends, "FUSE_FROM", 1)


def inputs():
    rng = np.random.default_rng(0)
    weights = {name: draw("reference", rng, *shape, scale=0.1, mean=name == "scale") for name, shape in SHAPES.items()}
    return weights | {"x": draw("hopper", rng, 4, 8, 256)}


def loss(arrays):
    up, down = ((arrays[name], arrays[f"{name}_bias"]) for name in ("up", "down"))
    x, y = residual_norm(arrays["x"], arrays["scale"], eps=1e-5)
    x = feed_forward(y, up, down, activation="silu", residual=x)
    (x,) = linear(*linear(x, up), down, residual=x)
    return linear_cross_entropy(x, arrays["head"], jnp.arange(-1, 31).reshape(4, 8)) / 31


@functools.cache
def expected():
    with use_references():
        return jax.jit(jax.value_and_grad(loss))(inputs())


def check(actual):
    assert_close("hopper", actual, expected(), roundings=4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("specs", [DATA_PARALLEL, TENSOR_PARALLEL, SHARDED_WEIGHTS], ids=["data", "tensor", "weights"])
def test_a_mesh_changes_nothing(kind, specs):
    mesh = jax.make_mesh((2, 2), ("rows", "columns"), (kind, kind), devices=jax.devices("cpu"))
    arrays = {name: jax.device_put(x, NamedSharding(mesh, specs.get(name, P()))) for name, x in inputs().items()}
    with assume_target("hopper"), jax.set_mesh(mesh):
        compiled = jax.jit(jax.value_and_grad(loss)).lower(arrays).compile()
        actual = compiled(arrays)
    check(actual)
    assert specs is SHARDED_WEIGHTS or "all-gather" not in compiled.as_text()


@pytest.mark.parametrize(
    ("kind", "key_width", "shares"),
    [(AxisType.Auto, 256, 4), (AxisType.Auto, 128, 1), (AxisType.Explicit, 256, 4), (AxisType.Explicit, 128, None)],
)
def test_the_kernel_gets_no_share_that_is_too_narrow(kind, key_width, shares, monkeypatch):
    from pallas_kernels.linear import hopper

    mesh = jax.make_mesh((4,), ("columns",), (kind,), devices=jax.devices("cpu"))
    rng, widths, seen, forward = np.random.default_rng(0), [512, key_width, key_width], [], hopper.forward
    x, kernels = draw("hopper", rng, 8, 64), [draw("reference", rng, 64, width) for width in widths]

    def watched(x, projections, *rest):
        seen.append([kernel.shape[1] for kernel, _ in projections])
        return forward(x, projections, *rest)

    def project(kernels):
        return linear(x, *((kernel, None) for kernel in kernels))

    monkeypatch.setattr(hopper, "forward", watched)
    monkeypatch.setattr(jax, "device_count", lambda: 1)  # as beside one GPU: only the weights tell of the mesh
    jax.clear_caches()  # or a share of the same size need not be traced again
    with assume_target("hopper"), jax.set_mesh(mesh):
        actual = jax.jit(project)(jax.device_put(kernels, P(None, "columns")))
    assert seen[-1:] == ([[width // shares for width in widths]] if shares else [])
    assert_close("hopper", actual, [np.float64(x) @ np.float64(kernel) for kernel in kernels])


def test_vmap_and_checkpoint_change_nothing():
    arrays = inputs()
    with assume_target("hopper"):
        check(jax.jit(jax.value_and_grad(jax.checkpoint(loss)))(arrays))
        both = jnp.stack([arrays["x"] * 2, arrays["x"]])
        mapped = jax.jit(jax.vmap(lambda x: jax.value_and_grad(loss)(arrays | {"x": x})))(both)
    check(jax.tree.map(lambda x: x[1], mapped))


def test_inside_shard_map_the_shares_add_up():
    mesh = jax.make_mesh((2,), ("rows",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    specs = dict.fromkeys(SHAPES, P()) | {"x": P("rows")}
    mean = jax.shard_map(
        lambda arrays: jax.lax.pmean(loss(arrays), "rows"), mesh=mesh, in_specs=(specs,), out_specs=P()
    )
    with assume_target("hopper"):
        actual = jax.jit(jax.value_and_grad(lambda arrays: mean(arrays | {"x": jnp.tile(arrays["x"], (2, 1, 1))})))(
            inputs()
        )
    check(actual)
