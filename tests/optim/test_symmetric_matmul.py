"""One suite for the symmetric product: the reference, and the Hopper kernel interpreted, lowered and on a GPU."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from nnjax import optim
from pallas_kernels import backends
from pallas_kernels.symmetric_matmul import symmetric_matmul
from tests.kernels import interpreter

FORMS = {
    "gram": {},
    "transposed": {"transpose": True},
    "polynomial": {"polynomial": (3.5, -4.75, 2.0)},
    "commuting": {},
}


def check(form, batch, size, depth, dtype, implementation):
    x = np.random.default_rng(0).standard_normal((*batch, size, depth), np.float32) / depth**0.5
    a = x.mT if form == "transposed" else x if form == "gram" else x @ x.mT
    b = a @ a if form == "commuting" else a
    a, b = a.astype(dtype), b.astype(dtype)
    result = symmetric_matmul(jnp.asarray(a), jnp.asarray(b), **FORMS[form], implementation=implementation)
    assert result.dtype == dtype

    a, b = a.astype(float), b.astype(float)
    expected = a.mT @ b if form == "transposed" else a @ b.mT
    if form == "polynomial":
        expected = 3.5 * np.eye(size) - 4.75 * a + 2 * expected
    tolerance = max(float(jnp.finfo(dtype).eps), 1e-6) * abs(expected).max()
    np.testing.assert_allclose(np.asarray(result, float), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_reference(form, dtype):
    check(form, (2, 3), 5, 7, dtype, "reference")


@contextlib.contextmanager
def interpreted():
    """Two multiprocessors, so that each takes several tiles, and pairs of blocks from a small size."""
    from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from pallas_kernels.symmetric_matmul import hopper

    with (
        backends.assume_target("hopper"),
        mock.patch("pallas_kernels.hopper.MULTIPROCESSORS", 2),
        mock.patch.object(hopper, "PAIR_FROM", 256),
        plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)),
    ):
        yield
    assert not interpret_pallas_call.get_races().races_found


@pytest.mark.skipif(not interpreter.AVAILABLE, reason="the interpreter needs jax 0.12.1")
@pytest.mark.parametrize(
    ("form", "batch", "size", "depth"),
    [("gram", (), 384, 128), ("transposed", (3,), 128, 192), ("polynomial", (1,), 256, 64)],
)
def test_hopper_interpreted(form, batch, size, depth):
    with interpreted():
        check(form, batch, size, depth, jnp.float16, "hopper")


def products(x):
    gram = symmetric_matmul(x, x, transpose=True)
    return symmetric_matmul(gram, gram, polynomial=(1, 2, 3))


def kernels_in(function, shape, sharding=None):
    with backends.assume_target("hopper"):
        traced = jax.jit(function).trace(jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding))
        return traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu")


def test_hopper_is_the_default_for_large_stacks_and_lowers():
    with jax.enable_x64():
        assert kernels_in(jax.vmap(products), (2, 4, 4096, 1024)) == 2
    assert kernels_in(products, (1, 4096, 256)) == 0
    with backends.use_references():
        assert kernels_in(products, (4, 4096, 1024)) == 0


def test_arrays_on_the_cpu_of_a_hopper_machine_take_the_reference():
    with backends.assume_target("hopper"):
        check("gram", (64,), 128, 64, jnp.float16, None)


@pytest.mark.slow
def test_a_deep_model_compiles_three_kernels_whatever_the_coefficients():
    schedule = [(3 - 0.1 * step, -3.2, 1.2) for step in range(5)]
    muon = optim.scale_by_muon(ns_coefficients=schedule)
    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(768, 768)] * 4 + [(768, 3072), (3072, 768)]] * 12
    with backends.assume_target("hopper"):
        traced = jax.jit(muon.update).trace(params, jax.eval_shape(muon.init, params))
        assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == 3


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_on_a_mesh_hopper_serves_only_inside_shard_map(axis_type):
    mesh = jax.make_mesh((4,), ("a",), axis_types=(axis_type,), devices=jax.devices("cpu"))
    shape, sharding = (48, 768, 768), NamedSharding(mesh, jax.P("a"))
    shared = jax.shard_map(lambda x: symmetric_matmul(x, x), mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a"))
    assert kernels_in(shared, shape, sharding) == 1
    assert kernels_in(products, shape, sharding) == 0
    assert kernels_in(lambda x: optim.newton_schulz(x, 1), shape, sharding) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "batch", "size", "depth", "dtype"),
    [
        ("gram", (), 128, 64, jnp.float16),
        ("gram", (3, 9), 640, 1088, jnp.bfloat16),
        ("gram", (), 1152, 192, jnp.float16),
        ("transposed", (5,), 1024, 2048, jnp.float16),
        ("polynomial", (25,), 768, 768, jnp.float16),
        ("commuting", (301,), 128, 256, jnp.float16),
    ],
)
def test_hopper(form, batch, size, depth, dtype):
    if reason := backends.hopper_refusal():
        pytest.skip(reason)
    check(form, batch, size, depth, dtype, "hopper")


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        ((4, 4), (4, 5), {}, "one shape"),
        ((4, 5), (4, 5), {"polynomial": (0, 1, 1)}, "must be square"),
        ((100, 64), (100, 64), {"implementation": "hopper"}, "multiples of 128 and 64, not 100 and 64"),
        ((4, 4), (4, 4), {"implementation": "cublas"}, "Unknown implementation"),
    ],
)
def test_bad_calls_name_the_cause(a, b, options, message):
    with pytest.raises(ValueError, match=message):
        symmetric_matmul(np.zeros(a, np.float16), np.zeros(b, np.float16), **options)
