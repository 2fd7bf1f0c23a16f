"""The Newton-Schulz iteration, on a stack of matrices whose norms are at most 1."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from nnjax.checks import check_sizes
from nnjax.optim.settings import Scalar, non_negative
from pallas_kernels import backends
from pallas_kernels.symmetric_matmul import symmetric_matmul

Triple = tuple[float, float, float]
Coefficients = Triple | Sequence[Triple]
"""The (a, b, c) of every step, or one triple for each step."""

COEFFICIENTS: Triple = (3.4445, -4.7750, 2.0315)


@partial(jax.tree_util.register_dataclass, data_fields=["eps", "repeats"], meta_fields=["schedule", "dtype"])
@dataclass(frozen=True)
class Iteration:
    """The iteration's settings. `repeats` holds a number of steps that is known only at run time."""

    schedule: tuple[Triple, ...]
    eps: Scalar
    dtype: Any
    repeats: jax.Array | None = None

    @classmethod
    def create(cls, steps: int | None, eps: Scalar, coefficients: Coefficients, dtype: DTypeLike | None) -> Self:
        """Check the settings as users give them."""
        eps = non_negative("The Newton-Schulz eps", eps)
        if dtype is not None and not jnp.issubdtype(dtype := jnp.dtype(dtype), jnp.floating):
            raise ValueError(f"The Newton-Schulz dtype must be a floating-point one, but it is {dtype}.")
        table = np.array(coefficients, dtype=float)
        if table.ndim > 2 or table.shape[-1:] != (3,) or not table.size or not np.isfinite(table).all():
            raise ValueError(
                f"Newton-Schulz needs finite coefficients (a, b, c), or a list of such, not {coefficients}."
            )
        schedule = tuple((a, b, c) for a, b, c in table.reshape(-1, 3).tolist())
        if steps is None:
            return cls(schedule * 5 if table.ndim == 1 else schedule, eps, dtype)
        if isinstance(steps, jax.core.Tracer):  # from optax.inject_hyperparams
            return cls(schedule, eps, dtype, steps if table.ndim == 1 else None)
        steps = np.asarray(steps).item()
        check_sizes(**{"The number of steps of Newton-Schulz": steps})
        if table.ndim == 2 and steps != len(schedule):
            raise ValueError(f"Newton-Schulz got {steps} steps and {len(schedule)} triples. Leave the steps out.")
        return cls(schedule * steps if table.ndim == 1 else schedule, eps, dtype)

    def working_dtype(self, dtype: DTypeLike) -> DTypeLike:
        """The dtype in which matrices of `dtype` are iterated."""
        if self.dtype is not None:
            return self.dtype
        if dtype == jnp.float64 or backends.target() == "cpu":
            return jnp.promote_types(dtype, jnp.float32)
        return jnp.bfloat16 if backends.target() == "tpu" else jnp.float16

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.repeats is not None:
            return jax.lax.fori_loop(0, self.repeats, lambda _, x: _advance(x, self.schedule), x)
        for run in _runs(self.schedule, x):
            x = _advance(x, run)
        return x


def _runs(schedule: tuple[Triple, ...], x: jax.Array) -> list[tuple[Triple, ...]]:
    """Split the steps into runs, each of which forms the Gram matrix once.

    Within a run, the Gram matrix's rounding errors grow by a² a step. Two steps are safe, and three at the end, where
    nothing can amplify an overshoot. bfloat16 has no digits to spare.
    """
    short, long = sorted(x.shape[-2:])
    if long <= 1.5 * short or short < 128 or x.dtype == jnp.bfloat16:
        return [(triple,) for triple in schedule]
    starts = range(0, max(len(schedule) - 1, 1), 2)
    return [schedule[start : start + 2] for start in starts[:-1]] + [schedule[starts[-1] :]]


def _advance(x: jax.Array, run: Sequence[Triple]) -> jax.Array:
    """Take the steps `X ← Z·X`, where Z = a + b·A + c·A² and A = X·Xᵀ, on the short side.

    The next step's A is Z·A·Z, so only the first and last products involve the long side (Zhang, Amsel, Chen and Dao,
    "Gram Newton-Schulz", 2026). All the others are between polynomials in A, which commute. They do so only up to
    rounding, so the order of the factors matters.
    """
    tall = x.shape[-2] > x.shape[-1]
    gram = symmetric_matmul(x, x, transpose=tall)
    factors = [symmetric_matmul(gram, gram, polynomial=run[0])]
    for triple in run[1:]:
        gram = symmetric_matmul(symmetric_matmul(factors[-1], gram), factors[-1])
        factors.append(symmetric_matmul(gram, gram, polynomial=triple))
    if tall:
        return jnp.matmul(x, reduce(symmetric_matmul, factors), precision="highest")
    return jnp.matmul(reduce(symmetric_matmul, reversed(factors)), x, precision="highest")
