"""`attention` under JAX's transformations, on meshes, and inside Flax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import AxisType, NamedSharding

from pallas_kernels import attention, flax_attention_fn, use_references
from pallas_kernels.attention import reference, transforms
from pallas_kernels.attention.mask import Mask
from tests.kernels.attention_backends import every_backend
from tests.kernels.attention_oracle import oracle, random_ids, random_inputs, relative_error


def with_gradients(attend):
    def both_passes(q, k, v, d_out, *rest):
        out, pullback = jax.vjp(lambda *qkv: attend(*qkv, *rest), q, k, v)
        return out, *pullback(d_out)

    return jax.jit(both_passes)


def assert_close(actual, expected, tolerance):
    errors = [relative_error(a, np.asarray(b).astype(np.float64)) for a, b in zip(actual, expected, strict=True)]
    assert all(error < tolerance for error in errors), errors


@pytest.mark.parametrize("backend", every_backend(sample=["tpu"]))
def test_vmap_of_grad_over_queries_alone(backend):
    q, k, v, d_out = random_inputs(1, 520, 520, 2, 1, 32, backend.dtype)
    queries = jnp.stack([q, d_out])
    gradients = jax.grad(lambda *qkv: jnp.sum(backend.attention(*qkv, causal=True) * d_out), (0, 1, 2))
    with backend.active():
        mapped = jax.block_until_ready(jax.jit(jax.vmap(gradients, (0, None, None)))(queries, k, v))
    for index, one in enumerate(queries):
        assert_close([x[index] for x in mapped], oracle(one, k, v, d_out, causal=True)[1:], backend.tolerance)


@pytest.mark.parametrize(
    ("backend", "length"), every_backend(520, sample=["tpu"]) + every_backend(60, id="short", names=["xla"])
)
def test_learnt_slopes_get_their_gradient(backend, length):
    q, k, v, d_out = random_inputs(2, length, length, 2, 1, 16, backend.dtype)
    slopes, step = np.float32([0.25, 0.03125]), np.float32(2**-14)
    loss = lambda slopes: jnp.sum(backend.attention(q, k, v, alibi_slopes=slopes) * d_out, dtype=jnp.float32)  # noqa: E731
    with backend.active():
        gradient = jax.jit(jax.grad(loss))(slopes)
    exact = lambda slopes: np.sum(oracle(q, k, v, d_out, alibi_slopes=slopes)[0] * np.float64(d_out))  # noqa: E731
    expected = [(exact(slopes + step * e) - exact(slopes - step * e)) / (2 * step) for e in np.eye(2)]
    assert relative_error(gradient, np.array(expected)) < 5 * backend.tolerance


@pytest.mark.parametrize("backend", every_backend(names=["xla", "hopper", "cudnn"]))
def test_checkpoint(backend):
    if backend.interpreted:
        pytest.skip("the interpreter's callbacks cannot be rematerialised")
    inputs = random_inputs(2, 520, 520, 2, 1, 64, backend.dtype)
    actual = with_gradients(jax.checkpoint(functools.partial(backend.attention, causal=True)))(*inputs)
    assert_close(actual, oracle(*inputs, causal=True), backend.tolerance)


def test_forward_mode_on_the_references():
    q, k, v, tangent = random_inputs(1, 300, 300, 1, 1, 8, jnp.float32)
    attend = jax.jit(lambda q: attention(q, k, v, causal=True))
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(attend, (q,), (tangent,))
    with use_references():
        derivative = jax.jvp(attend, (q,), (tangent,))[1]
    ahead, behind = (oracle(np.float64(q) + h * np.float64(tangent), k, v, q, causal=True)[0] for h in (1e-6, -1e-6))
    assert relative_error(derivative, (ahead - behind) / 2e-6) < 1e-4


class DensePasses:
    """A kernel that the partitioner cannot see into: it reverses the batch and back."""

    @staticmethod
    def forward(q, k, v, mask, scale):
        flip = functools.partial(jax.tree.map, lambda x: x[::-1])
        return flip(reference.attend(*flip((q, k, v, mask)), scale)), (q[..., 0].swapaxes(1, 2),)

    @staticmethod
    def backward(q, k, v, mask, out, saved, d_out, scale, deterministic):
        return jax.vjp(lambda *qkv: DensePasses.forward(*qkv, mask, scale)[0], q, k, v)[1](d_out)


def through_opaque_kernel(q, k, v, segment_ids, **options):
    kernel = functools.partial(transforms.differentiable, DensePasses, scale=0.25, deterministic=False, **options)
    return transforms.on_each_device(kernel, q, k, v, Mask.describe(q.shape[1], k.shape[1], True, None, segment_ids))


def through_kernel_for_another_platform(q, k, v, segment_ids):
    return through_opaque_kernel(q, k, v, segment_ids, platform="tpu")


def through_fold(q, k, v, segment_ids):
    return attention(q, k, v, causal=True, segment_ids=segment_ids)


def sharded_inputs(axis_type, key_heads):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu"))
    inputs = random_inputs(2, 520, 520, 4, key_heads, 16, jnp.float32)
    ids = random_ids(np.random.default_rng(0), 2, 520, "sorted")
    specs = [jax.P("data", None, "model" if x.shape[2] > 1 else None) for x in inputs] + [jax.P("data")]
    placed = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip((*inputs, ids), specs, strict=True)]
    return mesh, specs, placed, oracle(*inputs, causal=True, segment_ids=ids)


@pytest.mark.parametrize("attend", [through_fold, through_opaque_kernel])
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("key_heads", [2, 1])
def test_sharded_batch_and_heads_are_not_gathered(attend, axis_type, key_heads):
    _, _, inputs, expected = sharded_inputs(axis_type, key_heads)
    compiled = with_gradients(attend).lower(*inputs).compile()
    actual = compiled(*inputs)
    assert_close(actual, expected, 2e-5)
    assert "all-gather" not in compiled.as_text() and "collective-permute" not in compiled.as_text()
    assert actual[0].sharding.is_equivalent_to(inputs[0].sharding, 4)


@pytest.mark.parametrize("attend", [through_fold, through_opaque_kernel])
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize(("heads", "key_heads"), [(4, 2), (12, 3), (12, 6)])
def test_heads_split_more_finely_than_key_heads(attend, axis_type, heads, key_heads):
    mesh = jax.make_mesh((4,), ("model",), (axis_type,), devices=jax.devices("cpu"))
    inputs = random_inputs(2, 24, 24, heads, key_heads, 16, jnp.float32)
    specs = [jax.P(None, None, "model" if x.shape[2] == heads else None) for x in inputs]
    placed = jax.device_put(list(inputs), [NamedSharding(mesh, spec) for spec in specs])
    assert_close(with_gradients(attend)(*placed, None), oracle(*inputs, causal=True), 2e-5)


@pytest.mark.parametrize("attend", [through_fold, through_opaque_kernel, through_kernel_for_another_platform])
def test_inside_a_callers_shard_map(attend):
    mesh, specs, inputs, expected = sharded_inputs(AxisType.Explicit, 1)
    local = jax.shard_map(attend, mesh=mesh, in_specs=(*specs[:3], specs[4]), out_specs=specs[0])
    assert_close(with_gradients(local)(*inputs), expected, 2e-5)


def test_flax_layers_give_their_own_results():
    x = jax.random.normal(jax.random.key(0), (2, 3, 10, 16))
    causal = jnp.tril(jnp.ones((1, 1, 1, 10, 10), bool))
    ours = flax_attention_fn(causal=True)
    with jax.default_matmul_precision("highest"):
        expected, variables = linen.MultiHeadAttention(2).init_with_output(jax.random.key(1), x, mask=causal)
        np.testing.assert_allclose(
            linen.MultiHeadAttention(2, attention_fn=ours).apply(variables, x), expected, atol=1e-5
        )
        layer = functools.partial(nnx.MultiHeadAttention, 2, 16, decode=False)
        expected = layer(rngs=nnx.Rngs(0))(x, mask=causal)
        np.testing.assert_allclose(layer(attention_fn=ours, rngs=nnx.Rngs(0))(x), expected, atol=1e-5)
        stock, adapted = layer(rngs=nnx.Rngs(0)), layer(attention_fn=flax_attention_fn(), rngs=nnx.Rngs(0))
        np.testing.assert_allclose(*(each(x[0, :, :4], x[0], is_causal=True) for each in (stock, adapted)), atol=1e-5)


def test_the_xla_folds_second_derivatives_where_a_query_sees_one_key_or_none():
    x, direction = np.random.default_rng(0).standard_normal((2, 1, 6, 2, 4))
    options = {"causal": True, "segment_ids": np.int32([[0, 0, -1, 1, 1, 1]]), "implementation": "xla"}
    gradient = jax.jit(jax.grad(lambda x: jnp.sum(attention(x, x, x, **options) ** 2)))
    with jax.enable_x64():
        differences = (gradient(x + 1e-6 * direction) - gradient(x - 1e-6 * direction)) / 2e-6
        actual = jax.jit(jax.grad(lambda x: jnp.sum(gradient(x) * direction)))(x)
        np.testing.assert_allclose(actual, differences, atol=1e-6)


def test_flax_adapter_refuses_what_it_would_otherwise_ignore():
    x = jnp.ones((1, 4, 2, 8))
    with pytest.raises(ValueError, match="Describe the mask"):
        flax_attention_fn()(x, x, x, mask=jnp.ones((4, 4), bool))
    with pytest.raises(ValueError, match="dropout_rate=0"):
        flax_attention_fn()(x, x, x, dropout_rate=0.1, deterministic=False)
