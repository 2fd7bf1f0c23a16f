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
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(printed_as_tree(cls)))


def stock(*layers: Any) -> bool:
    """Whether a fused kernel may stand in for these layers: none was replaced by a class from outside nnjax."""
    return all(layer is None or type(layer).__module__.startswith("nnjax.") for layer in layers)


def split_key(key: PRNGKeyArray | None, count: int) -> list[PRNGKeyArray | None]:
    """`count` keys for a training call, or as many `None`s for a call without a key."""
    return [None] * count if key is None else list(jax.random.split(key, count))
