"""The passes on Hopper. All projections are one product, which writes or reads each one's columns where they belong."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from pallas_kernels.linear.reference import Projection
from pallas_kernels.product.api import Product
from pallas_kernels.product.epilogue import Operands, Results


def _add(operands: Operands) -> Results:
    return Results([sum((*operands.per_column, *operands.matrices), operands.products[0])])


def forward(
    x: jax.Array, projections: Sequence[Projection], residual: jax.Array | None, fp8: bool
) -> Sequence[jax.Array]:
    right, widths = jnp.concatenate([kernel.T for kernel, _ in projections]), [k.shape[1] for k, _ in projections]
    biases = []
    if any(bias is not None for _, bias in projections):
        biases = [
            jnp.concatenate([jnp.zeros(k.shape[1], x.dtype) if bias is None else bias for k, bias in projections])
        ]
    addends = [] if residual is None else [residual]
    return Product("linear", _add, [x], [right], addends, per_column=biases, widths=widths, fp8=fp8).compute().matrices


def input_gradient(
    projections: Sequence[Projection], d_outs: Sequence[jax.Array], summed: Sequence[jax.Array], fp8: bool
) -> tuple[jax.Array, Iterator[jax.Array]]:
    """Also the column sums of `summed`, for the biases' gradients."""
    right = jnp.concatenate([kernel for kernel, _ in projections], 1)
    product = Product("linear_gradient", _add, d_outs, [right], summed=summed, fp8=fp8)
    if len(d_outs) == 1 and not product.rounds:  # cuBLAS is as fast, and needs no compiling
        return jnp.dot(d_outs[0], right.T), (x.sum(0, jnp.float32) for x in summed)
    results = product.compute()
    return results.matrices[0], iter(results.side_sums)


def biased(projections: Sequence[Projection], d_outs: Sequence[jax.Array]) -> list[jax.Array]:
    return [d for (_, bias), d in zip(projections, d_outs, strict=True) if bias is not None]


def weight_gradients(
    x: jax.Array, projections: Sequence[Projection], d_outs: Sequence[jax.Array], sums: Iterator[jax.Array]
) -> list[Projection]:
    def product(*operands: jax.Array) -> jax.Array:
        x, d_out = jax.lax.optimization_barrier(operands)  # or XLA would copy all of `d_outs` into one array
        return jnp.dot(x.T, d_out)

    pairs = zip(projections, d_outs, strict=True)
    return [(product(x, d), None if bias is None else next(sums).astype(bias.dtype)) for (_, bias), d in pairs]


def backward(arguments: tuple, _: tuple, d_outs: Sequence[jax.Array], fp8: bool) -> tuple:
    x, projections, residual = arguments
    dx, sums = input_gradient(projections, d_outs, biased(projections, d_outs), fp8)
    # XLA would leave the weights' gradients to the end of the backward pass, and keep their operands until then.
    gradients = jax.lax.optimization_barrier((dx, weight_gradients(x, projections, d_outs, sums)))
    return *gradients, None if residual is None else d_outs[0]
