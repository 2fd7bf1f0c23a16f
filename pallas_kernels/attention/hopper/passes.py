"""Which kernels make up the two passes on Hopper, and their block sizes."""

import jax
import jax.numpy as jnp

from pallas_kernels.attention.hopper.dkv import key_gradients
from pallas_kernels.attention.hopper.dq import query_gradient
from pallas_kernels.attention.hopper.forward import fold
from pallas_kernels.attention.hopper.jobs import Tiling
from pallas_kernels.attention.mask import Mask
from pallas_kernels.attention.ranges import alibi_reach

# By head width: (consumers, columns of a block, blocks of columns in flight, blocks of rows held).
# Each fills most of the 227 KiB of shared memory, and keeps a consumer within 240 registers.
_FORWARD = {32: (2, 128, 4, 2), 64: (2, 128, 4, 2), 128: (2, 128, 2, 2), 192: (2, 64, 2, 1), 256: (2, 64, 2, 1)}
_DQ = {32: (2, 128, 4, 2), 64: (2, 128, 3, 2), 128: (2, 64, 3, 1), 192: (1, 64, 2, 1), 256: (1, 64, 1, 1)}
_DKV = {32: (2, 128, 4, 2), 64: (2, 128, 3, 2), 128: (2, 64, 3, 1), 192: (2, 64, 1, 1), 256: (2, 64, 1, 1)}
_ONE_PASS = {64: (2, 128, 2, 1), 128: (2, 64, 2, 1)}

# One pass has five products to the seven of two, but dq goes through memory in float32. That pays for long rows.
ONE_PASS_KEYS = 1536
# Bounding ALiBi's reach reads q and k once more, which pays from this length on.
REACH_KEYS = 512


def forward(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, scale: float) -> tuple[jax.Array, tuple]:
    reach = None
    if mask.slopes is not None and mask.columns >= REACH_KEYS:
        reach = alibi_reach(q, k, mask.slopes, scale)
    out, log_normalizer = fold(q, k, v, mask, reach, scale, _tiling(_FORWARD, q, mask))
    return out, (log_normalizer, reach)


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
    log_normalizer, reach = saved
    inputs = {"q": q, "k": k, "v": v, "d_out": d_out, "log_normalizer": log_normalizer}
    if not deterministic and _width(q) in _ONE_PASS and _keys_per_query(mask) >= ONE_PASS_KEYS:
        shift = -jnp.sum(out.astype(jnp.float32) * d_out.astype(jnp.float32), -1).swapaxes(1, 2)
        inputs["shift"] = jnp.pad(shift, ((0, 0), (0, 0), (0, log_normalizer.shape[2] - mask.rows)))
        tiling = Tiling(_width(q), *_ONE_PASS[_width(q)])
        return key_gradients(inputs, mask, reach, scale, tiling, ("dq", "dk", "dv"))

    dq, inputs["shift"] = query_gradient(inputs | {"out": out}, mask, reach, scale, _tiling(_DQ, q, mask))
    tiling = _tiling(_DKV, q, mask.transposed())
    runs = [("dk", "dv")] if tiling.width <= 128 else [("dk",), ("dv",)]  # two wide totals overflow the registers
    return dq, *(x for wanted in runs for x in key_gradients(inputs, mask, reach, scale, tiling, wanted))


def _width(q: jax.Array) -> int:
    return min(width for width in _FORWARD if width >= q.shape[3])


def _keys_per_query(mask: Mask) -> int:
    """How many keys a query sees on average; 0 where that depends on the data."""
    if mask.row_ids is not None or mask.slopes is not None:
        return 0
    average = mask.columns - mask.rows // 2 if mask.after == 0 else mask.columns
    return average if mask.before is None else min(average, mask.before + (mask.after or 0))


def _tiling(table: dict[int, tuple[int, int, int, int]], q: jax.Array, mask: Mask) -> Tiling:
    width = _width(q)
    consumers, columns, stages, held = table[width]
    short_documents = mask.row_ids is not None and mask.columns <= 2048 and width <= 64
    if columns == 128 and (short_documents or mask.columns <= 64):  # narrow blocks waste less
        columns, stages = 64, 2 * stages
    if mask.before is mask.after is mask.row_ids is None:  # equal blocks: 197 columns are 2 × 104, not 2 × 128
        blocks = -(-mask.columns // columns)
        columns = -(-mask.columns // (8 * blocks)) * 8
    return Tiling(width, consumers, columns, stages, held)
