"""A check on values that raises under `checkify`, and costs nothing otherwise.

`checkify.debug_check` leaves an effect in the program, for which `jax.jit` dispatches every call through Python: 3 ms
for a step over 200 arrays. This one is an identity without effects, which only `checkify` turns into a check.
"""

from typing import Any

import jax
from jax._src import checkify
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

_positive = Primitive("checked_positive")


def checked_positive(count: jax.Array, message: str) -> jax.Array:
    """`count`, an integer. Go on with the result, or the check is dropped as unused."""
    return _positive.bind(count, message=message)


def _check(context: Any, error: Any, enabled: Any, count: jax.Array, *, message: str) -> tuple[Any, jax.Array]:
    program = jax.make_jaxpr(lambda count: checkify.check((count > 0).all(), message))(count)
    return checkify.checkify_jaxpr(context, program, enabled, error, count)[0], count


_positive.def_impl(lambda count, message: count)
_positive.def_abstract_eval(lambda count, message: count)
mlir.register_lowering(_positive, lambda _, count, message: [count])
batching.defvectorized(_positive)
checkify.error_checks[_positive] = _check
