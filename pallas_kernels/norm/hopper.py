"""The kernels for Hopper. The backward pass recomputes the moments, and sums the vectors' gradients in registers."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper import Ref
from pallas_kernels.hopper_rows import Rows

FORWARD_BLOCKS, BACKWARD_BLOCKS = 5, 3  # as many as the registers of a multiprocessor hold


def _mean(rows: Rows, x: jax.Array) -> jax.Array:
    return rows.along(x.sum(-1) * (1 / rows.width))


def _standardize(rows: Rows, x: jax.Array, eps: float, centre: bool) -> tuple[jax.Array, jax.Array]:
    """`x` with unit variance, and the factor that gave it."""
    x = x - _mean(rows, x) if centre else x
    factor = rows.along(lax.rsqrt((x * x).sum(-1) * (1 / rows.width) + eps))
    return x * factor, factor


def forward(x: jax.Array, scale: jax.Array, bias: jax.Array | None, eps: float, centre: bool) -> jax.Array:
    rows = Rows(len(x), x.shape[1], FORWARD_BLOCKS)

    def kernel(out: Ref, x: Ref, scale: Ref, bias: Ref | None = None) -> None:
        def step(own: Any, _: None) -> None:
            y = _standardize(rows, rows.load(x.at[own]), eps, centre)[0] * rows.load(scale)
            out[own] = (y if bias is None else y + rows.load(bias)).astype(out.dtype)

        rows.fold(step, None)

    return rows.launch("norm", kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), x=x, scale=scale, bias=bias)


def backward(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array | None,
    d_stream: jax.Array | None,
    d_out: jax.Array,
    eps: float,
    centre: bool,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The gradients of `x`, `scale` and `bias`. The first includes `d_stream`, which bypassed the norm."""
    rows, vectors = Rows(len(x), x.shape[1], BACKWARD_BLOCKS), 1 if bias is None else 2

    def kernel(dx: Ref, parts: Ref, x: Ref, scale: Ref, d_out: Ref, d_stream: Ref | None = None) -> None:
        def step(own: Any, sums: list[jax.Array]) -> list[jax.Array]:
            value, dy = rows.load(x.at[own]), rows.load(d_out.at[own])
            bypass = 0 if d_stream is None else rows.load(d_stream.at[own])
            unit, factor = _standardize(rows, value, eps, centre)
            d_unit = dy * rows.load(scale)
            along = unit * _mean(rows, d_unit * unit)
            dx[own] = (((d_unit - _mean(rows, d_unit) if centre else d_unit) - along) * factor + bypass).astype(
                dx.dtype
            )
            return [total + term for total, term in zip(sums, (dy * unit, dy), strict=False)]

        zeros = plgpu.layout_cast(jnp.zeros(rows.shape, jnp.float32), rows.layout)
        for index, total in enumerate(rows.fold(step, [zeros] * vectors)):
            parts[lax.axis_index("block"), index] = total if rows.wide else total.sum(0)

    results = (
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        jax.ShapeDtypeStruct((rows.blocks, vectors, rows.width), jnp.float32),
    )
    dx, parts = rows.launch("norm_gradient", kernel, results, x=x, scale=scale, d_out=d_out, d_stream=d_stream)
    sums = parts.sum(0)
    return dx, sums[0].astype(scale.dtype), None if bias is None else sums[1].astype(bias.dtype)
