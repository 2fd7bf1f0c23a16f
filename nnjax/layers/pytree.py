"""What makes a class a layer."""

import dataclasses
from typing import Any, dataclass_transform

import jax
from jaxtyping import PRNGKeyArray

from nnjax.printing import printed_as_tree


def static(default: Any = dataclasses.MISSING) -> Any:
    """Mark a field as a setting: part of the pytree's structure, and no leaf of it."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def layer[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and a pytree."""
    # JAX compares the structures of dataclasses by their settings alone, so jit's cache could answer a call on a causal
    # layer with the code of one that sees the future. Hence one more setting, which always reads as the layer's class.
    made: Any = printed_as_tree(cls)
    made.__annotations__ = {**made.__annotations__, "_class": type}
    made._class = dataclasses.field(default=None, kw_only=True, repr=False, metadata={"static": True})
    dataclasses.dataclass(frozen=True, eq=False)(made)  # Hashed by identity, a layer is a function that jit takes.
    jax.tree_util.register_dataclass(cls)
    made._class = property(type, lambda self, ignored: None)
    del made.__dataclass_fields__["_class"]
    return cls


def stock(*layers: Any) -> bool:
    """Whether a fused kernel may stand in for these layers: none was replaced by a class from outside nnjax."""
    return all(layer is None or type(layer).__module__.startswith("nnjax.") for layer in layers)


def check_decodes(part: Any) -> None:
    """Refuse a class from outside nnjax whose changes to the forward pass a KV cache would bypass."""
    own = {name for cls in type(part).__mro__ if not cls.__module__.startswith("nnjax.") for name in vars(cls)}
    changed = sorted(own & {"__call__", "forward", "hidden_states", "output_layer"})
    if changed and not own >= {"prefill", "decode"}:
        raise ValueError(
            f"{type(part).__name__} has its own {changed[0]}, which generation does not call. "
            "Give it a prefill and a decode that compute the same."
        )


def split_key(key: PRNGKeyArray | None, count: int) -> list[PRNGKeyArray | None]:
    """`count` keys for a training call, or as many `None`s for a call without a key."""
    return [None] * count if key is None else list(jax.random.split(key, count))
