"""The passes on Hopper. The first product of each has the elementwise work as its epilogue.

The forward pass saves the hidden features' slopes in place of the activation's inputs. The backward pass then only
multiplies by them, and sums the biases' gradients on the way.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.hopper_product import Operands, Product, Results
from pallas_kernels.linear import hopper as linear
from pallas_kernels.linear.reference import Projection


def _times_sigmoid(steepness: float, cubic: float, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """x·σ(steepness·x + cubic·x³), through tanh, which is one instruction."""
    inner, inner_slope = (
        (x * x * (cubic / 2) + steepness / 2, x * x * (3 * cubic) + steepness) if cubic else (steepness / 2, steepness)
    )
    gate = jnp.tanh(x * inner) * 0.5 + 0.5
    value = x * gate
    return value, (value - value * gate) * inner_slope + gate


def _gelu_erf(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    gate = lax.erf(x * math.sqrt(0.5)) * 0.5 + 0.5
    return x * gate, x * jnp.exp(x * x * -0.5) * (2 * math.pi) ** -0.5 + gate


def _relu_squared(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    positive = jnp.maximum(x, 0.0)
    return positive * positive, 2 * positive


_WITH_SLOPE: dict[str, Callable[[jax.Array], tuple[jax.Array, jax.Array]]] = {
    "quick_gelu": functools.partial(_times_sigmoid, 1.702, 0),
    "gelu_tanh": functools.partial(_times_sigmoid, math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715),
    "gelu_erf": _gelu_erf,
    "silu": functools.partial(_times_sigmoid, 1, 0),
    "relu": lambda x: (jnp.maximum(x, 0.0), jnp.where(x <= 0, 0.0, 1.0)),
    "relu_squared": _relu_squared,
}


@functools.cache
def _activate(activation: str, biased: tuple[bool, ...], saving: bool) -> Callable[[Operands], Results]:
    def epilogue(operands: Operands) -> Results:
        biases = iter(operands.per_column)
        first, *gated = (x + next(biases) if add else x for x, add in zip(operands.products, biased, strict=True))
        value, slope = _WITH_SLOPE[activation](first)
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
    epilogue = _chain(tuple(bias is not None for _, bias in projections))
    d_hidden, sums, *_ = Product("feed_forward_gradient", epilogue, [d_out], [down[0]], slopes, fp8=fp8).compute()
    d_biases = iter(sums)
    d_projections = [
        (
            linear.projection_gradient(x, (kernel, None), d)[0],
            None if bias is None else next(d_biases).astype(bias.dtype),
        )
        for d, (kernel, bias) in zip(d_hidden, projections, strict=True)
    ]
    gradients = (
        linear.input_gradient(projections, d_hidden, fp8),
        d_projections,
        linear.projection_gradient(hidden, down, d_out),
    )
    return *jax.lax.optimization_barrier(gradients), None if residual is None else d_out
