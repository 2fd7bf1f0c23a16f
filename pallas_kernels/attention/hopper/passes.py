"""Which kernels make up the two passes on Hopper."""

import jax
import jax.numpy as jnp

from pallas_kernels.attention.hopper.dkv import key_gradients
from pallas_kernels.attention.hopper.dq import query_gradient
from pallas_kernels.attention.hopper.forward import fold
from pallas_kernels.attention.hopper.tiling import DKV, DQ, DV, FORWARD, ONE_PASS, Tiling, choose_tiling, padded_width
from pallas_kernels.attention.mask import Mask
from pallas_kernels.attention.ranges import alibi_reach

# One pass has five products to the seven of two, but dq goes through memory in float32. That pays for long rows.
ONE_PASS_KEYS = 2304
# Bounding ALiBi's reach reads q and k once more, which pays from this length on.
REACH_KEYS = 512


def forward(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, scale: float) -> tuple[jax.Array, tuple]:
    reach = None
    if mask.slopes is not None and mask.columns >= REACH_KEYS:
        reach = alibi_reach(q, k, mask.slopes, scale)
    out, log_normalizer = fold(q, k, v, mask, reach, scale, choose_tiling(FORWARD, q, mask))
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
    if not deterministic and padded_width(q) in ONE_PASS and _keys_per_query(mask) >= ONE_PASS_KEYS:
        inputs["shift"] = _shift(out, d_out, log_normalizer)
        tiling = Tiling(padded_width(q), *ONE_PASS[padded_width(q)])
        return key_gradients(inputs, mask, reach, scale, tiling, ("dq", "dk", "dv"))

    tiling = choose_tiling(DQ, q, mask)
    given = {"shift": _shift(out, d_out, log_normalizer)} if tiling.wide else {"out": out}  # no room for a wide `out`
    dq, inputs["shift"] = query_gradient(inputs | given, mask, reach, scale, tiling)
    gradients = [dq]
    for wanted, table in [(("dk",), DKV), (("dv",), DV)] if tiling.wide else [(("dk", "dv"), DKV)]:
        gradients += key_gradients(inputs, mask, reach, scale, choose_tiling(table, q, mask.transposed()), wanted)
    return tuple(gradients)


def _shift(out: jax.Array, d_out: jax.Array, like: jax.Array) -> jax.Array:
    """Each row's `-Σ out·d_out`."""
    shift = -jnp.sum(out.astype(jnp.float32) * d_out.astype(jnp.float32), -1).swapaxes(1, 2)
    return jnp.pad(shift, ((0, 0), (0, 0), (0, like.shape[2] - shift.shape[2])))


def _keys_per_query(mask: Mask) -> int:
    """How many keys a query sees on average; 0 where that depends on the data."""
    if mask.row_ids is not None or mask.slopes is not None:
        return 0
    average = mask.columns - mask.rows // 2 if mask.after == 0 else mask.columns
    return average if mask.before is None else min(average, mask.before + (mask.after or 0))
