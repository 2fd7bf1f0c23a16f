import contextlib
import threading

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels import assume_target, attention_backend, backends, compiling, residual_norm


@jax.jit
def three_norms(x, scale):
    """Two of which are the same kernel."""
    for eps in 1e-5, 1e-3, 1e-5:
        x = residual_norm(x, scale, eps=eps, implementation="hopper")[1] + x
    return jnp.linalg.cholesky(jnp.float32(x.T @ x))  # a custom call of another kind


@pytest.fixture
def lowered():
    arguments = jax.ShapeDtypeStruct((64, 256), jnp.bfloat16), jax.ShapeDtypeStruct((256,), jnp.float32)
    with assume_target("hopper"):
        return three_norms.trace(*arguments).lower(lowering_platforms=("cuda",))


def test_each_distinct_kernel_compiles_once_and_side_by_side(lowered, monkeypatch):
    all_three, seen = threading.Barrier(3, timeout=60), []

    def compile_alone(kernel, device):
        seen.append(kernel["module"])
        all_three.wait()

    monkeypatch.setattr(compiling, "compile_alone", compile_alone)
    monkeypatch.setattr("os.cpu_count", lambda: 4)
    with compiling.compiling_kernels(lowered):
        all_three.wait()
    assert len(seen) == len(set(seen)) == 2
    assert all(b"norm_mosaic_gpu" in module for module in seen)


def test_only_a_first_call_looks_for_kernels_and_nothing_is_traced_twice(monkeypatch):
    traced, searched = [], []
    monkeypatch.setattr(
        compiling, "compiling_kernels", lambda lowered: contextlib.nullcontext(searched.append(lowered))
    )
    repeat = compiling.on_all_cores(
        jax.jit(lambda x, count: traced.append(count) or x * count, static_argnames="count")
    )
    assert [int(repeat(2, count=count, sizes=count)) for count in (3, 3, 4, 3)] == [6, 6, 8, 6]
    assert (traced, len(searched)) == ([3, 4], 2)


@pytest.mark.parametrize(
    ("target", "brief", "expected"), [("hopper", True, "reference"), ("hopper", False, "hopper"), ("cpu", True, "xla")]
)
def test_brief_jobs_do_without_kernels(target, brief, expected):
    x = jax.ShapeDtypeStruct((1, 256, 2, 64), jnp.bfloat16)
    with assume_target(target), compiling.kernels_unless(brief):
        assert attention_backend(x, x, x) == expected


@pytest.mark.gpu
@pytest.mark.skipif(bool(backends.hopper_refusal()), reason="needs a Hopper GPU")
def test_a_kernel_is_compiled_without_its_operands(lowered):
    kernel, device = compiling.kernels_of(lowered)[0], jax.devices()[0]
    compiling.compile_alone(kernel, device)
    with pytest.raises(jax.errors.JaxRuntimeError):
        compiling.compile_alone(kernel | {"kernel_hash": bytes(32), "module": b"no code"}, device)
