"""The definition in `jax.numpy`."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from pallas_kernels.linear.reference import Projection, linear

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "gelu_tanh": jax.nn.gelu,
    "gelu_erf": functools.partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
    "relu": lambda x: jnp.where(x <= 0, 0, x),
    "relu_squared": lambda x: jnp.square(jnp.where(x <= 0, 0, x)),
}


def feed_forward(
    x: jax.Array, projections: Sequence[Projection], down: Projection, residual: jax.Array | None, activation: str
) -> jax.Array:
    first, *others = linear(x, projections)
    activated = ACTIVATIONS[activation](first.astype(jnp.promote_types(x.dtype, jnp.float32))).astype(x.dtype)
    return linear(functools.reduce(jnp.multiply, others, activated), [down], residual)[0]
