"""The passes on Hopper. All projections are one product, which writes or reads each one's columns where they belong."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_kernels.hopper_product import Operands, Product, Results
from pallas_kernels.linear.reference import Projection

OWN_DX = True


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


def input_gradient(projections: Sequence[Projection], d_outs: Sequence[jax.Array], fp8: bool) -> jax.Array:
    right = jnp.concatenate([kernel for kernel, _ in projections], 1)
    if len(d_outs) == 1 and not OWN_DX:
        return jnp.dot(d_outs[0], right.T)
    return Product("linear_gradient", _add, d_outs, [right], fp8=fp8).compute().matrices[0]


def projection_gradient(x: jax.Array, projection: Projection, d_out: jax.Array) -> Projection:
    bias = projection[1]
    return jnp.dot(x.T, d_out), None if bias is None else d_out.sum(0, jnp.float32).astype(bias.dtype)


def backward(arguments: tuple, _: tuple, d_outs: Sequence[jax.Array], fp8: bool) -> tuple:
    x, projections, residual = arguments
    d_projections = [projection_gradient(x, *pair) for pair in zip(projections, d_outs, strict=True)]
    # XLA would leave the weights' gradients to the end of the backward pass, and keep their operands until then.
    gradients = jax.lax.optimization_barrier((input_gradient(projections, d_outs, fp8), d_projections))
    return *gradients, None if residual is None else d_outs[0]
