"""The fold on a TPU. Arrays are held as `[batch, head, length, width]`, in whole blocks.

The last axis of each kernel's grid streams blocks of columns past one block of rows. Outside that block's range
the index stays put, so nothing is fetched, and the step is skipped.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.attention import online_softmax
from pallas_kernels.attention.mask import Mask, pad_to_blocks
from pallas_kernels.attention.ranges import block_ranges

VMEM_BUDGET = 14 * 2**20  # of the 16 MiB that a kernel gets on the smallest current TPUs
LANES = 128

Refs = SimpleNamespace


def vmem_bytes(block: int, width: int) -> int:
    """A bound on any of the three kernels' use of vector memory."""
    tile = block * (width + -width % LANES)
    operands = 2 * (6 * 2 * tile + 4 * 4 * block * LANES)  # double-buffered: six bf16 tiles, four padded vectors
    totals = 4 * 4 * tile + 2 * 4 * block * LANES  # two float32 totals and their updates; maximum and mass
    return operands + totals + 8 * 4 * block**2  # up to eight float32 temporaries shaped like the scores


def block_size(length: int, width: int) -> int:
    return next(
        size
        for size in (512, 256, LANES)
        if size == LANES or (size < length + LANES and vmem_bytes(size, width) <= VMEM_BUDGET)
    )


def forward(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, scale: float) -> tuple[jax.Array, tuple]:
    def step(refs: Refs, scores: jax.Array) -> None:
        state = online_softmax.block_state(scores, lambda weights: _product(weights, refs.v[...], 1, 0))
        merged = online_softmax.merge_softmax(refs.maximum[...], refs.mass[...], refs.total[...], *state)
        refs.maximum[...], refs.mass[...], refs.total[...] = merged

    def finish(refs: Refs) -> None:
        state = refs.maximum[...], refs.mass[...], refs.total[...]
        refs.out[...] = online_softmax.average(state).astype(q.dtype)
        column = online_softmax.log_normalizer(state)
        refs.log_normalizer[...] = jnp.broadcast_to(column, (len(column), LANES)).T[:1]

    totals = {"maximum": (1, -jnp.inf), "mass": (1, 0.0), "total": (q.shape[3], 0.0)}
    outputs = {"out": q, "log_normalizer": jax.ShapeDtypeStruct((q.shape[0], q.shape[2], q.shape[1]), jnp.float32)}
    out, log_normalizer = _call(step, finish, mask, scale, {"q": q, "k": k, "v": v}, outputs, totals)
    return out, (log_normalizer,)


def backward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    out: jax.Array,
    saved: tuple,
    d_out: jax.Array,
    scale: float,
    deterministic: bool,
) -> tuple[jax.Array, ...]:
    """Two passes, both deterministic: one holds queries for dq, and one holds keys for dk and dv."""

    def dq_step(refs: Refs, scores: jax.Array) -> None:
        log_normalizer, delta = (
            jnp.broadcast_to(x[...], (LANES, len(scores))).T[:, :1] for x in (refs.log_normalizer, refs.delta)
        )
        d_scores = jnp.exp(scores - log_normalizer) * (_product(refs.d_out[...], refs.v[...], 1, 1) - delta)
        refs.dq_total[...] += _product(d_scores, refs.k[...], 1, 0)

    def dq_finish(refs: Refs) -> None:
        refs.dq[...] = (scale * refs.dq_total[...]).astype(q.dtype)

    def dkv_step(refs: Refs, scores: jax.Array) -> None:
        weights = jnp.exp(scores - refs.log_normalizer[...])
        d_scores = weights * (_product(refs.v[...], refs.d_out[...], 1, 1) - refs.delta[...])
        refs.dv_total[...] += _product(weights, refs.d_out[...], 1, 0)
        refs.dk_total[...] += _product(d_scores, refs.q[...], 1, 0)

    def dkv_finish(refs: Refs) -> None:
        refs.dk[...] = (scale * refs.dk_total[...]).astype(k.dtype)
        refs.dv[...] = refs.dv_total[...].astype(v.dtype)

    delta = jnp.sum(out.astype(jnp.float32) * d_out.astype(jnp.float32), -1).swapaxes(1, 2)
    inputs = {"q": q, "k": k, "v": v, "d_out": d_out, "log_normalizer": saved[0], "delta": delta}
    zeros = (q.shape[3], 0.0)
    (dq,) = _call(dq_step, dq_finish, mask, scale, inputs, {"dq": q}, {"dq_total": zeros})
    totals = {"dk_total": zeros, "dv_total": zeros}
    return dq, *_call(dkv_step, dkv_finish, mask, scale, inputs, {"dk": k, "dv": v}, totals, hold_keys=True)


def _product(a: jax.Array, b: jax.Array, a_axis: int, b_axis: int) -> jax.Array:
    return lax.dot_general(a.astype(b.dtype), b, (((a_axis,), (b_axis,)), ((), ())), preferred_element_type=jnp.float32)


