"""Products in 8-bit floats, each operand scaled by its own largest magnitude."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Quantized = tuple[Array, Array]  # values, and the factor that restores them


@jax.custom_vjp
def dot(x: Float[Array, "rows inputs"], kernel: Float[Array, "inputs outputs"]) -> Float[Array, "rows outputs"]:
    """`x @ kernel` with both operands in E4M3, and in the backward pass the incoming gradient in E5M2."""
    return _forward(x, kernel)[0]


def _quantize(x: Array, dtype: jnp.dtype) -> Quantized:
    largest = jnp.abs(x).max(initial=0).astype(jnp.float32)
    factor = jnp.maximum(largest / float(jnp.finfo(dtype).max), jnp.finfo(jnp.float32).tiny)
    return (x.astype(jnp.float32) * (1 / factor)).astype(dtype), factor


def _product(left: Quantized, right: Quantized, axes: tuple[int, int], dtype: jnp.dtype) -> Array:
    """XLA recognises this form, and hands the values and their factors to cuBLAS."""
    a, b = (values.astype(dtype) * factor.astype(dtype) for values, factor in (left, right))
    return jnp.tensordot(a, b, ([axes[0]], [axes[1]]))


def _forward(x: Array, kernel: Array) -> tuple[Array, tuple[Quantized, Quantized]]:
    operands = _quantize(x, jnp.float8_e4m3fn), _quantize(kernel, jnp.float8_e4m3fn)
    return _product(*operands, (1, 0), x.dtype), operands


def _backward(operands: tuple[Quantized, Quantized], d_out: Array) -> tuple[Array, Array]:
    (x, kernel), gradient = operands, _quantize(d_out, jnp.float8_e5m2)
    return _product(gradient, kernel, (1, 1), d_out.dtype), _product(x, gradient, (0, 0), d_out.dtype)


dot.defvjp(_forward, _backward)
