"""The public call: check the arguments and choose a backend."""

import functools
import math
from collections.abc import Callable, Sequence

import jax

from pallas_kernels import backends
from pallas_kernels.decode_linear import reference
from pallas_kernels.linear.api import as_rows, cast, check_projections
from pallas_kernels.linear.reference import Projection
from pallas_kernels.transforms import hopper_or

LARGE_KERNEL = 2**22  # elements. From here on, XLA is faster for more rows than one block holds.


def decode_linear(
    x: jax.Array,
    projection: Projection,
    *,
    norm: tuple[jax.Array, jax.Array | None, float] | None = None,
    activation: str | None = None,
    gate: Projection | None = None,
    residual: jax.Array | None = None,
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
    rows, inputs = math.prod(x.shape[:-1]), x.shape[-1]
    if rows > 64 or inputs > (4096 if inputs % 256 else 8192):
        refusal = f"it takes up to 64 rows of up to 4096 inputs, or 8192 in steps of 256, not {list(x.shape)}"
    refusals = {"hopper": refusal}
    if rows > 16 and projection[0].size >= LARGE_KERNEL:
        refusals = {"reference": None, **refusals}
    function: Callable[..., jax.Array] = functools.partial(reference.project, eps=eps, activation=activation)
    if backends.choose(implementation, refusals) == "hopper":
        from pallas_kernels.decode_linear import hopper

        kernel = functools.partial(hopper.project, eps=eps, activation=activation)
        function = hopper_or(kernel, function, not implementation)
    residual = None if residual is None else as_rows(residual)
    y = function(as_rows(x), cast(projections, x), scale, shift, residual)
    return y.reshape(*x.shape[:-1], y.shape[1])


def decode_refusal(*arrays: jax.Array, widths: Sequence[int] = ()) -> str | None:
    """Why a Hopper kernel for decoding cannot take these, of which the first has the dtype to compute in."""
    for mesh in (jax.typeof(x).sharding.mesh for x in arrays):
        if mesh.explicit_axes or any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
            return "it runs on one device, so on a mesh it must be inside jax.shard_map"
    return backends.fused_refusal(arrays[0], "hopper", widths, 64)
