"""The kernels for Hopper. Rows go straight into registers, so each array is read or written once.

A block is one warpgroup that takes every so-manyth group of rows. Each thread keeps the same columns throughout, and
with them its part of the gradients of the scale and the bias. The backward pass recomputes the moments.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import fragmented_array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.hopper import Ref
from pallas_kernels.norm.api import WARP_WIDTH

FORWARD_BLOCKS, BACKWARD_BLOCKS = 5, 3  # on each multiprocessor


@dataclasses.dataclass(frozen=True)
class _Rows:
    """An array `[count, width]` in groups: four rows with a warp each, or one wide row for all four warps."""

    count: int
    width: int
    per_multiprocessor: int

    @property
    def wide(self) -> bool:
        return self.width > WARP_WIDTH

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.width,) if self.wide else (4, self.width)

    @property
    def groups(self) -> int:
        return self.count if self.wide else self.count // 4

    @property
    def blocks(self) -> int:
        return min(self.groups, self.per_multiprocessor * hopper.MULTIPROCESSORS)

    @property
    def layout(self) -> Any:
        run = 4 if self.width % (512 if self.wide else 128) == 0 else 2
        if self.wide:
            return plgpu.Layout.WG_STRIDED(self.shape, run)
        tiling = fragmented_array.Tiling(((4, 32 * run), (run,)))
        return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)

    def fold(self, step: Callable[[Any, Any], Any], carry: Any) -> Any:
        def turn(index: jax.Array, carry: Any) -> Any:
            group = index * self.blocks + lax.axis_index("block")
            return step(group if self.wide else pl.ds(group * 4, 4), carry)

        turns = hopper.divide(self.groups + self.blocks - 1 - lax.axis_index("block"), self.blocks)[0]
        return lax.fori_loop(0, turns, turn, carry)

    def load(self, source: Ref) -> jax.Array:
        """A group of rows, or a vector with a value for each feature."""
        repeated = source.shape != self.shape
        x = plgpu.load(source, layout=self.layout.reduce(0) if repeated else self.layout, optimized=False)
        return hopper.per_column(x.astype(jnp.float32), self.shape) if repeated else x.astype(jnp.float32)

    def mean(self, x: jax.Array, then: Callable[[jax.Array], jax.Array] = lambda x: x) -> jax.Array:
        """Of each row, repeated along it."""
        value = then(x.sum(-1) * (1 / self.width))
        return value if self.wide else hopper.per_row(value, self.shape)

    def standardize(self, x: jax.Array, eps: float, centre: bool) -> tuple[jax.Array, jax.Array]:
        """`x` with unit variance, and the factor that gave it."""
        x = x - self.mean(x) if centre else x
        factor = self.mean(x * x, lambda variance: lax.rsqrt(variance + eps))
        return x * factor, factor

    def launch(self, name: str, kernel: Callable[..., None], results: Any, **inputs: jax.Array | None) -> Any:
        given = {name: x for name, x in inputs.items() if x is not None}
        return plgpu.kernel(
            lambda *refs: kernel(*refs[len(given) :], **dict(zip(given, refs, strict=False))),
            out_type=results,
            grid=(self.blocks,),
            grid_names=("block",),
            kernel_name=name,
            compiler_params=plgpu.CompilerParams(approx_math=True, unsafe_no_auto_barriers=True),
        )(*given.values())


def forward(x: jax.Array, scale: jax.Array, bias: jax.Array | None, eps: float, centre: bool) -> jax.Array:
    rows = _Rows(*x.shape, FORWARD_BLOCKS)

    def kernel(out: Ref, x: Ref, scale: Ref, bias: Ref | None = None) -> None:
        def step(own: Any, _: None) -> None:
            y = rows.standardize(rows.load(x.at[own]), eps, centre)[0] * rows.load(scale)
            out[own] = (y if bias is None else y + rows.load(bias)).astype(out.dtype)

        rows.fold(step, None)

    return rows.launch("norm", kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), x=x, scale=scale, bias=bias)


def backward(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array | None,
    d_out: jax.Array,
    d_stream: jax.Array | None,
    eps: float,
    centre: bool,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The gradients of `x`, `scale` and `bias`. The first includes `d_stream`, which bypassed the norm."""
    rows, vectors = _Rows(*x.shape, BACKWARD_BLOCKS), 1 if bias is None else 2

    def kernel(dx: Ref, parts: Ref, x: Ref, scale: Ref, d_out: Ref, d_stream: Ref | None = None) -> None:
        def step(own: Any, sums: list[jax.Array]) -> list[jax.Array]:
            value, dy = rows.load(x.at[own]), rows.load(d_out.at[own])
            bypass = 0 if d_stream is None else rows.load(d_stream.at[own])
            unit, factor = rows.standardize(value, eps, centre)
            d_unit = dy * rows.load(scale)
            along = unit * rows.mean(d_unit * unit)
            dx[own] = (((d_unit - rows.mean(d_unit) if centre else d_unit) - along) * factor + bypass).astype(dx.dtype)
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
