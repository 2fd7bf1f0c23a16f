"""The public function: checks, and the choice of a backend."""

import math

import jax
import jax.numpy as jnp

from pallas_kernels import backends
from pallas_kernels.symmetric_matmul import reference
from pallas_kernels.symmetric_matmul.reference import Polynomial

FEWEST_TILES = 64  # With fewer, most multiprocessors would idle, whereas cuBLAS divides the work more finely.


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
    count = math.prod(a.shape[:-2])
    refusals = {"hopper": _hopper_refusal(a, size, depth)}
    if count * size * (size + 128) < 2 * 128**2 * FEWEST_TILES:
        refusals = {"reference": None, **refusals}
    if backends.choose(implementation, refusals) == "reference":
        return reference.symmetric_matmul(a, b, polynomial, transpose)

    from pallas_kernels.symmetric_matmul import hopper  # Mosaic GPU is slow to import

    with jax.enable_x64(False):  # kernels index with int32
        stacks = (x.reshape(count, *x.shape[-2:]) for x in (a, b))
        result = hopper.symmetric_matmul(*stacks, polynomial, transpose).reshape(*a.shape[:-2], size, size)
    # Inside `shard_map`, a kernel's result does not vary with its operands unless we say so.
    varying = jax.typeof(a).manual_axis_type.varying | jax.typeof(b).manual_axis_type.varying
    return jax.lax.pcast(result, tuple(varying), to="varying") if varying else result


def _hopper_refusal(a: jax.Array, size: int, depth: int) -> str | None:
    if a.dtype not in (jnp.float16, jnp.bfloat16):
        return f"it needs float16 or bfloat16, not {a.dtype}"
    if size % 128 or depth % 64 or not a.size:
        return f"it needs n and k to be positive multiples of 128 and 64, not {size} and {depth}"
    mesh = jax.typeof(a).sharding.mesh
    if mesh.explicit_axes or any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
        return "it runs on one device, so on a mesh it must be inside jax.shard_map"
    return backends.hopper_refusal()
