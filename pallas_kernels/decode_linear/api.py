"""The public call: check the arguments and choose a backend."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax

from pallas_kernels import backends
from pallas_kernels.decode_linear import reference
from pallas_kernels.linear.api import as_rows, cast, check_projections
from pallas_kernels.linear.reference import Projection
from pallas_kernels.transforms import hopper_or

MOST_ROWS = 64
MOST_INPUTS = 8192
OFF = ()


def decode_linear(
    x: jax.Array,
    projection: Projection,
    *,
    norm: tuple[jax.Array, jax.Array | None, float] | None = None,
    activation: str | None = None,
    gate: Projection | None = None,
    residual: jax.Array | None = None,
    upcoming: Any = (),
    implementation: str | None = None,
) -> jax.Array:
    """`activation(projection(norm(x))) + residual` in one launch, for the few rows of a decoding step.

    The Hopper kernel has no gradient.

    Args:
        x: `[..., inputs]`, in the floating type to compute in.
        projection: A kernel `[inputs, outputs]`, and a bias `[outputs]` or None.
        norm: The scale, bias and eps of a layer norm, or with None for the bias, of an RMS norm.
        activation: A name that `feed_forward` takes.
        gate: Like `projection`. The activation is then applied to its result, and multiplies the projection's.
        residual: `[..., outputs]`.
        upcoming: A pytree of the weights that the next call reads, for the kernel to fetch into the L2 cache.
        implementation: "hopper" or "reference"; None picks the fastest that serves the call.
    """
    projections, (scale, shift, eps) = [projection] if gate is None else [gate, projection], norm or (None, None, 0.0)
    for each in projections:
        check_projections(x, [each], residual)
    if projections[0][0].shape != projection[0].shape:
        raise ValueError(f"The gate's kernel is {projections[0][0].shape}, but must be {projection[0].shape}.")
    if unfit := [vector.shape for vector in (scale, shift) if vector is not None and vector.shape != x.shape[-1:]]:
        raise ValueError(f"The norm has shape {list(unfit[0])}, but x {list(x.shape)} needs one value a feature.")
    if activation not in (None, *reference.ACTIVATIONS):
        raise ValueError(f"Unknown activation {activation!r}; choose from {', '.join(reference.ACTIVATIONS)}, or None.")

    refusal = decode_refusal(x, *(kernel for kernel, _ in projections), widths=projection[0].shape)
    if residual is not None and residual.dtype != x.dtype:
        refusal = "the residual must have the dtype of x"
    if math.prod(x.shape[:-1]) > MOST_ROWS or x.shape[-1] > MOST_INPUTS:
        refusal = f"it takes at most {MOST_ROWS} rows of {MOST_INPUTS} inputs, not {list(x.shape)}"
    function = functools.partial(reference.project, eps=eps, activation=activation)
    if backends.choose(implementation, {"hopper": refusal}) == "hopper" and "linear" not in OFF:
        from pallas_kernels.decode_linear import hopper

        function = hopper_or(functools.partial(hopper.project, **function.keywords), function, not implementation)
    residual = None if residual is None else as_rows(residual)
    y = function(as_rows(x), cast(projections, x), scale, shift, residual, jax.tree.leaves(upcoming))
    return y.reshape(*x.shape[:-1], y.shape[1])


def decode_refusal(*arrays: jax.Array, widths: Sequence[int] = ()) -> str | None:
    """Why a Hopper kernel for decoding cannot take these, of which the first has the dtype to compute in."""
    for mesh in (jax.typeof(x).sharding.mesh for x in arrays):
        if mesh.explicit_axes or any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
            return "it runs on one device, so on a mesh it must be inside jax.shard_map"
    return backends.fused_refusal(arrays[0], "hopper", widths, 64)
