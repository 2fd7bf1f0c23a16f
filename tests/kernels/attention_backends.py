"""The backends under test: on their own hardware where it is present, and otherwise interpreted."""

import contextlib
import dataclasses
import functools
import os
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels import assume_target, attention, attention_backend, backends, partitioning
from tests.kernels import interpreter

# An interpreted call takes seconds, so by default only a sample of the suite runs that way.
INTERPRET_ALL = bool(os.environ.get("INTERPRET_ALL"))


@contextlib.contextmanager
def tpu_interpreted():
    with jax.default_device("cpu"), assume_target("tpu"), pltpu.force_tpu_interpret_mode():
        yield


@dataclasses.dataclass
class Backend:
    name: str
    dtype: type

    @property
    def tolerance(self):
        """A few roundings of the dtype; float32 products on a GPU keep ten bits."""
        exact = 2e-5 if backends.target() == "cpu" else 2e-3
        return {jnp.float32: exact, jnp.float16: 1.5e-3, jnp.bfloat16: 8e-3}[self.dtype]

    @property
    def interpreted(self):
        return self.name in ("hopper", "tpu") and jax.default_backend() != {"hopper": "gpu", "tpu": "tpu"}[self.name]

    @contextlib.contextmanager
    def active(self, detect_races=True):
        with contextlib.ExitStack() as stack:
            if self.interpreted:  # the interpreters' callbacks cannot pass through the partitioner
                stack.enter_context(mock.patch.object(partitioning, "_may_be_split", lambda q: False))
                stack.enter_context(
                    interpreter.interpreted(detect_races) if self.name == "hopper" else tpu_interpreted()
                )
            yield

    def attention(self, q, k, v, **options):
        if self.name == "cudnn":
            try:
                attention_backend(q, k, v, implementation="cudnn", **options)
            except ValueError as refusal:
                pytest.skip(str(refusal))
        return attention(q, k, v, implementation=self.name, **options)

    def outputs(self, q, k, v, d_out, detect_races=True, **options):
        """`(out, dq, dk, dv)`."""

        def both_passes(q, k, v, d_out):
            out, pullback = jax.vjp(functools.partial(self.attention, **options), q, k, v)
            return out, *pullback(d_out)

        with self.active(detect_races):
            return jax.block_until_ready(jax.jit(both_passes)(q, k, v, d_out))


def every_backend(*values, sample=(), id=None, names=("xla", "hopper", "cudnn", "tpu")):
    """Parameters `(backend, *values)`. `sample` names the backends that run this case even when interpreted."""
    parameters = []
    for name in names:
        backend = Backend(name, jnp.float32 if name in ("xla", "reference") else jnp.bfloat16)
        marks = []
        if name == "cudnn":
            marks = [pytest.mark.gpu]
        elif name == "hopper" and backend.interpreted and not interpreter.AVAILABLE:
            marks = [pytest.mark.skip(reason="the GPU interpreter needs jax 0.12.1")]
        elif backend.interpreted and name not in sample and not INTERPRET_ALL:
            marks = [pytest.mark.skip(reason="set INTERPRET_ALL=1 to interpret every case")]
        elif name == "hopper" and backend.interpreted:
            marks = [pytest.mark.slow]
        elif name == "hopper" and backends.hopper_refusal():
            marks = [pytest.mark.skip(reason=backends.hopper_refusal())]
        parameters.append(pytest.param(backend, *values, marks=marks, id=name if id is None else f"{name}-{id}"))
    return parameters
