"""What describes a family of models: how its settings and the names of its tensors map to ours."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from nnjax.layers.feed_forward import Activation

Settings = dict[str, Any]
"""The content of a config.json."""

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu_erf",
    "gelu_python": "gelu_erf",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


class Family(NamedTuple):
    read: Callable[[Settings], Any]
    """Our config for their settings."""
    write: Callable[[Any], Settings]
    """Their nearest settings to our config."""
    prefix: str
    """Of all tensors but the head's. Files saved without a head leave it out."""
    names: Mapping[str, str]
    """Their module for each of ours, with {} for a block's number. Those that share one lie side by side in it."""
    ignored: str
    """A pattern for their tensors that no logit depends on."""


def require(settings: Settings, **allowed: tuple[Any, ...]) -> None:
    """Refuse any of these settings that is given and has another value."""
    for name, values in allowed.items():
        if settings.get(name) is not None and settings[name] not in values:
            only = f" (only {' or '.join(map(repr, values))})" if values else ""
            raise ValueError(f"{name} is {settings[name]!r}, which nnjax does not implement{only}.")


def read_activation(settings: Settings, name: str, default: str) -> Activation:
    require(settings, **{name: tuple(_ACTIVATIONS)})
    return _ACTIVATIONS[settings.get(name, default)]


def write_activation(activation: Activation) -> str:
    return next((theirs for theirs, ours in _ACTIVATIONS.items() if ours == activation), "gelu")
