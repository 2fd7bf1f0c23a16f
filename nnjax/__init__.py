"""nnjax: layers as pytrees, a Pallas attention kernel, optimizers for optax, and models in Flax.

Each name is imported when it is first used, so `import nnjax` loads neither JAX, Flax nor Orbax.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nnjax import layers, losses, ops, optim, training
    from nnjax.evaluation import evaluate
    from nnjax.loading import load
    from nnjax.models import GPT, MLP, GPTConfig, MLPConfig, ViT, ViTConfig
    from nnjax.ops import attention, use_references

__all__ = [
    "GPT",
    "MLP",
    "GPTConfig",
    "MLPConfig",
    "ViT",
    "ViTConfig",
    "attention",
    "evaluate",
    "layers",
    "load",
    "losses",
    "ops",
    "optim",
    "training",
    "use_references",
]

_HOMES = {
    **dict.fromkeys(["GPT", "GPTConfig", "MLP", "MLPConfig", "ViT", "ViTConfig"], "models"),
    "attention": "ops",
    "use_references": "ops",
    "evaluate": "evaluation",
    "load": "loading",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"nnjax.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"nnjax.{name}")
    raise AttributeError(f"module 'nnjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
