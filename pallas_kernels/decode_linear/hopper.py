"""The Hopper kernel. A block computes 64 outputs of a few rows, transposed, so that the tensor cores pad little.

Where that would leave most multiprocessors idle, a cluster of blocks shares the inputs, and its first block adds up.
Most of a launch is latency, so all copies start at once: first those of x, whose norm then hides the weights' arrival.
"""

import functools
from collections.abc import Sequence
from types import SimpleNamespace as Refs
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.feed_forward.hopper import WITH_SLOPE
from pallas_kernels.hopper import CHUNK, ROWS, Ref, Tiles, per_row
from pallas_kernels.linear.reference import Projection
from pallas_kernels.norm.reference import norm

WIDEST_NORM = 2048  # that a warpgroup's registers hold; XLA computes a wider one
SHARED_BYTES = 220 * 2**10

# Eight rows of each chunk, with every row inside one warp.
_BY_ROW = plgpu.Layout.TILED(
    plgpu.Tiling(((1, 8, CHUNK), (2, CHUNK), (4,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)


class Plan(NamedTuple):
    """A block holds `rows` of x, and one of the `shares` of the inputs, in `steps` of so many `chunks`."""

    rows: int
    shares: int
    steps: int
    chunks: int
    stages: int

    @classmethod
    def choose(cls, rows: int, inputs: int, outputs: int, kernels: int, normalizing: bool) -> Self:
        block_rows, all_chunks = 8 if rows <= 8 else 16, inputs // CHUNK
        spare = hopper.MULTIPROCESSORS // (outputs // ROWS * pl.cdiv(rows, block_rows))
        for_memory = 4 if inputs > 4096 else pl.cdiv(inputs, 2048)
        shares = 1 if normalizing else _largest_divisor(all_chunks, min(max(spare, for_memory), 8))
        chunks = _largest_divisor(all_chunks // shares, 4)
        steps = all_chunks // shares // chunks
        taken = block_rows * (2 * inputs // shares + 4 * (shares - 1) * kernels * ROWS) + 8 * inputs * normalizing
        room = (SHARED_BYTES - taken) // (2 * kernels * chunks * CHUNK * ROWS)
        return cls(block_rows, shares, steps, chunks, min(steps, room, max(2, 12 // chunks // kernels)))


def _largest_divisor(number: int, limit: int) -> int:
    return max(each for each in range(1, limit + 1) if number % each == 0)


def project(
    x: jax.Array,
    projections: Sequence[Projection],
    scale: jax.Array | None,
    shift: jax.Array | None,
    residual: jax.Array | None,
    *,
    eps: float,
    activation: str | None,
) -> jax.Array:
    (rows, inputs), outputs, count = x.shape, projections[0][0].shape[1], len(projections)
    if scale is not None and not CHUNK < inputs <= WIDEST_NORM:  # Mosaic finds no layout for a single chunk
        x, scale, shift = norm(x, scale, shift, eps, shift is not None), None, None
    plan = Plan.choose(rows, inputs, outputs, count, scale is not None)
    grid, depth = (outputs // ROWS, pl.cdiv(rows, plan.rows)), plan.chunks * CHUNK
    vectors = [vector.reshape(-1, CHUNK) for vector in (scale, shift) if vector is not None]
    warpgroups = plan.rows // 8 if vectors else 1

    def body(operands: dict[str, Any], out: Ref, **scratch: Any) -> None:
        refs, column, row = Refs(**operands, **scratch), lax.axis_index("column"), lax.axis_index("row")
        share, warpgroup = lax.axis_index("share") if plan.shares > 1 else 0, lax.axis_index("warpgroup")
        own_rows, own_columns = pl.ds(row * plan.rows, plan.rows), pl.ds(column * ROWS, ROWS)

        def fetch(step: jax.Array) -> None:
            stage, own_inputs = lax.rem(step, plan.stages), pl.ds((share * plan.steps + step) * depth, depth)
            for index, (kernel, _) in enumerate(refs.projections):
                source = kernel.at[own_inputs, own_columns]
                plgpu.copy_gmem_to_smem(source, refs.weights.at[stage, index], refs.filled.at[stage])

        @pl.when(warpgroup == 0)
        def start_copies() -> None:
            refs.x_tiles.load(refs.x, 0, own_rows.start, share, 0, refs.arrived)
            for source, target in zip(refs.vectors, refs.staged, strict=True):
                plgpu.copy_gmem_to_smem(source, target, refs.arrived)
            pl.loop(0, plan.stages)(fetch)
            if residual is not None:
                plgpu.copy_gmem_to_smem(
                    refs.residual.at[own_rows, own_columns], refs.result.untiled.at[0, 0], refs.arrived
                )

        biases = [bias if bias is None else hopper.load_rows(bias.at[own_columns]) for _, bias in refs.projections]
        plgpu.barrier_wait(refs.arrived)
        if vectors:
            _normalize(refs.x_tiles.tiled.at[0, :, pl.ds(warpgroup * 8, 8)], eps, *refs.staged)
            plgpu.barrier_arrive(refs.normalized)

        def multiply(*totals: Ref) -> list[jax.Array]:
            @pl.loop(0, plan.steps)
            def _(step: jax.Array) -> None:
                stage = lax.rem(step, plan.stages)
                plgpu.barrier_wait(refs.filled.at[stage])
                for chunk in range(plan.chunks):
                    right = refs.x_tiles.tiled.at[0, step * plan.chunks + chunk].transpose((1, 0))
                    for index, total in enumerate(totals):
                        left = refs.weights.at[stage, index, pl.ds(chunk * CHUNK, CHUNK)].transpose((1, 0))
                        plgpu.wgmma(total, left, right)
                if plan.stages < plan.steps:
                    plgpu.wgmma_wait(0)
                    plgpu.commit_smem()  # Every warp has finished with this stage.
                    pl.when(step + plan.stages < plan.steps)(lambda: fetch(step + plan.stages))

            return [total[...] for total in totals]

        def finish(totals: list[jax.Array]) -> None:
            if plan.shares > 1:
                plgpu.barrier_wait(refs.gathered)
            y, *others = (
                sum((refs.parts[other, index] for other in range(plan.shares - 1)), _add_bias(total, biases[index]))
                for index, total in enumerate(totals)
            )
            y = functools.reduce(jnp.multiply, others, WITH_SLOPE[activation](y)[0] if activation else y)
            y = plgpu.layout_cast(y.astype(x.dtype), plgpu.Layout.WGMMA)
            y, result = (
                plgpu.layout_cast(y, plgpu.Layout.WGMMA_TRANSPOSED),
                refs.result.tiled.at[0, 0].transpose((1, 0)),
            )
            result[...] = y if residual is None else y + result[...]
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(refs.result.untiled.at[0, 0], out.at[own_rows, own_columns])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        def send(totals: list[jax.Array]) -> None:
            for index, total in enumerate(totals):
                target, first = refs.parts.at[share - 1, index], jnp.int32(0)
                plgpu.async_store_smem(
                    total, target, refs.gathered, cluster_idx=first, cluster_dim="share", optimized=False
                )

        @pl.when(warpgroup == 0)
        def compute() -> None:
            if vectors:
                plgpu.barrier_wait(refs.normalized)
            totals = pl.run_scoped(multiply, *[plgpu.ACC((ROWS, plan.rows), jnp.float32)] * count)
            pl.when(share == 0)(lambda: finish(totals))
            pl.when(share > 0)(lambda: send(totals))

    scratch = {
        "x_tiles": Tiles.allocate(1, plan.rows, plan.steps * depth, x.dtype),
        "weights": hopper.swizzled((plan.stages, count, depth, ROWS), x.dtype),
        "result": Tiles.allocate(1, plan.rows, ROWS, x.dtype),
        "staged": [plgpu.SMEM(vector.shape, vector.dtype) for vector in vectors],
        "arrived": plgpu.Barrier(num_arrivals=plan.steps * plan.chunks + len(vectors) + (residual is not None)),
        "normalized": plgpu.Barrier(num_arrivals=warpgroups),
        "filled": plgpu.Barrier(num_arrivals=count, num_barriers=plan.stages),
    }
    cluster: dict[str, Any] = {}
    if plan.shares > 1:
        scratch["parts"] = hopper.swizzled((plan.shares - 1, count, ROWS, plan.rows), jnp.float32)
        scratch["gathered"] = plgpu.Barrier(num_arrivals=(plan.shares - 1) * count)
        cluster = {"cluster": (plan.shares,), "cluster_names": ("share",)}
    kernel = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((rows, outputs), x.dtype),
        scratch_types=scratch,
        grid=grid,
        grid_names=("column", "row"),
        num_threads=warpgroups,
        thread_name="warpgroup",
        kernel_name="decode_linear",
        compiler_params=plgpu.CompilerParams(approx_math=True, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0),
        **cluster,
    )
    operands = {"projections": projections, "vectors": vectors, "residual": residual}
    return kernel({"x": x.reshape(1, rows, plan.shares, -1), **operands})


def _add_bias(total: jax.Array, bias: jax.Array | None) -> jax.Array:
    return total if bias is None else total + per_row(bias.astype(jnp.float32), total.shape)


def _normalize(x: Ref, eps: float, scale: Ref, shift: Ref | None = None) -> None:
    """In place, on `[chunks, 8, 64]`."""
    y = plgpu.load(x, layout=_BY_ROW, optimized=False).astype(jnp.float32)

    def mean(terms: jax.Array) -> jax.Array:
        return lax.broadcast_in_dim(terms.sum(0).sum(1) * (1 / (len(y) * CHUNK)), y.shape, (1,))

    def per_input(vector: Ref) -> jax.Array:
        return lax.broadcast_in_dim(plgpu.load(vector, optimized=False).astype(jnp.float32), y.shape, (0, 2))

    if shift is not None:
        y -= mean(y)
    y *= lax.rsqrt(mean(y * y) + eps) * per_input(scale)
    x[...] = (y if shift is None else y + per_input(shift)).astype(x.dtype)
    plgpu.commit_smem()
