"""The Hopper kernel. A block takes the queries of one key head, and folds the cache from the newest slot backwards.

If there are few key heads and the cache is long, several blocks share each, and XLA merges their results.
"""

import functools
import math
from types import SimpleNamespace as Refs
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.hopper import CHUNK, ROWS, Ref, Tiles, per_column, per_row
from pallas_kernels.transforms import blank

STAGES = 3
SLOTS = 64  # a step. With more, the registers would no longer hold three blocks on a multiprocessor.
SMALLEST_SHARE = 512  # slots


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    first: jax.Array,
    slot: jax.Array,
    slopes: jax.Array | None,
    window: int,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    (batch, heads, width), key_heads, (streams, capacity, _) = q.shape, k.shape[1], keys.shape
    group, chunks, to_exponent = heads // key_heads, pl.cdiv(width, CHUNK), width**-0.5 * math.log2(math.e)
    shares = max(1, min(window // SMALLEST_SHARE, 2 * hopper.MULTIPROCESSORS // streams))

    def body(operands: dict[str, Any], out: Ref, *logs: Ref, **scratch: Any) -> None:
        refs, (row, head, share) = Refs(**operands, **scratch), map(lax.axis_index, ("row", "head", "share"))
        stream, newest, oldest = row * key_heads + head, refs.slot[0], refs.first[row]
        refs.q_tiles.load(refs.new, row, head * group, 0, 0, refs.q_arrived)  # Rows past the group go unused.
        for part, target in enumerate(refs.token):
            plgpu.copy_gmem_to_smem(refs.new.at[row, heads + part * key_heads + head, 0], target, refs.q_arrived)
        oldest = jnp.maximum(oldest, newest - window + 1)
        steps = lax.div(newest - oldest + (shares - share) * SLOTS - 1, shares * SLOTS)

        def span(step: jax.Array) -> tuple[jax.Array, jax.Array]:
            end = newest - (step * shares + share) * SLOTS
            return jnp.maximum(end - SLOTS, 0), end

        def fetch(step: jax.Array) -> None:
            stage = lax.rem(step, STAGES)
            for tiles, cache in (refs.k_tiles, refs.keys), (refs.v_tiles, refs.values):
                tiles.load(cache, stream, span(step)[0], 0, stage, refs.filled.at[stage])

        pl.loop(0, jnp.minimum(steps, STAGES))(fetch)
        slope = None if slopes is None else hopper.load_rows(refs.slopes.at[head])
        plgpu.barrier_wait(refs.q_arrived)
        queries = refs.q_tiles.chunks(0)
        key, value = (hopper.load_columns(part).astype(jnp.float32) for part in refs.token)

        def fold(products: Ref, sums: Ref, step: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            """`merge_softmax` in base 2."""
            (maximum, mass, total), stage, (start, end) = state, lax.rem(step, STAGES), span(step)
            products[...] = hopper.full(products.shape, 0)
            plgpu.barrier_wait(refs.filled.at[stage])
            hopper.multiply_transposed(products, queries, refs.k_tiles.chunks(stage))
            slots = start + plgpu.broadcasted_iota(jnp.int32, products.shape, 1, layout=plgpu.Layout.WGMMA)
            scores = products[...] * to_exponent
            if slope is not None:
                scores -= per_row(slope, scores.shape) * (newest - slots).astype(jnp.float32)
            scores = jnp.where((oldest <= slots) & (slots < end), scores, -jnp.inf)
            new_maximum = jnp.maximum(maximum, hopper.combine_strips(jnp.maximum, scores, 8).max(1))
            decay, weights = jnp.exp2(maximum - new_maximum), jnp.exp2(scores - per_row(new_maximum, scores.shape))
            sums[...] = total * per_row(decay, total.shape)
            hopper.multiply(sums, weights.astype(q.dtype), refs.v_tiles.chunks(stage))
            mass, total = mass * decay + hopper.combine_strips(jnp.add, weights, 8).sum(1), sums[...]

            @pl.when(step + STAGES < steps)
            def _() -> None:
                plgpu.commit_smem()  # Every warp has finished with this stage.
                fetch(step + STAGES)

            return new_maximum, mass, total

        # The fold starts from the new token, so nothing waits for it to reach the cache. Each share takes a part of it.
        wide = jnp.concatenate([plgpu.load(part, layout=plgpu.Layout.WGMMA) for part in queries], 1).astype(jnp.float32)
        own_score = (wide * per_column(key, wide.shape)).sum(1) * to_exponent - math.log2(shares)
        start = own_score, hopper.full((ROWS, 8), 1).max(1), per_column(value, wide.shape)
        maximum, mass, total = pl.run_scoped(
            lambda *accumulators: lax.fori_loop(0, steps, functools.partial(fold, *accumulators), start),
            *(plgpu.ACC((ROWS, columns), jnp.float32) for columns in (SLOTS, width)),
        )
        refs.q_tiles.store(0, stream, 0 * share, share, (total * per_row(1 / mass, total.shape), out))
        for log in logs:
            log[stream, share] = maximum + jnp.log2(mass)

        @pl.when((share == 0) & (newest >= 0) & (newest < capacity))
        def _() -> None:
            for part, cache in zip(refs.token, (refs.keys, refs.values), strict=True):
                plgpu.copy_smem_to_gmem(part, cache.at[stream, newest, 0])

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    out_type = [jax.ShapeDtypeStruct((streams, group, shares, width), q.dtype)]
    out_type += [jax.ShapeDtypeStruct((streams, shares, ROWS), jnp.float32)] * (shares > 1)
    kernel = plgpu.kernel(
        body,
        out_type=out_type,
        scratch_types={
            "q_tiles": Tiles.allocate(1, ROWS, width, q.dtype),
            "k_tiles": Tiles.allocate(STAGES, SLOTS, width, q.dtype),
            "v_tiles": Tiles.allocate(STAGES, SLOTS, width, q.dtype),
            "token": [plgpu.SMEM((width,), q.dtype)] * 2,
            "q_arrived": plgpu.Barrier(num_arrivals=chunks + 2),
            "filled": plgpu.Barrier(num_arrivals=2 * chunks, num_barriers=STAGES),
        },
        grid=(batch, key_heads, shares),
        grid_names=("row", "head", "share"),
        kernel_name="decode_attention",
        compiler_params=plgpu.CompilerParams(approx_math=True, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0),
    )
    if slopes is not None:
        slopes = jnp.asarray(slopes, jnp.float32).reshape(key_heads, group) * math.log2(math.e)
        slopes = jnp.pad(slopes, [(0, 0), (0, ROWS - group)])
    # XLA drops this concatenation if the three are slices of one matrix, and otherwise fuses it with RoPE.
    new = jnp.concatenate([x.reshape(batch, -1) for x in (q, k, v)], 1).reshape(batch, -1, 1, width)

    def run(refs: list[Ref]) -> None:
        operands = {
            "new": new,
            "first": first,
            "slot": slot[None],
            "slopes": slopes,
            "keys": refs[0],
            "values": refs[1],
        }
        for ref, result in zip(refs[2:], kernel(operands), strict=True):
            ref[...] = result

    keys, values, out, *logs = pl.run_state(run)([keys[:, :, None], values[:, :, None], *map(blank, out_type)])
    if logs:
        parts = jnp.broadcast_to(logs[0][..., :group].mT[..., None], out.shape), out.astype(jnp.float32)
        _, out = lax.reduce(parts, (jnp.float32(-1e30), jnp.float32(0)), _merge, [2])
    return out.astype(q.dtype).reshape(q.shape), keys[:, :, 0], values[:, :, 0]


def _merge(one: tuple[jax.Array, jax.Array], other: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Two averages as one, each after the base-2 logarithm of its mass. Unlike a softmax, this is a single launch."""
    peak = jnp.maximum(one[0], other[0])
    first, second = jnp.exp2(one[0] - peak), jnp.exp2(other[0] - peak)
    return peak + jnp.log2(first + second), (first * one[1] + second * other[1]) / (first + second)
