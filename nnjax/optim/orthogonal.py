"""The Newton-Schulz iteration."""

import jax
import jax.numpy as jnp

from nnjax.optim.settings import Scalar


def newton_schulz(matrix: jax.Array, steps: int = 5, eps: Scalar = 1e-7) -> jax.Array:
    """Move the singular values of `matrix` [..., m, n] towards 1, and keep its singular vectors."""
    if matrix.shape[-2] > matrix.shape[-1]:
        return newton_schulz(matrix.mT, steps, eps).mT
    x = matrix / (jnp.linalg.norm(matrix, axis=(-2, -1), keepdims=True) + eps)
    for _ in range(steps):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * (gram @ gram)) @ x
    return x
