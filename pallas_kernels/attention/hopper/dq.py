"""The first kernel of the two-pass backward: each job holds a block of queries and sums their gradient."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.attention.hopper import masking
from pallas_kernels.attention.hopper.jobs import Job, Kernel, Refs, consumer_index
from pallas_kernels.attention.hopper.tiling import Tiling
from pallas_kernels.attention.mask import Mask, pad_to_blocks
from pallas_kernels.attention.ranges import block_ranges
from pallas_kernels.hopper import ROWS, Ring, per_row


def query_gradient(
    inputs: dict[str, jax.Array], mask: Mask, reach: jax.Array | None, scale: float, tiling: Tiling
) -> tuple[jax.Array, ...]:
    """dq, and each row's `shift = -Σ out·d_out`, from `q`, `k`, `v`, `d_out`, `log_normalizer`, `out` or `shift`."""
    q, kept = inputs["q"], [name for name in ("q", "d_out", "out") if name in inputs]
    group = q.shape[2] // inputs["k"].shape[2]
    to_exponent = scale * math.log2(math.e)

    def produce(refs: Refs, job: Job) -> None:
        key_head = lax.div(job.head, group)
        held = refs.q_ring.reserve(job.turn)
        for name in kept:
            getattr(refs, f"{name}_tiles").load(getattr(refs, name), job.batch, job.row, job.head, *held)

        @pl.loop(0, job.steps)
        def _(index: jax.Array) -> None:
            block, place = job.column_block(index), refs.kv_ring.reserve(job.step + index)
            refs.k_tiles.load(refs.k, job.batch, block * tiling.block_columns, key_head, *place)
            refs.v_tiles.load(refs.v, job.batch, block * tiling.block_columns, key_head, *place)
            masking.load_ids(mask, refs, job, block, *place)

    def consume(refs: Refs, job: Job) -> None:
        rows = masking.Rows(mask, tiling, refs, job)
        own_rows = job.batch, job.head, pl.ds(rows.first, ROWS)
        log_normalizer = hopper.load_rows(refs.log_normalizer.at[own_rows])
        refs.total[...] = hopper.full(refs.total.shape, 0)
        held = refs.q_ring.receive(job.turn)
        if "out" in kept:
            pairs = zip(*(x.chunks(held, rows.within_block) for x in (refs.out_tiles, refs.d_out_tiles)), strict=True)
            shift = -functools.reduce(jnp.add, ((_read(out) * _read(d_row)).sum(1) for out, d_row in pairs))
        else:
            shift = hopper.load_rows(refs.shift.at[own_rows])

        @pl.loop(0, job.steps)
        def _(index: jax.Array) -> None:
            block, step = job.column_block(index), job.step + index
            slot = refs.kv_ring.receive(step)
            own, slot = (hopper.unhoisted(x, step) if tiling.wide else x for x in (held, slot))
            queries, d_rows = (x.chunks(own, rows.within_block) for x in (refs.q_tiles, refs.d_out_tiles))
            keys = refs.k_tiles.chunks(slot)
            refs.d_weights[...] = per_row(shift, rows.shape)
            refs.scores[...] = rows.bias(block, job.head, scale)
            hopper.multiply_transposed(refs.scores, queries, keys)
            hopper.multiply_transposed(refs.d_weights, d_rows, refs.v_tiles.chunks(slot))

            scores = rows.hide(plgpu.wgmma_accumulator_load(refs.scores, wait_n=tiling.chunks), block, slot)
            weights = jnp.exp2(scores * to_exponent - per_row(log_normalizer, rows.shape))
            hopper.multiply(refs.total, (weights * refs.d_weights[...]).astype(q.dtype), keys)
            plgpu.wgmma_wait(0)
            refs.kv_ring.release(step)

        refs.q_ring.release(job.turn)
        dq = refs.total[...] * scale
        refs.results.store(consumer_index(), job.batch, rows.first, job.head, (dq, refs.dq))
        if "out" in kept:
            refs.shift[own_rows] = shift

    ids = masking.allocate_ids(mask, tiling)
    shared = ids | {
        **{f"{name}_tiles": tiling.held_tiles(q.dtype) for name in kept},
        **dict.fromkeys(("k_tiles", "v_tiles"), tiling.streamed_tiles(q.dtype)),
        "results": tiling.result_tiles(q.dtype, min(tiling.chunks, 2)),
        "q_ring": Ring.allocate(tiling.held, len(kept) * tiling.chunks, tiling.consumers),
        "kv_ring": Ring.allocate(tiling.stages, 2 * tiling.chunks + len(ids), tiling.consumers),
    }
    block = (ROWS, tiling.block_columns)
    accumulators = {"scores": block, "d_weights": block, "total": (ROWS, tiling.width)}
    kernel = Kernel("attention_dq", produce, consume, tiling, shared, accumulators, ("kv_ring",))
    inputs = inputs | {"log_normalizer": pad_to_blocks(inputs["log_normalizer"], 2, tiling.block_rows)}
    outputs = {"dq": jax.ShapeDtypeStruct(q.shape, q.dtype)}
    if "out" in kept:
        outputs["shift"] = tiling.row_statistics(q)
    results = kernel(mask, block_ranges(mask, ROWS, tiling.block_columns, reach), q.shape[2], inputs, outputs)
    return results["dq"], (inputs | results)["shift"]


def _read(chunk: hopper.Ref) -> jax.Array:
    return plgpu.load(chunk, layout=plgpu.Layout.WGMMA).astype(jnp.float32)
