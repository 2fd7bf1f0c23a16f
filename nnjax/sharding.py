"""Where weights and batches live: on one device, on several, or on several hosts."""

import dataclasses
import logging
import math
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, Sharding, make_single_device_sharding


@dataclasses.dataclass(frozen=True)
class Layout:
    """Each device takes a share of a batch's rows. With `fsdp`, it holds only a share of each array of state, too."""

    devices: Sequence[Any] = dataclasses.field(default_factory=jax.devices)
    fsdp: bool = False

    @classmethod
    def for_rows(cls, rows: int, *, fsdp: bool = False) -> Self:
        """All devices, or on a single host as many as share `rows` evenly."""
        devices = sorted(jax.devices(), key=lambda device: device.process_index)
        count = max(count for count in range(1, len(devices) + 1) if rows % count == 0)
        if count < len(devices):
            problem = f"{len(devices)} devices cannot share a batch of {rows} evenly"
            mend = f"Make the batch size, divided by any accumulation, a multiple of {len(devices)}."
            if jax.process_count() > 1:
                raise ValueError(f"{problem}. {mend}")
            logging.getLogger(__name__).warning(f"{problem}, so training uses {count}. {mend}")
        return cls(devices[:count], fsdp)

    def along(self, axis: int | None) -> Sharding:
        """Split on `axis`, or with None whole on every device."""
        if len(self.devices) == 1:
            return make_single_device_sharding(self.devices[0])
        return NamedSharding(self._mesh, jax.P() if axis is None else jax.P(*[None] * axis, "data"))

    def shardings(self, state: Any) -> Any:
        """Under FSDP, each array is split on its longest axis that the devices divide, if it has one."""

        def sharding(array: Any) -> Sharding:
            shape = np.shape(array)
            axes = [axis for axis, size in enumerate(shape) if self.fsdp and size % len(self.devices) == 0]
            return self.along(max(axes, key=shape.__getitem__, default=None))

        return jax.tree.map(sharding, state)

    def create[T](self, make: Callable[[], T]) -> T:
        """`make()`, such as a model. Under FSDP, each device computes only its own share of the arrays."""
        return self.compute(make) if self.fsdp else self.place(make())  # Unjitted, layers share what they compile.

    def compute[T](self, function: Callable[..., T], *arguments: Any) -> T:
        return jax.jit(function, out_shardings=self.shardings(jax.eval_shape(function, *arguments)))(*arguments)

    def abstract(self, state: Any) -> Any:
        """The shape, dtype and place of each array."""
        return jax.tree.map(
            lambda x, at: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=at), state, self.shardings(state)
        )

    def place[T](self, state: T) -> T:
        return jax.device_put(state, self.shardings(state))

    def gathered[T](self, state: T) -> T:
        """Inside a step: whole arrays, so that the compiler moves weights between devices, and not activations."""
        return jax.lax.with_sharding_constraint(state, self.along(None)) if self.fsdp else state

    def scattered[T](self, state: T) -> T:
        """Inside a step: each array where it is kept."""
        return jax.lax.with_sharding_constraint(state, self.shardings(state)) if len(self.devices) > 1 else state

    def share_out[T](self, batch: T) -> T:
        """Spread this process's rows of a batch over its devices. Scalars go to all, as do rows that do not divide."""
        batch = snapshot(batch)
        if len(self.devices) == 1:  # A CPU reads the arrays where they are.
            return batch if self.devices[0].platform == "cpu" else jax.device_put(batch, self.devices[0])

        def put(array: Any) -> jax.Array:
            if jax.process_count() > 1:
                return jax.make_array_from_process_local_data(self.along(0 if np.ndim(array) else None), array)
            return jax.device_put(
                array, self.along(0 if np.ndim(array) and len(array) % self._mesh.size == 0 else None)
            )

        return jax.tree.map(put, batch)

    @cached_property
    def _mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), ("data",), axis_types=(jax.sharding.AxisType.Auto,))


def snapshot[T](batch: T) -> T:
    """JAX reads a NumPy array some time after the call that takes it, when its owner may have refilled it."""
    return jax.tree.map(lambda array: np.array(array) if isinstance(array, np.ndarray) else array, batch)


def count_rows(batch: Any) -> int:
    """The rows that all processes hold together, if each has a batch like this one."""
    return math.gcd(*(len(array) for array in jax.tree.leaves(batch) if np.ndim(array))) * jax.process_count()


def own_rows(batch_size: int) -> slice:
    """The rows of each batch that this process reads."""
    rows, index = batch_size // jax.process_count(), jax.process_index()
    return slice(None) if rows == batch_size else slice(index * rows, (index + 1) * rows)


def highest_of_processes(value: int) -> int:
    """Waits for every process to give its value."""
    return value if jax.process_count() == 1 else int(multihost_utils.process_allgather(np.int32(value)).max())


def on_first_process(action: Callable[[], Any]) -> None:
    """The other processes wait for the action, and fail if it does."""
    failed = True
    try:
        if jax.process_index() == 0:
            action()
        failed = False
    finally:
        failed = bool(highest_of_processes(failed))
    if failed:
        raise OSError("Process 0 has stopped. Its output gives the cause.")


def join_hosts() -> None:
    """Start `jax.distributed` if the environment names a coordinator. This must precede any use of a device."""
    if not (address := os.environ.get("JAX_COORDINATOR_ADDRESS")) or jax.distributed.is_initialized():
        return
    count, index = (os.environ.get(name, "") for name in ("JAX_NUM_PROCESSES", "JAX_PROCESS_ID"))
    if not (count.isdecimal() and index.isdecimal()):
        raise ValueError("JAX_COORDINATOR_ADDRESS is set, so JAX_NUM_PROCESSES and JAX_PROCESS_ID must be numbers.")
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(
        address, int(count), int(index), cluster_detection_method="deactivate", shutdown_timeout_seconds=30
    )
