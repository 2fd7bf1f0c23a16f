"""`linear` against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import linear
from tests.kernels.fused import assert_close, cases, draw, exact, running


@pytest.mark.parametrize(
    ("implementation", "rows", "inputs", "outputs", "with_residual"),
    [
        *cases(140, 128, {192: True, 64: False, 128: True}, False, interpret=True),
        *cases(260, 64, {320: True}, True, interpret=True),
        *cases(1, 64, {64: False}, False),
        *cases(9001, 448, {1344: True, 192: True}, False, plain=()),
        *cases(20000, 1024, {704: False}, True, plain=()),
    ],
)
def test_both_passes_match_the_formulas(implementation, rows, inputs, outputs, with_residual):
    rng = np.random.default_rng(rows)
    x, *d_outs = (draw(implementation, rng, rows, width) for width in (inputs, *outputs))
    residual = draw(implementation, rng, *d_outs[0].shape) if with_residual else None
    projections = [
        (
            draw(implementation, rng, inputs, width, scale=inputs**-0.5),
            draw(implementation, rng, width) if add else None,
        )
        for width, add in outputs.items()
    ]

    def call(x, projections, residual):
        return linear(x, *projections, residual=residual, implementation=implementation)

    with running(implementation):
        outs, pullback = jax.vjp(call, x, projections, residual)
        actual = jax.block_until_ready((outs, pullback(d_outs)))
    x, projections, residual, d_outs = exact((x, projections, residual, d_outs))
    pairs = list(zip(projections, d_outs, strict=True))
    expected = (
        [sum(term for term in (x @ kernel, bias, residual) if term is not None) for kernel, bias in projections],
        sum(d @ kernel.T for (kernel, _), d in pairs),
        [(x.T @ d, None if bias is None else d.sum(0)) for (_, bias), d in pairs],
        d_outs[0] if with_residual else None,
    )
    assert_close(implementation, actual, expected)


def test_bad_arguments_are_named():
    x, projection = jnp.ones((4, 8)), (jnp.ones((8, 3)), None)
    with pytest.raises(ValueError, match=r"residual \[4, 3\] needs one output"):
        linear(x, projection, projection, residual=jnp.ones((4, 3)))
    with pytest.raises(ValueError, match="must be floating-point"):
        linear(x.astype(int), projection)