def _scores(refs: Refs, mask: Mask, products: jax.Array, row_block: Any, column_block: Any, slope: Any) -> jax.Array:
    row, column = (
        block * products.shape[axis] + lax.broadcasted_iota(jnp.int32, products.shape, axis)
        for axis, block in enumerate((row_block, column_block))
    )
    if mask.slopes is not None:
        products -= slope * mask.distance(row, column).astype(jnp.float32)
    tests = mask.conditions(row, column, *([] if mask.row_ids is None else [refs.row_ids[...], refs.column_ids[...]]))
    if mask.columns % products.shape[1]:
        tests.append(column < mask.columns)
    return jnp.where(functools.reduce(jnp.logical_and, tests), products, -jnp.inf) if tests else products


def _call(
    step: Callable[[Refs, jax.Array], None],
    finish: Callable[[Refs], None],
    mask: Mask,
    scale: float,
    inputs: dict[str, jax.Array],
    outputs: dict[str, Any],
    totals: dict[str, tuple[int, float]],
    hold_keys: bool = False,
) -> list[jax.Array]:
    """Run `step` on the scores of each visible block, and `finish` once for each block of rows.

    `totals` gives the width and first value of each float32 scratch buffer.
    """
    (batch, q_length, heads, width), (_, k_length, key_heads, _) = inputs["q"].shape, inputs["k"].shape
    block_q, block_k, group = block_size(q_length, width), block_size(k_length, width), heads // key_heads
    mask = mask.transposed() if hold_keys else mask
    block_rows, block_columns = (block_k, block_q) if hold_keys else (block_q, block_k)
    ranges = block_ranges(mask, block_rows, block_columns)
    row_blocks, column_blocks = ranges.shape[2], pl.cdiv(mask.columns, block_columns)
    grid = (
        (batch, key_heads, row_blocks, group, column_blocks)
        if hold_keys
        else (batch, heads, row_blocks, 1, column_blocks)
    )

    def locate(b: Any, head: Any, row: Any, member: Any, column: Any, table: Any, _: Any) -> SimpleNamespace:
        entry = 2 * ((b if len(ranges) > 1 else 0) * row_blocks + row)
        fetched = jnp.clip(column, table[entry], table[entry + 1] - 1)
        q, k = (
            ((head * group + member, fetched), (head, row))
            if hold_keys
            else ((head, row), (lax.div(head, group), fetched))
        )
        return SimpleNamespace(b=b, row=row, column=fetched, visible=fetched == column, q=q, k=k)

    def spec(shape: tuple[int | None, ...], index: Callable[[SimpleNamespace], tuple]) -> pl.BlockSpec:
        return pl.BlockSpec(shape, lambda *ids: index(locate(*ids)))

    def arrange(name: str, x: jax.Array) -> tuple[jax.Array, pl.BlockSpec]:
        if x.ndim == 3:  # one number for each query
            return pad_to_blocks(x, 2, block_q)[:, :, None], spec(
                (None, None, 1, block_q), lambda at: (at.b, at.q[0], 0, at.q[1])
            )
        side, block = ("k", block_k) if name in ("k", "v", "dk", "dv") else ("q", block_q)
        return pad_to_blocks(x.swapaxes(1, 2), 2, block), spec(
            (None, None, block, width), lambda at: (at.b, *getattr(at, side), 0)
        )

    operands = {name: arrange(name, x) for name, x in inputs.items()}
    ids = mask.padded(block_rows, block_columns)
    if ids.row_ids is not None and ids.column_ids is not None:
        operands["row_ids"] = ids.row_ids[:, :, None], spec((None, block_rows, 1), lambda at: (at.b, at.row, 0))
        operands["column_ids"] = (
            ids.column_ids[:, None],
            spec((None, 1, block_columns), lambda at: (at.b, 0, at.column)),
        )
    results = [arrange(name, jnp.zeros_like(x)) for name, x in outputs.items()]

    def kernel(table: Any, slopes: Any, *buffers: Any) -> None:
        refs = Refs(**dict(zip([*operands, *outputs, *totals], buffers, strict=True)))
        b, head, row, member, column = map(pl.program_id, range(5))
        at, position = locate(b, head, row, member, column, table, slopes), member * column_blocks + column

        @pl.when(position == 0)
        def _() -> None:
            for name, (size, value) in totals.items():
                getattr(refs, name)[...] = jnp.full((block_rows, size), value, jnp.float32)

        @pl.when(at.visible)
        def _() -> None:
            rows, columns = (refs.k, refs.q) if hold_keys else (refs.q, refs.k)
            slope = None if mask.slopes is None else slopes[at.b * heads + at.q[0]]
            step(refs, _scores(refs, mask, scale * _product(rows[...], columns[...], 1, 1), at.row, at.column, slope))

        pl.when(position == grid[3] * column_blocks - 1)(lambda: finish(refs))

    blocked = pl.pallas_call(
        kernel,
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x, _ in results],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=grid,
            in_specs=[block for _, block in operands.values()],
            out_specs=[block for _, block in results],
            scratch_shapes=[pltpu.VMEM((block_rows, size), jnp.float32) for size, _ in totals.values()],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 3 + ("arbitrary",) * 2),
    )(
        ranges[..., :2].ravel(),
        jnp.zeros(1) if mask.slopes is None else mask.slopes.ravel(),
        *(x for x, _ in operands.values()),
    )
    return [
        x[:, :, 0, : mask.rows] if like.ndim == 3 else x[:, :, : mask.rows].swapaxes(1, 2)
        for x, like in zip(blocked, outputs.values(), strict=True)
    ]
