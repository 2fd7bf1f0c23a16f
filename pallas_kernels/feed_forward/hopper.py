"""The passes on Hopper. The first product of each has the elementwise work as its epilogue.

The forward pass saves the hidden features' slopes in place of the activation's inputs. The backward pass then only
multiplies by them, and sums the biases' gradients on the way.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from pallas_kernels.linear import hopper as linear
from pallas_kernels.linear.reference import Projection
from pallas_kernels.product.api import Product
from pallas_kernels.product.epilogue import Operands, Results


def _times_sigmoid(coefficients: tuple[float, ...], x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """x·σ(c₀x + c₁x³ + …), through tanh, which is one instruction."""
    square = jnp.minimum(x * x, 64.0)  # The gate is saturated by then, and a negative coefficient would reopen it.

    def series(terms: list[float]) -> jax.Array | float:
        return terms[0] + square * series(terms[1:]) if terms[1:] else terms[0]

    gate = jnp.tanh(x * series([c / 2 for c in coefficients])) * 0.5 + 0.5
    value = x * gate
    return value, (value - value * gate) * series([(2 * n + 1) * c for n, c in enumerate(coefficients)]) + gate


def _relu_squared(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    positive = jnp.maximum(x, 0.0)
    return positive * positive, 2 * positive


WITH_SLOPE: dict[str, Callable[[jax.Array], tuple[jax.Array, jax.Array]]] = {
    "quick_gelu": functools.partial(_times_sigmoid, (1.702,)),
    "gelu_tanh": functools.partial(_times_sigmoid, (math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715)),
    "gelu_erf": functools.partial(_times_sigmoid, (1.595428, 0.0736083, -0.0006343)),  # a fit, within 2e-5 of Φ
    "silu": functools.partial(_times_sigmoid, (1,)),
    "relu": lambda x: (jnp.maximum(x, 0.0), jnp.where(x <= 0, 0.0, 1.0)),
    "relu_squared": _relu_squared,
}


@functools.cache
def _activate(activation: str, biased: tuple[bool, ...], saving: bool) -> Callable[[Operands], Results]:
    def epilogue(operands: Operands) -> Results:
        biases = iter(operands.per_column)
        first, *gated = (x + next(biases) if add else x for x, add in zip(operands.products, biased, strict=True))
        value, slope = WITH_SLOPE[activation](first)
        matrices = [value * gated[0], slope * gated[0], value] if gated else [value, slope]
        return Results(matrices if saving else matrices[:1])

    return epilogue


@functools.cache
def _chain(biased: tuple[bool, ...]) -> Callable[[Operands], Results]:
    def epilogue(operands: Operands) -> Results:
        gradients = [operands.products[0] * slope for slope in operands.matrices]
        return Results(gradients, column_sums=[x for x, add in zip(gradients, biased, strict=True) if add])

    return epilogue


def forward(
    x: jax.Array,
    projections: Sequence[Projection],
    down: Projection,
    residual: jax.Array | None,
    activation: str,
    fp8: bool,
    saving: bool = True,
) -> tuple[jax.Array, Sequence[jax.Array]]:
    """The output, and the hidden features with their slope along each projection."""
    epilogue = _activate(activation, tuple(bias is not None for _, bias in projections), saving)
    kernels, biases = [kernel.T for kernel, _ in projections], [bias for _, bias in projections if bias is not None]
    saved = Product("feed_forward", epilogue, [x], kernels, per_column=biases, fp8=fp8).compute().matrices
    return linear.forward(saved[0], [down], residual, fp8)[0], saved


def backward(arguments: tuple, saved: Sequence[jax.Array], d_out: jax.Array, fp8: bool) -> tuple:
    (x, projections, down, residual), (hidden, *slopes) = arguments, saved
    epilogue, summed = _chain(tuple(bias is not None for _, bias in projections)), linear.biased([down], [d_out])
    results = Product("feed_forward_gradient", epilogue, [d_out], [down[0]], slopes, summed=summed, fp8=fp8).compute()
    d_hidden, sums = results.matrices, iter([*results.column_sums, *results.side_sums])
    dx = linear.input_gradient(projections, d_hidden, [], fp8)[0]
    d_projections = linear.weight_gradients(x, projections, d_hidden, sums)
    gradients = dx, d_projections, *linear.weight_gradients(hidden, [down], [d_out], sums)
    return *jax.lax.optimization_barrier(gradients), None if residual is None else d_out
