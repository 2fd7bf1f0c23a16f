"""The main backward kernel: each job holds a block of keys and values and streams the queries that see them.

Its scores are transposed, so that the weights and their gradients feed the next products straight from registers.
In the one-pass backward it also adds its share of dq to a float32 array.
"""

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
from pallas_kernels.hopper import CHUNK, ROWS, Ring, per_column


def key_gradients(
    inputs: dict[str, jax.Array],
    mask: Mask,
    reach: jax.Array | None,
    scale: float,
    tiling: Tiling,
    wanted: tuple[str, ...],
) -> tuple[jax.Array, ...]:
    """The `wanted` ones of "dq", "dk" and "dv", from `q`, `k`, `v`, `d_out`, `log_normalizer` and `shift`."""
    q, k = inputs["q"], inputs["k"]
    splits = _splits(q, k, tiling)
    heads = k.shape[2] * splits
    group, block_q, one_pass = q.shape[2] // heads, tiling.block_columns, "dq" in wanted
    to_exponent = scale * math.log2(math.e)
    mask, kept = mask.transposed(), ("k", "v") if "dk" in wanted else ("k",)

    def visit(job: Job, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The block and the head of the queries at one step."""
        blocks, member = hopper.divide(index, group)
        return job.column_block(blocks), job.head * group + member

    def produce(refs: Refs, job: Job) -> None:
        held = refs.kv_ring.reserve(job.turn)
        for name in kept:
            tiles, source = getattr(refs, f"{name}_tiles"), getattr(refs, name)
            tiles.load(source, job.batch, job.row, lax.div(job.head, splits), *held)

        @pl.loop(0, job.steps)
        def _(index: jax.Array) -> None:
            block, head = visit(job, index)
            slot, barrier = refs.q_ring.reserve(job.step + index)
            refs.q_tiles.load(refs.q, job.batch, block * block_q, head, slot, barrier)
            refs.d_out_tiles.load(refs.d_out, job.batch, block * block_q, head, slot, barrier)
            for row, source in enumerate((refs.log_normalizer, refs.shift)):
                piece = source.at[job.batch, head, pl.ds(block * block_q, refs.statistics.shape[2])]
                plgpu.copy_gmem_to_smem(piece, refs.statistics.at[slot, row], barrier)
            masking.load_ids(mask, refs, job, block, slot, barrier)

    def consume(refs: Refs, job: Job) -> None:
        rows = masking.Rows(mask, tiling, refs, job)
        totals = {name: getattr(refs, f"{name}_total") for name in outputs}
        for total in totals.values():
            total[...] = hopper.full(total.shape, 0)
        held = refs.kv_ring.receive(job.turn)

        @pl.loop(0, job.steps)
        def _(index: jax.Array) -> None:
            (block, head), step = visit(job, index), job.step + index
            slot, own = refs.q_ring.receive(step), hopper.unhoisted(held, step)
            queries, d_rows = refs.q_tiles.chunks(slot), refs.d_out_tiles.chunks(slot)
            log_normalizer, shift = (refs.statistics.at[slot, row, :block_q] for row in range(2))
            # Products take all of shared memory's bandwidth, so it is read before they start, if registers allow.
            early = lax.optimization_barrier(hopper.load_columns(log_normalizer)) if block_q <= ROWS else None
            if "dk" in wanted:
                refs.d_weights[...] = per_column(hopper.load_columns(shift), rows.shape)
            refs.scores[...] = rows.bias(block, head, scale)
            hopper.multiply_transposed(refs.scores, refs.k_tiles.chunks(own, rows.within_block), queries)
            if "dk" in wanted:
                hopper.multiply_transposed(refs.d_weights, refs.v_tiles.chunks(own, rows.within_block), d_rows)

            scores = plgpu.wgmma_accumulator_load(refs.scores, wait_n=tiling.chunks * ("dk" in wanted))
            scores = rows.hide(scores, block, slot, surplus_rows=one_pass)
            normalizer = hopper.load_columns(log_normalizer) if early is None else early
            weights = jnp.exp2(scores * to_exponent - per_column(normalizer, rows.shape))
            if "dk" in wanted:
                d_scores = (weights * refs.d_weights[...]).astype(q.dtype)
            if one_pass:
                _offer(refs, d_scores, step)
            if "dv" in wanted:
                hopper.multiply(refs.dv_total, weights.astype(q.dtype), d_rows)
            if one_pass:
                _start_dq(refs, own, step)
            if "dk" in wanted:
                hopper.multiply(refs.dk_total, d_scores, queries)
            if one_pass:
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                refs.dq_tiles[consumer_index()] = plgpu.wgmma_accumulator_load(refs.dq_part, wait_n=tiling.chunks)
            plgpu.wgmma_wait(0)
            refs.q_ring.release(step)
            if one_pass:
                _add_dq(refs, job.batch, block * block_q, head)

        refs.kv_ring.release(job.turn)
        results = [(x[...] * scale if name == "dk" else x[...], getattr(refs, name)) for name, x in totals.items()]
        refs.results.store(consumer_index(), job.batch, rows.first, job.head, *results)

    ids = masking.allocate_ids(mask, tiling)
    shared = ids | {
        **{f"{name}_tiles": tiling.held_tiles(q.dtype) for name in kept},
        **dict.fromkeys(("q_tiles", "d_out_tiles"), tiling.streamed_tiles(q.dtype)),
        "results": tiling.result_tiles(q.dtype, 1 if one_pass or tiling.wide else 2),
        "statistics": plgpu.SMEM((tiling.stages, 2, block_q + -block_q % 64), jnp.float32),
        "kv_ring": Ring.allocate(tiling.held, len(kept) * tiling.chunks, tiling.consumers),
        "q_ring": Ring.allocate(tiling.stages, 2 * tiling.chunks + 2 + len(ids), tiling.consumers),
    }
    outputs = {
        name: jax.ShapeDtypeStruct((*k.shape[:2], heads, k.shape[3]), k.dtype) for name in wanted if name != "dq"
    }
    accumulators = dict.fromkeys(("scores", "d_weights"), (ROWS, block_q))
    accumulators |= {f"{name}_total": (ROWS, tiling.width) for name in outputs}
    sums = {}
    reach = None if reach is None else reach.reshape(-1, heads, group).max(2)
    if one_pass:
        ranges = block_ranges(mask, tiling.block_rows, block_q, reach).repeat(2, axis=2)  # the consumers keep in step
        whole_blocks = q.shape[1] + -q.shape[1] % block_q
        sums["dq"] = jax.ShapeDtypeStruct((q.shape[0], whole_blocks, q.shape[2], tiling.width), jnp.float32)
        accumulators["dq_part"] = (ROWS, CHUNK)
        shared |= {
            "d_scores": hopper.swizzled((2, block_q // ROWS, tiling.block_rows, ROWS), q.dtype),
            "dq_tiles": hopper.swizzled((2, ROWS, CHUNK), jnp.float32),
            "offered": plgpu.Barrier(num_arrivals=2, num_barriers=2),
        }
    else:
        ranges = block_ranges(mask, ROWS, block_q, reach)

    kernel = Kernel("attention_dkv", produce, consume, tiling, shared, accumulators, ("q_ring",), group, one_pass)
    results = kernel(mask, ranges, heads, inputs, outputs, sums)
    if splits > 1:
        results |= {name: results[name].reshape(*k.shape[:3], splits, -1).sum(3, jnp.float32) for name in outputs}
    if one_pass:
        results["dq"] = results["dq"][:, : q.shape[1], :, : q.shape[3]] * scale
    return tuple(results[name].astype(q.dtype) for name in wanted)


def _splits(q: jax.Array, k: jax.Array, tiling: Tiling) -> int:
    """How many jobs share the query heads of one key head: as few as keep the GPU busy for four waves."""
    group, jobs = q.shape[2] // k.shape[2], k.shape[0] * k.shape[2] * -(-k.shape[1] // tiling.block_rows)
    return next((n for n in range(1, group) if group % n == 0 and n * jobs >= 4 * hopper.MULTIPROCESSORS), group)


# In the one-pass backward, a step's block of dq is two 64 × 64 halves, side by side or one above the other.
# Each consumer computes one half, from both consumers' gradients of the scores.


def _half(refs: Refs) -> tuple[hopper.Index, hopper.Index]:
    return (consumer_index(), 0) if refs.d_scores.shape[1] == 2 else (0, consumer_index())


def _offer(refs: Refs, d_scores: jax.Array, step: jax.Array) -> None:
    """Two buffers alternate. The other consumer finished with this one before it offered the last step's."""
    for part in range(refs.d_scores.shape[1]):
        own_keys = pl.ds(consumer_index() * ROWS, ROWS)
        refs.d_scores[step & 1, part, own_keys] = d_scores[:, part * ROWS : (part + 1) * ROWS]


def _start_dq(refs: Refs, held: jax.Array, step: jax.Array) -> None:
    plgpu.commit_smem()
    plgpu.barrier_arrive(refs.offered.at[step & 1])
    plgpu.barrier_wait(refs.offered.at[step & 1])
    part, chunk = _half(refs)
    refs.dq_part[...] = hopper.full(refs.dq_part.shape, 0)
    plgpu.wgmma(refs.dq_part, refs.d_scores.at[step & 1, part].transpose((1, 0)), refs.k_tiles.tiled.at[held, chunk])


def _add_dq(refs: Refs, batch: jax.Array, row: jax.Array, head: jax.Array) -> None:
    part, chunk = _half(refs)
    piece = refs.dq.at[batch, pl.ds(row + part * ROWS, ROWS), head, pl.ds(chunk * CHUNK, CHUNK)]
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(refs.dq_tiles.at[consumer_index()], piece, reduction_op="add")
