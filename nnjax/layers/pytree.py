"""What makes a class a layer."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax
from jaxtyping import PRNGKeyArray

from nnjax.printing import printed_as_tree

T = TypeVar("T")


def static(default: Any = dataclasses.MISSING) -> Any:
    """Mark a field as a setting: part of the pytree's structure, and no leaf of it."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def layer(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and a pytree."""
    # JAX compares the structures of dataclasses by their settings alone, so jit's cache could answer a call on a causal
    # layer with the code of one that sees the future. Hence one more setting, which always reads as the layer's class.
    made: Any = printed_as_tree(cls)
    made.__annotations__ = {**made.__annotations__, "_class": type}
    made._class = dataclasses.field(default=None, kw_only=True, repr=False, compare=False, metadata={"static": True})
    dataclasses.dataclass(frozen=True)(made)
    made._class = property(type, lambda self, ignored: None)
    return jax.tree_util.register_dataclass(cls)


def stock(*layers: Any) -> bool:
    """Whether a fused kernel may stand in for these layers: none was replaced by a class from outside nnjax."""
    return all(layer is None or type(layer).__module__.startswith("nnjax.") for layer in layers)


def split_key(key: PRNGKeyArray | None, count: int) -> list[PRNGKeyArray | None]:
    """`count` keys for a training call, or as many `None`s for a call without a key."""
    return [None] * count if key is None else list(jax.random.split(key, count))
