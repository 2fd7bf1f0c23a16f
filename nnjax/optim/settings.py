"""Checks on hyperparameters, which are Python numbers or, under `optax.inject_hyperparams`, arrays."""

import math
from numbers import Real

import jax
import jax.numpy as jnp
import numpy as np

Scalar = float | jax.Array


def non_negative(name: str, value: Scalar, below: float = math.inf) -> Scalar:
    """Return `value`, which must be an array or a number in [0, below)."""
    if isinstance(value, jax.Array | np.ndarray):
        return jnp.asarray(value)
    if not isinstance(value, Real) or not 0 <= value < below:
        bounds = "of 0 or more" if below == math.inf else f"from 0 up to, but not including, {below}"
        raise ValueError(f"{name} must be a number {bounds}, but it is {value!r}.")
    return float(value)


def decay_rate(name: str, value: Scalar) -> Scalar:
    """Return the rate of a moving average, which must lie in [0, 1)."""
    rate = non_negative(name, value, below=1)
    if isinstance(rate, jax.Array) and rate.dtype.itemsize == 2:
        # inject_hyperparams rounds settings to the weights' dtype, where 0.999 is 1 and would freeze the average.
        return jnp.where(rate == 1, 0.999, rate.astype(jnp.float32))
    return rate
