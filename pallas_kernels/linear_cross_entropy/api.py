"""The public call: check the arguments, choose a backend, and cut the rows into chunks."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels import backends
from pallas_kernels.linear_cross_entropy import chunks, reference
from pallas_kernels.partitioning import under_explicit_axes
from pallas_kernels.transforms import Fused, hopper_or

# A chunk holds this many logits, or else this many rows: each chunk also adds to the whole of the kernel's gradient.
CPU_CHUNK = 2**22, 256
ACCELERATOR_CHUNK = 2**29, 2048
_AXES = ("m_", "__", "_", "m"), ""


def linear_cross_entropy(
    hidden: jax.Array,
    kernel: jax.Array,
    labels: jax.Array,
    *,
    bias: jax.Array | None = None,
    fp8: bool = False,
    implementation: str | None = None,
) -> jax.Array:
    """The sum over rows of `-log_softmax(hidden @ kernel + bias)[label]`, holding one chunk of the logits at a time.

    Args:
        hidden: `[..., width]`, in the floating type to multiply in. The rest is computed in at least float32.
        kernel: `[width, classes]`.
        labels: Integers `[...]`. A negative one leaves its row out, whatever that holds. One too large gives NaN.
        bias: `[classes]`, or None.
        fp8: Let the Hopper kernel round the operands of the logits to 8 bits.
        implementation: "hopper", "xla" or "reference"; None picks the fastest that serves the call.
    """
    if not jnp.issubdtype(hidden.dtype, jnp.floating) or not jnp.issubdtype(labels.dtype, jnp.integer):
        raise ValueError(f"hidden must be floating-point and labels integers, not {hidden.dtype} and {labels.dtype}.")
    fits = kernel.ndim == 2 and hidden.shape == (*labels.shape, len(kernel)) and kernel.size
    if not fits or (bias is not None and bias.shape != kernel.shape[1:]):
        raise ValueError(
            f"Expected hidden [..., width], kernel [width, classes], labels [...] and bias [classes], but they are "
            f"{', '.join('None' if x is None else str(list(x.shape)) for x in (hidden, kernel, labels, bias))}."
        )
    options = {"fp8": fp8, "implementation": implementation}
    return under_explicit_axes(_on_one_device, *_AXES, hidden, kernel, bias, labels, **options)


def _on_one_device(
    hidden: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    labels: jax.Array,
    fp8: bool,
    implementation: str | None,
) -> jax.Array:
    refusal = backends.fused_refusal(hidden, implementation or "any size", [len(kernel)], 8)
    if implementation is None and labels.size * kernel.shape[1] < 8 * backends.FUSE_FROM:
        refusal = "there are too few logits"
    if kernel.shape[1] > 2**24:
        refusal = "it compares labels in float32, which holds 2²⁴ classes"
    backend = backends.choose(implementation, {"hopper": refusal, "xla": None})
    logits, rows = CPU_CHUNK if backends.target() == "cpu" else ACCELERATOR_CHUNK
    most_rows = max(logits // kernel.shape[1], rows)
    return _total(hidden, kernel, bias, labels, most_rows, backend, fp8, not implementation)


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7))
def _total(
    hidden: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    labels: jax.Array,
    most_rows: int,
    backend: str,
    fp8: bool,
    automatic: bool,
) -> jax.Array:
    width, classes = kernel.shape
    labels = jnp.clip(labels.reshape(-1).astype(int), -1, classes).astype(jnp.int32)
    # Rows that are left out are cleared, or their NaNs would reach the kernel's gradient.
    hidden = hidden.reshape(-1, width) * jnp.where(labels < classes, 1, jnp.nan).astype(hidden.dtype)[:, None]
    arguments = jnp.where(labels[:, None] < 0, 0, hidden), kernel.T, bias, labels
    if backend == "reference" or not labels.size:
        return reference.total(*arguments)
    score, multiple = chunks.score, 1 if backends.target() == "cpu" else 8
    if backend == "hopper":
        from pallas_kernels.linear_cross_entropy import hopper

        score, multiple = hopper_or(functools.partial(hopper.score, fp8=fp8), chunks.score, automatic), 384
    fused = Fused(
        functools.partial(chunks.forward, score=score, most_rows=most_rows, class_multiple=multiple),
        lambda arguments, saved, d_total: (*chunks.backward(saved, d_total, arguments[:3]), None),
        *_AXES,
        saved_axes=("m_", "__", "_"),
        plain_backward=True,
    )
    return fused(*arguments)
