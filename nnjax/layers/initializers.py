"""Random initial weights.

Outside `jax.jit`, every new shape of a random draw compiles for a third of a second. These functions share a few.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray


def init_keys(key: PRNGKeyArray, count: int) -> list[PRNGKeyArray]:
    """Independent keys, as from `jax.random.split`."""
    return [jax.random.fold_in(key, index) for index in range(count)]


def xavier_uniform(key: PRNGKeyArray, inputs: int, outputs: int) -> Array:
    """Uniform within ±√(6 / (inputs + outputs))."""
    return _shaped(_uniform(key, inputs * outputs), math.sqrt(6 / (inputs + outputs)), (inputs, outputs))


def normal(key: PRNGKeyArray, shape: tuple[int, ...], std: float) -> Array:
    return _shaped(jax.lax.erf_inv(_uniform(key, math.prod(shape))), std * math.sqrt(2), shape)


def _uniform(key: PRNGKeyArray, at_least: int) -> Array:
    """A vector of draws strictly between −1 and 1, as long as a power of two."""
    return jax.random.uniform(key, (max(2**16, 1 << int(at_least - 1).bit_length()),), jnp.float32, 2**-24 - 1, 1.0)


@partial(jax.jit, static_argnames="shape")
def _shaped(draws: Array, scale: float, shape: tuple[int, ...]) -> Array:
    return scale * draws[: math.prod(shape)].reshape(shape)
