"""The public function: checks, and the choice of a backend."""

import functools
import math

import jax
import jax.numpy as jnp

from pallas_kernels import backends
from pallas_kernels.partitioning import vary_together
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
    with jax.enable_x64(False):  # kernels index with int32
        return _on_hopper(a, b, tuple(polynomial), transpose, automatic=implementation is None)


@functools.partial(jax.jit, static_argnames=("polynomial", "transpose", "automatic"))
def _on_hopper(a: jax.Array, b: jax.Array, polynomial: Polynomial, transpose: bool, automatic: bool) -> jax.Array:
    from pallas_kernels.symmetric_matmul import hopper  # Mosaic GPU is slow to import

    def kernel(a: jax.Array, b: jax.Array) -> jax.Array:
        stacks = (x.reshape(-1, *x.shape[-2:]) for x in (a, b))
        result = hopper.symmetric_matmul(*stacks, jnp.array(polynomial, jnp.float32), transpose)
        return vary_together(result.reshape(*a.shape[:-2], *result.shape[1:]), a, b)

    if not automatic:
        return kernel(a, b)
    plain = functools.partial(reference.symmetric_matmul, polynomial=polynomial, transpose=transpose)
    return jax.lax.platform_dependent(a, b, cuda=kernel, default=plain)  # the arrays may be on the machine's CPU


def _hopper_refusal(a: jax.Array, size: int, depth: int) -> str | None:
    if a.dtype not in (jnp.float16, jnp.bfloat16):
        return f"it needs float16 or bfloat16, not {a.dtype}"
    if size % 128 or depth % 64 or not a.size:
        return f"it needs n and k to be positive multiples of 128 and 64, not {size} and {depth}"
    mesh = jax.typeof(a).sharding.mesh
    if mesh.explicit_axes or any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
        return "it runs on one device, so on a mesh it must be inside jax.shard_map"
    return backends.hopper_refusal()
