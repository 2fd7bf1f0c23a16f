"""`feed_forward` against NumPy in float64, with slopes from central differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import feed_forward
from tests.kernels.fused import assert_close, cases, draw, exact, running
from tests.oracles import ACTIVATIONS


def oracle(activation, x, projections, down, d_out):
    first, *gated = (x @ kernel + (0 if bias is None else bias) for kernel, bias in projections)
    formula, gate = ACTIVATIONS[activation], gated[0] if gated else 1
    value, slope = formula(first), (formula(first + 1e-7) - formula(first - 1e-7)) / 2e-7
    pairs = list(zip((d_out @ down.T * slope * gate, d_out @ down.T * value), projections, strict=False))
    d_projections = [(x.T @ d, None if bias is None else d.sum(0)) for d, (_, bias) in pairs]
    return value * gate @ down, (sum(d @ kernel.T for d, (kernel, _) in pairs), d_projections, (value * gate).T @ d_out)


@pytest.mark.parametrize(
    ("implementation", "activation", "rows", "width", "hidden", "biases"),
    [
        *cases("gelu_tanh", 600, 128, 192, [True], interpret=True),  # a consumer takes a second turn
        *cases("silu", 130, 64, 128, [False, True], interpret=True),
        *cases("gelu_erf", 1, 64, 64, [True]),
        *cases("quick_gelu", 4500, 448, 1344, [False], plain=()),
        *cases("quick_gelu", 50, 64, 64, [False]),
        *cases("relu", 257, 64, 320, [True]),
        *cases("relu_squared", 2500, 192, 1088, [True, True], plain=()),
        *cases("relu_squared", 9, 64, 64, [True]),
    ],
)
def test_both_passes_match_the_formulas(implementation, activation, rows, width, hidden, biases):
    rng = np.random.default_rng(rows)
    x, d_out = (draw(implementation, rng, rows, width) for _ in range(2))
    down = draw(implementation, rng, hidden, width, scale=hidden**-0.5)
    projections = [
        (
            draw(implementation, rng, width, hidden, scale=2 * width**-0.5),
            draw(implementation, rng, hidden) if b else None,
        )
        for b in biases
    ]

    down_bias = draw(implementation, rng, width) if biases[-1] else None

    def call(x, projections, down, down_bias):
        gate = projections[0] if len(projections) == 2 else None
        return feed_forward(
            x, projections[-1], (down, down_bias), activation=activation, gate=gate, implementation=implementation
        )

    with running(implementation):
        out, pullback = jax.vjp(call, x, projections, down, down_bias)
        actual = jax.block_until_ready((call(x, projections, down, down_bias), out, pullback(d_out)))
    out, gradients = oracle(activation, *exact((x, projections, down, d_out)))
    if biases[-1]:
        out, gradients = out + exact(down_bias), (*gradients, exact(d_out).sum(0))
    assert_close(implementation, actual, (out, out, gradients))


def test_bad_arguments_are_named():
    x, up, down = jnp.ones((4, 8)), (jnp.ones((8, 64)), None), (jnp.ones((64, 8)), None)
    with pytest.raises(ValueError, match="Unknown activation 'tanh'"):
        feed_forward(x, up, down, activation="tanh")
    with pytest.raises(ValueError, match=r"not \[8, 64\] and \[8\]"):
        feed_forward(x, (up[0], jnp.ones(8)), down, activation="relu")
    with pytest.raises(ValueError, match="needs bfloat16"):
        feed_forward(x, up, down, activation="relu", implementation="hopper")
