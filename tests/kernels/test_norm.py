"""`residual_norm` against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import residual_norm
from tests.kernels.fused import assert_close, cases, draw, exact, running


def oracle(x, scale, bias, d_stream, d_out, centre):
    deviation = np.sqrt((x.var(1) if centre else (x**2).mean(1))[:, None] + 1e-5)
    unit, d_unit = (x - centre * x.mean(1, keepdims=True)) / deviation, d_out * scale
    dx = (d_unit - centre * d_unit.mean(1, keepdims=True) - unit * (d_unit * unit).mean(1, keepdims=True)) / deviation
    if bias is None:
        return (x, unit * scale), (dx + d_stream, (d_out * unit).sum(0))
    return (x, unit * scale + bias), (dx + d_stream, (d_out * unit).sum(0), d_out.sum(0))


@pytest.mark.parametrize(
    ("implementation", "rows", "width", "centre", "mean"),
    [
        *cases(96, 192, True, 0, interpret=True),
        *cases(12, 1280, False, 1, interpret=True),
        *cases(9004, 768, True, 50, plain=()),
        *cases(32 * 700, 64, False, 0, plain=()),
        *cases(4, 1024, False, 0),
        *cases(1100, 4096, True, 0, plain=()),
    ],
)
def test_both_passes_match_the_formulas(implementation, rows, width, centre, mean):
    rng = np.random.default_rng(rows)
    x, *cotangents = (draw(implementation, rng, rows, width, mean=m) for m in (mean, 0, 0))
    scale, bias = (jnp.asarray(rng.standard_normal(width), jnp.float32) for _ in range(2))
    arguments = x, scale, bias if centre else None
    with running(implementation):
        options = {"eps": 1e-5, "centre": centre, "residual": centre, "implementation": implementation}
        results, pullback = jax.vjp(lambda *arguments: residual_norm(*arguments, **options), *arguments)
        actual = jax.block_until_ready((results, pullback(tuple(cotangents))))
    assert_close(implementation, actual, oracle(*exact((*arguments, *cotangents)), centre))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"bias has shape \[1\]"):
        residual_norm(jnp.ones((4, 8)), jnp.ones(8), jnp.ones(1), eps=1e-5)
    with pytest.raises(ValueError, match="width must be a multiple of 64"):
        residual_norm(jnp.ones((4, 8), jnp.bfloat16), jnp.ones(8), eps=1e-5, implementation="hopper")
