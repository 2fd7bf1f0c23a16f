"""Rounding to 8-bit floats for Hopper's tensor cores, with a scale for each row."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import backends
from pallas_kernels.hopper import Ref, store_narrow
from pallas_kernels.hopper_rows import Rows

E4M3 = jnp.float8_e4m3fn


def quantize(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`x` in E4M3, and the factor that restores each row. XLA would read a large `x` twice."""
    if x.size < backends.FUSE_FROM or backends.rows_refusal(*x.shape):
        return _round(x.astype(jnp.float32), lambda factors: factors[:, None])
    rows = Rows(len(x), x.shape[1], per_multiprocessor=12)

    def kernel(rounded: Ref, factors: Ref, x: Ref) -> None:
        def step(own: Any, _: None) -> None:
            values, own_factors = _round(rows.load(x.at[own]), rows.along)
            store_narrow(rounded.at[own], values)
            store_narrow(factors.at[own], own_factors)

        rows.fold(step, None)

    results = jax.ShapeDtypeStruct(x.shape, E4M3), jax.ShapeDtypeStruct(x.shape[:1], jnp.float32)
    return rows.launch("quantize", kernel, results, x=x)


def _round(x: jax.Array, along_rows: Callable[[jax.Array], jax.Array]) -> tuple[jax.Array, jax.Array]:
    factors = jnp.maximum(jnp.abs(x).max(-1) * (1 / float(jnp.finfo(E4M3).max)), 1e-30)
    return (x * along_rows(1 / factors)).astype(E4M3), factors
