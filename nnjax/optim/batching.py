"""Orthogonalising many matrices at once: equal shapes share a batch, and the devices of a mesh share each batch."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding
from jax.typing import ArrayLike, DTypeLike

from nnjax.optim.orthogonal import COEFFICIENTS, Coefficients, Iteration
from nnjax.optim.roles import Axes
from nnjax.optim.settings import Scalar
from pallas_kernels import backends

BATCH_ELEMENTS = 2**28  # bounds the workspace
BATCH_LEAVES = 64  # XLA takes the norms in one kernel, which can read at most 96 arrays
FILLS_DEVICE = 6 * 2**20  # elements, from which a batch gains little by growing or by running beside another
TRANSPOSE_BELOW = 2**20  # a larger matrix costs more to transpose than a batch of its own does


def newton_schulz(
    matrix: ArrayLike,
    steps: int | None = None,
    eps: Scalar = 1e-7,
    *,
    coefficients: Coefficients = COEFFICIENTS,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """Move the singular values of each matrix G [..., m, n] towards 1, and keep its singular vectors.

        X ← G / (‖G‖_F + ε), and at each step A = X·Xᵀ, X ← a·X + (b·A + c·A²)·X

    Args:
        steps: 5, or as many as `coefficients` lists, unless given.
        coefficients: (a, b, c), or a list with one triple for each step.
        dtype: the precision of the products. By default at least float32 on a CPU and for float64, and otherwise
            float16 on a GPU and bfloat16 on a TPU. The result always has the matrix's dtype.
    """
    matrix = jnp.asarray(matrix)
    if matrix.ndim < 2 or not jnp.issubdtype(matrix.dtype, jnp.floating):
        raise ValueError(f"newton_schulz needs real floating-point matrices, not {matrix.dtype}{list(matrix.shape)}.")
    axes = ("stack",) * (matrix.ndim - 2) + ("in", "out")
    return orthogonalise([matrix], (axes,), Iteration.create(steps, eps, coefficients, dtype))[0]


def folded_shape(shape: Sequence[int], axes: Axes) -> tuple[int, ...]:
    """The count, rows and columns of the matrices in an array."""
    sizes = list(zip(shape, axes, strict=True))
    return tuple(math.prod(size for size, axis in sizes if axis == kind) for kind in ("stack", "in", "out"))


@partial(jax.jit, static_argnames="axes")
def orthogonalise(arrays: list[jax.Array], axes: tuple[Axes, ...], iteration: Iteration) -> list[jax.Array]:
    """Apply `iteration` to the normalised matrices in each array, keeping its shape, dtype and sharding."""
    if not arrays:
        return []
    shardings = [jax.typeof(array).sharding for array in arrays]
    mesh = max((sharding.mesh for sharding in shardings), key=lambda mesh: mesh.size)
    if not mesh.explicit_axes:
        return _orthogonalise(arrays, iteration, axes, mesh)

    def under_auto_axes(arrays: list[jax.Array], iteration: Iteration) -> list[jax.Array]:
        return _orthogonalise(arrays, iteration, axes, jax.sharding.get_abstract_mesh())

    shardings = [NamedSharding(mesh, sharding.spec) for sharding in shardings]
    return jax.sharding.auto_axes(under_auto_axes, axes=mesh.explicit_axes, out_sharding=shardings)(arrays, iteration)


def _orthogonalise(
    arrays: list[jax.Array], iteration: Iteration, axes: tuple[Axes, ...], mesh: AbstractMesh
) -> list[jax.Array]:
    stacks, unfolders = zip(*map(_fold, arrays, axes), strict=True)
    results, halves = list(arrays), _halves(after=-1)
    for batch in _batches(stacks, mesh):
        members = [stacks[i] for i in batch]
        x = _shared(iteration, _normalised(members, halves, iteration), mesh)
        x = jax.lax.optimization_barrier(x)  # or XLA would not merge the kernels that read its parts
        if x.size >= FILLS_DEVICE:
            # A CPU would work on all batches at once, with memory for each. A GPU's order is best left alone.
            halves = _halves(after=x[0, 0, 0] if backends.target() == "cpu" else batch[0])
        for i, part in zip(batch, jax.lax.split(x, [len(member) for member in members]), strict=True):
            results[i] = unfolders[i](part)
    return results


def _halves(after: ArrayLike) -> jax.Array:
    """A factor of ½ for each member of a batch, which seems to depend on `after`.

    XLA merges the kernels that read one such array, and starts them only once `after` is known.
    """
    half = jnp.where(jax.lax.optimization_barrier(False), jax.lax.stop_gradient(jnp.float32(after)), 0.5)
    return jax.lax.optimization_barrier(jnp.full(BATCH_LEAVES, half))


def _fold(array: jax.Array, axes: Axes) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
    """`array` as a stack of matrices, and the function that turns such a stack back."""
    count, rows, columns = folded_shape(array.shape, axes)
    kinds = ["stack", "in", "out"]
    if rows > columns and rows * columns < TRANSPOSE_BELOW:
        kinds, rows, columns = ["stack", "out", "in"], columns, rows
    order = sorted(range(array.ndim), key=lambda axis: kinds.index(axes[axis]))
    moved = array.transpose(order)

    def unfold(stack: jax.Array) -> jax.Array:
        result = stack.reshape(moved.shape).transpose(np.argsort(order)).astype(array.dtype)
        return jnp.where(True, result, array)  # XLA drops this, once it has handed on the sharding under Auto axes

    return moved.reshape(count, rows, columns), unfold


def _batches(stacks: Sequence[jax.Array], mesh: AbstractMesh) -> list[list[int]]:
    """Group the indices of stacks with equal matrices into batches of about equal, bounded size.

    A deep, wide model on one device gets one matrix of each block in a batch: batches of one length share their
    compiled kernels.
    """
    groups = defaultdict(list)
    for i, stack in enumerate(stacks):
        groups[stack.shape[1:], stack.dtype].append(i)
    blocks = math.gcd(*map(len, groups.values()))  # how often a model repeats its shapes
    batches = []
    for group in groups.values():
        most = min(BATCH_LEAVES, BATCH_ELEMENTS // max(1, *(stacks[i].size for i in group)) or 1)
        if mesh.size <= 1 and blocks >= 8 and blocks * min(stacks[group[0]].shape[1:]) ** 2 >= FILLS_DEVICE:
            most = min(most, blocks)
        batches += [batch.tolist() for batch in np.array_split(group, math.ceil(len(group) / most))]
    return batches


def _normalised(stacks: list[jax.Array], halves: jax.Array, iteration: Iteration) -> jax.Array:
    """Join stacks, and divide each matrix by its norm plus ε, for any finite values."""
    dtype = stacks[0].dtype
    working, wide = jnp.dtype(iteration.working_dtype(dtype)), jnp.promote_types(dtype, jnp.float32)
    stacks = [stack.astype(wide) * halves[i].astype(wide) for i, stack in enumerate(stacks)]
    eps = jnp.asarray(iteration.eps, wide) / 2
    if working.itemsize == 2 < dtype.itemsize:
        # The kernel that updates the momentum writes this too, so gradients are read once.
        # bfloat16 holds half of any float32, whereas float16 needs the norm first.
        stacks = [jax.lax.optimization_barrier(stack.astype(jnp.bfloat16)) for stack in stacks]
    x = jnp.concatenate(stacks).astype(wide)
    # One pass sums the squares both as they are and shrunk; the second sum serves where the first overflows.
    shrink = 2.0 ** (-5 * jnp.finfo(wide).maxexp // 8)
    plain, shrunk = (jnp.square(x * factor).sum((1, 2), keepdims=True) for factor in (1, shrink))
    fits = jnp.isfinite(plain)
    norm = jnp.sqrt(jnp.where(fits, plain, shrunk)) + jnp.where(fits, eps, 0)
    factors = jnp.where(fits, 1, shrink).astype(wide), jnp.where(norm == 0, 0, 1 / norm)
    return _scaled(stacks, jax.lax.optimization_barrier(factors), working)


def _scaled(stacks: list[jax.Array], factors: Sequence[jax.Array], dtype: DTypeLike) -> jax.Array:
    """Join stacks and multiply them by each factor, a few at a time: XLA does not vectorise longer concatenations."""
    result, start = jax.lax.empty((len(factors[0]), *stacks[0].shape[1:]), dtype), 0
    for first in range(0, len(stacks), 8):
        part = jnp.concatenate(stacks[first : first + 8])
        for factor in factors:
            part *= factor[start : start + len(part)]
        result = jax.lax.dynamic_update_slice_in_dim(result, part.astype(dtype), start, 0)
        start += len(part)
    return result


def _shared(iteration: Iteration, x: jax.Array, mesh: AbstractMesh) -> jax.Array:
    """Give each device its share of the whole matrices in `x`."""
    devices = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
    if devices == 1:
        return iteration(x)
    share = jax.P(mesh.auto_axes)
    whole_stack = NamedSharding(mesh, jax.P(None, jax.P.UNCONSTRAINED, jax.P.UNCONSTRAINED))
    padded = jax.lax.with_sharding_constraint(jnp.pad(x, ((0, -len(x) % devices), (0, 0), (0, 0))), whole_stack)
    result = jax.shard_map(
        Iteration.__call__,
        mesh=mesh,
        in_specs=(jax.P(), share),
        out_specs=share,
        axis_names=set(mesh.auto_axes),
        check_vma=False,
    )(iteration, padded)
    return jax.lax.with_sharding_constraint(result, whole_stack)[: len(x)]
