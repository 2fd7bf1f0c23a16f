"""The forward kernel: each job holds a block of queries and folds the keys that they see."""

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
from pallas_kernels.attention.mask import Mask
from pallas_kernels.attention.ranges import block_ranges
from pallas_kernels.hopper import ROWS, Ring, per_row


def fold(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, reach: jax.Array | None, scale: float, tiling: Tiling
) -> tuple[jax.Array, ...]:
    """The output, and each row's base-2 log-normalizer as `[batch, heads, length in whole blocks]`."""
    group = q.shape[2] // k.shape[2]
    to_exponent = scale * math.log2(math.e)

    def produce(refs: Refs, job: Job) -> None:
        key_head = lax.div(job.head, group)
        refs.q_tiles.load(refs.q, job.batch, job.row, job.head, *refs.q_ring.reserve(job.turn))

        @pl.loop(0, job.steps)
        def _(index: jax.Array) -> None:
            block, step = job.column_block(index), job.step + index
            place = refs.k_ring.reserve(step)
            refs.k_tiles.load(refs.k, job.batch, block * tiling.block_columns, key_head, *place)
            masking.load_ids(mask, refs, job, block, *place)
            refs.v_tiles.load(refs.v, job.batch, block * tiling.block_columns, key_head, *refs.v_ring.reserve(step))

    def consume(refs: Refs, job: Job) -> None:
        rows = masking.Rows(mask, tiling, refs, job)
        refs.total[...] = hopper.full(refs.total.shape, 0)
        queries = refs.q_tiles.chunks(refs.q_ring.receive(job.turn), rows.within_block)

        def fold(index: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            """`merge_softmax` in base 2. While it runs, the tensor cores work for the other consumer."""
            maximum, mass = state
            block, step = job.column_block(index), job.step + index
            slot = refs.k_ring.receive(step)
            refs.scores[...] = rows.bias(block, job.head, scale)
            hopper.multiply_transposed(refs.scores, queries, refs.k_tiles.chunks(slot))
            refs.v_ring.receive(step)
            scores, total = refs.scores[...], plgpu.wgmma_accumulator_load(refs.total, wait_n=None)
            pl.when(index > 0)(lambda: refs.v_ring.release(step - 1))
            scores = rows.hide(scores, block, slot)
            refs.k_ring.release(step)

            new_maximum = jnp.maximum(maximum, hopper.combine_strips(jnp.maximum, scores, 8).max(1) * to_exponent)
            decay = jnp.exp2(maximum - new_maximum)
            weights = jnp.exp2(scores * to_exponent - per_row(new_maximum, scores.shape))
            refs.total[...] = total * per_row(decay, total.shape)
            hopper.multiply(refs.total, weights.astype(q.dtype), refs.v_tiles.chunks(slot))
            return new_maximum, mass * per_row(decay, mass.shape) + hopper.combine_strips(jnp.add, weights, 8)

        # A finite maximum keeps a row with nothing visible at zero mass, and away from NaN.
        lowest = hopper.full((ROWS, 8), float(jnp.finfo(jnp.float32).min)).max(1)
        maximum, mass = lax.fori_loop(0, job.steps, fold, (lowest, hopper.full((ROWS, 8), 0)))
        refs.q_ring.release(job.turn)
        mass = jnp.maximum(mass.sum(1), 1e-30)
        out = refs.total[...] * per_row(jnp.square(lax.rsqrt(mass)), refs.total.shape)
        refs.v_ring.release(job.step + job.steps - 1)
        refs.results.store(consumer_index(), job.batch, rows.first, job.head, (out, refs.out))
        refs.log_normalizer[job.batch, job.head, pl.ds(rows.first, ROWS)] = maximum + jnp.log2(mass)

    ids = masking.allocate_ids(mask, tiling)
    shared = ids | {
        "q_tiles": tiling.held_tiles(q.dtype),
        "k_tiles": tiling.streamed_tiles(q.dtype),
        "v_tiles": tiling.streamed_tiles(q.dtype),
        "results": tiling.result_tiles(q.dtype, min(tiling.chunks, 2)),
        "q_ring": Ring.allocate(tiling.held, tiling.chunks, tiling.consumers),
        "k_ring": Ring.allocate(tiling.stages, tiling.chunks + len(ids), tiling.consumers),
        "v_ring": Ring.allocate(tiling.stages, tiling.chunks, tiling.consumers),
    }
    accumulators = {"scores": (ROWS, tiling.block_columns), "total": (ROWS, tiling.width)}
    kernel = Kernel("attention_forward", produce, consume, tiling, shared, accumulators, ("k_ring", "v_ring"))
    outputs = {"out": jax.ShapeDtypeStruct(q.shape, q.dtype), "log_normalizer": tiling.row_statistics(q)}
    ranges = block_ranges(mask, ROWS, tiling.block_columns, reach)
    results = kernel(mask, ranges, q.shape[2], {"q": q, "k": k, "v": v}, outputs)
    return results["out"], results["log_normalizer"]
