"""GPT, ViT and an MLP, assembled from layers in Flax NNX."""

from typing import Any

from flax import nnx

from nnjax.models.gpt import GPT, GPTConfig
from nnjax.models.mlp import MLP, MLPConfig
from nnjax.models.vit import ViT, ViTConfig

__all__ = [
    "CONFIGS",
    "GPT",
    "MLP",
    "GPTConfig",
    "MLPConfig",
    "Model",
    "ModelConfig",
    "ViT",
    "ViTConfig",
    "abstract_model",
    "build_model",
]

Model = GPT | ViT | MLP
ModelConfig = GPTConfig | ViTConfig | MLPConfig

CONFIGS: dict[str, type[ModelConfig]] = {config.kind: config for config in (GPTConfig, ViTConfig, MLPConfig)}
_MODELS: dict[str, Any] = {GPTConfig.kind: GPT, ViTConfig.kind: ViT, MLPConfig.kind: MLP}


def build_model(config: ModelConfig, seed: int = 0) -> Model:
    """The model that `config` describes, with fresh weights."""
    return _MODELS[config.kind](config, rngs=nnx.Rngs(seed))


def abstract_model(config: ModelConfig) -> Model:
    """The model with only a shape and a dtype in place of each array."""
    return nnx.eval_shape(lambda: build_model(config))
