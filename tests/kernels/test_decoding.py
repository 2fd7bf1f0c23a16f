"""`decode_attention` and `decode_linear` against NumPy in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import assume_target, decode_attention, decode_linear
from tests import oracles
from tests.kernels import interpreter
from tests.kernels.fused import ON_HOPPER, assert_close, cases, draw, exact, running


def attention_inputs(implementation, batch, heads, key_heads, width, capacity):
    rng, new, cache = np.random.default_rng(capacity), (batch, key_heads, width), (batch * key_heads, capacity, width)
    return [draw(implementation, rng, *shape) for shape in ((batch, heads, width), new, new, cache, cache)]


@pytest.mark.parametrize(
    ("implementation", "sizes", "first", "slot", "alibi", "window"),
    [
        *cases((3, 1, 64, 384), [7], 330, True, None, interpret=True),
        *cases((4, 2, 32, 8), [0, 5, 2], 5, False, None),
        *cases((2, 2, 128, 1100), [0, 1099, 600], 1099, False, 1050),
        *cases((6, 2, 64, 100), [0, 90], 97, True, 9),
        *cases((12, 12, 64, 384), list(range(0, 320, 10)), 321, False, None, plain=()),
        *cases((64, 1, 256, 20000), [3], 19000, True, None, plain=()),
    ],
)
def test_attention_stores_the_token_and_weighs_what_it_sees(implementation, sizes, first, slot, alibi, window):
    heads, key_heads, width, _ = sizes
    inputs = attention_inputs(implementation, len(first), *sizes)
    slopes = np.geomspace(0.1, 1e-4, heads, dtype=np.float32) * alibi
    options = {"alibi_slopes": slopes if alibi else None, "window": window, "implementation": implementation}
    with running(implementation):
        out, *stored = jax.jit(partial(decode_attention, **options))(*inputs, np.array(first), slot)

    q, k, v, keys, values = exact(inputs)
    keys[:, slot], values[:, slot] = k.reshape(-1, width), v.reshape(-1, width)
    np.testing.assert_array_equal(exact(stored), [keys, values])
    expected = np.zeros_like(q)
    for row, head in np.ndindex(q.shape[:2]):
        seen = np.arange(max(first[row], slot + 1 - (window or slot + 1)), slot + 1)
        stream = row * key_heads + head // (heads // key_heads)
        scores = keys[stream, seen] @ q[row, head] / width**0.5 - slopes[head] * (slot - seen)
        expected[row, head] = oracles.softmax(scores) @ values[stream, seen]
    assert_close(implementation, out, expected)


@pytest.mark.parametrize("implementation", cases(plain=(), interpret=True))
def test_the_kernel_reads_only_the_filled_slots_and_writes_none_past_the_end(implementation):
    q, k, v, *cache = attention_inputs(implementation, 1, 1, 1, 64, 512)
    attend = jax.jit(partial(decode_attention, q, k, v, implementation=implementation))
    unread = (jnp.arange(512) < 64) | (jnp.arange(512) >= 300)
    with running(implementation):
        expected = attend(*cache, np.array([200]), 300)[0]
        out = attend(*(jnp.where(unread[None, :, None], jnp.nan, x) for x in cache), np.array([200]), 300)[0]
        stored = attend(*cache, np.array([0]), 512)[1:]
    assert_close(implementation, out, expected, roundings=0)
    np.testing.assert_array_equal(exact(stored), exact(cache))


@pytest.mark.parametrize(
    ("implementation", "rows", "inputs", "outputs", "norm", "activation", "extras"),
    [
        *cases(19, 128, 128, "layer", "gelu_tanh", "bias", interpret=True),
        *cases(3, 1088, 64, "rms", "silu", "gate residual", interpret=True),
        *cases(1, 768, 768, None, None, "bias residual"),
        *cases(32, 3072, 768, None, "relu_squared", "bias residual", plain=()),
        *cases(64, 576, 128, None, "gelu_erf", "gate bias"),
        *cases(9, 4096, 4096, "rms", "quick_gelu", "", plain=()),
    ],
)
def test_linear_matches_the_formula(implementation, rows, inputs, outputs, norm, activation, extras):
    random = partial(draw, implementation, np.random.default_rng(rows))
    x, scale, shift = random(rows, 1, inputs, mean=3), random(inputs), random(inputs) if norm == "layer" else None
    up, gate = [
        (random(inputs, outputs, scale=inputs**-0.5), random(outputs) if "bias" in extras else None) for _ in "ug"
    ]
    gate, residual = gate if "gate" in extras else None, random(rows, 1, outputs) if "residual" in extras else None

    @jax.jit
    def call(x, up, gate, residual):
        options = {"norm": norm and (scale, shift, 0.1), "activation": activation}
        return decode_linear(x, up, gate=gate, residual=residual, implementation=implementation, **options)

    with running(implementation):
        out = call(x, up, gate, residual)
    y, up, gate, residual, scale, shift = exact((x, up, gate, residual, scale, shift))
    if norm:
        y = y - y.mean(-1, keepdims=True) * (norm == "layer")
        y = y / np.sqrt((y**2).mean(-1, keepdims=True) + 0.1) * scale + (0 if shift is None else shift)
    first, last = (y @ kernel + (0 if bias is None else bias) for kernel, bias in (gate or up, up))
    y = (oracles.ACTIVATIONS[activation](first) if activation else first) * (last if gate else 1)
    assert_close(implementation, out, y if residual is None else y + residual, roundings=2)


def both(x, kernel, cache):
    q = decode_linear(x, (kernel, None), norm=(kernel[0], None, 1e-5))
    q = decode_linear(q, (kernel, None), residual=x).reshape(len(x), -1, 64)
    return decode_attention(q, q, q, cache, cache, jnp.zeros(len(x), int), 5, alibi_slopes=jnp.ones(q.shape[1]))[0]


@pytest.mark.slow
@pytest.mark.skipif(not (interpreter.AVAILABLE or ON_HOPPER), reason="needs a newer jax")
def test_a_hopper_takes_the_kernels_unless_the_arrays_are_elsewhere_or_spread():
    arrays = [np.ones(shape, jnp.bfloat16) for shape in ((4, 128), (128, 128), (8, 2048, 64))]
    mesh = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    spread = jax.device_put(arrays, jax.NamedSharding(mesh, jax.P("rows")))
    for arguments, platform, kernels in (arrays, "cuda", 3), (arrays, "cpu", 0), (spread, "cuda", 0):
        with assume_target("hopper"):
            text = jax.jit(both).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
        assert text.count("@mosaic_gpu") == kernels


def test_mistakes_are_explained():
    q, k, v, keys, values = attention_inputs("reference", 2, 4, 2, 8, 6)
    x, projection, first = q[0], (keys[0].T, None), np.zeros(2, int)
    for call, message in [
        (partial(decode_attention, q[:, :3], k, v, keys, values, first, 1), "must divide"),
        (partial(decode_attention, q, k, v, keys[:2], values, first, 1), r"keys is float32\[2, 6, 8\]"),
        (partial(decode_attention, q, k, v, keys, values, first[:1], 1), r"first must have shape \[2\]"),
        (partial(decode_attention, q, k, v, keys, values, first, 1, window=0), "at least 1"),
        (partial(decode_attention, q, k, v, keys, values, first, 1, implementation="hopper"), "cannot serve"),
        (partial(decode_linear, x, projection, gate=(x.T, None)), "gate's kernel"),
        (partial(decode_linear, x, projection, norm=(x[0, :1], None, 1e-5)), "one value a feature"),
        (partial(decode_linear, x, projection, activation="swish"), "Unknown activation"),
        (partial(decode_linear, x, projection, implementation="hopper"), "needs bfloat16"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
