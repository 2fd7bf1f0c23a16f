"""The public function: checks, and the choice of a backend."""

import math

import jax
import jax.numpy as jnp

from pallas_kernels import backends
from pallas_kernels.symmetric_matmul import reference
from pallas_kernels.symmetric_matmul.reference import Polynomial


def symmetric_matmul(
    a: jax.Array,
    b: jax.Array,
    *,
    polynomial: Polynomial = (0.0, 0.0, 1.0),
    transpose: bool = False,
    implementation: str | None = None,
) -> jax.Array:
    """`c₀·I + c₁·a + c₂·a·bᵀ`, for operands [..., n, k] whose result the caller knows to be symmetric.

    That holds if b is a, and if a and b are symmetric and commute. Sums are taken in at least float32 and rounded once.

    Args:
        polynomial: (c₀, c₁, c₂), as Python numbers. c₁ must be 0 unless a is square.
        transpose: take operands [..., k, n], and multiply `aᵀ·b`.
        implementation: "hopper", "reference", or None for the faster one that can serve the call.
    """
    if a.ndim < 2 or a.shape != b.shape or a.dtype != b.dtype or not jnp.issubdtype(a.dtype, jnp.floating):
        raise ValueError(
            "a and b must be floating-point matrices of one shape and dtype, "
            f"but they are {a.dtype}{list(a.shape)} and {b.dtype}{list(b.shape)}."
        )
    if polynomial[1] and a.shape[-2] != a.shape[-1]:
        raise ValueError(f"polynomial[1] adds a to the product, so a must be square, but it is {list(a.shape)}.")
    size, depth = a.shape[:-3:-1] if transpose else a.shape[-2:]
    refusals = {"reference": None, "hopper": _hopper_refusal(a, size, depth)}
    if backends.choose(implementation, refusals) == "reference":
        return reference.symmetric_matmul(a, b, polynomial, transpose)

    from pallas_kernels.symmetric_matmul import hopper  # Mosaic GPU is slow to import

    stack = (math.prod(a.shape[:-2]), *a.shape[-2:])
    result = hopper.symmetric_matmul(a.reshape(stack), b.reshape(stack), polynomial, transpose)
    return result.reshape(*a.shape[:-2], size, size)


def _hopper_refusal(a: jax.Array, size: int, depth: int) -> str | None:
    if a.dtype not in (jnp.float16, jnp.bfloat16):
        return f"it needs float16 or bfloat16, not {a.dtype}"
    if size % 128 or depth % 64 or not a.size:
        return f"it needs n and k to be positive multiples of 128 and 64, not {size} and {depth}"
    return backends.hopper_refusal()
