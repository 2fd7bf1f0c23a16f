"""ViT, with a classifier on its class token."""

from nnjax.models import ViTConfig
from nnjax.pretrained.family import Family, Settings, read_activation, require, write_activation


def _read(settings: Settings) -> ViTConfig:
    require(settings, problem_type=("single_label_classification",))
    config = ViTConfig(
        num_classes=len(read_classes(settings)),
        image_size=settings.get("image_size", 224),
        channels=settings.get("num_channels", 3),
        patch_size=settings["patch_size"],
        d_model=settings["hidden_size"],
        num_heads=settings["num_attention_heads"],
        d_ff=settings["intermediate_size"],
        num_layers=settings["num_hidden_layers"],
        norm_eps=settings.get("layer_norm_eps", 1e-12),
        activation=read_activation(settings, "hidden_act", "gelu"),
        qkv_bias=settings.get("qkv_bias", True),
        positions="learned",
        class_token=True,
    )
    require(settings, head_dim=(config.head_width,), num_channels=(1, 3))
    return config


def read_classes(settings: Settings) -> tuple[str, ...]:
    names = settings.get("id2label") or {str(index): f"LABEL_{index}" for index in range(settings.get("num_labels", 2))}
    if names.keys() != set(map(str, range(len(names)))):
        raise ValueError(f"id2label must name each class from 0 to {len(names) - 1}.")
    return tuple(str(names[str(index)]) for index in range(len(names)))


def _write(config: ViTConfig) -> Settings:
    height, width, channels = config.image_shape
    return {
        "model_type": "vit",
        "architectures": ["ViTForImageClassification"],
        "num_labels": config.num_classes,
        "image_size": height if height == width else [height, width],
        "num_channels": channels,
        "patch_size": config.patch_size,
        "hidden_size": config.d_model,
        "num_attention_heads": config.num_heads,
        "intermediate_size": config.d_ff,
        "num_hidden_layers": config.num_layers,
        "layer_norm_eps": config.norm_eps,
        "hidden_act": write_activation(config.activation),
        "qkv_bias": config.has_qkv_bias,
        "hidden_dropout_prob": config.dropout,
    }


_NAMES = {
    "patch_embedding.projection": "vit.embeddings.patch_embeddings.projection",
    "encoder.class_embedding": "vit.embeddings.cls_token",
    "encoder.position_embedding.table": "vit.embeddings.position_embeddings",
    "encoder.blocks.{}.attention_norm": "vit.encoder.layer.{}.layernorm_before",
    "encoder.blocks.{}.attention.query": "vit.encoder.layer.{}.attention.attention.query",
    "encoder.blocks.{}.attention.key": "vit.encoder.layer.{}.attention.attention.key",
    "encoder.blocks.{}.attention.value": "vit.encoder.layer.{}.attention.attention.value",
    "encoder.blocks.{}.attention.output": "vit.encoder.layer.{}.attention.output.dense",
    "encoder.blocks.{}.feed_forward_norm": "vit.encoder.layer.{}.layernorm_after",
    "encoder.blocks.{}.feed_forward.up": "vit.encoder.layer.{}.intermediate.dense",
    "encoder.blocks.{}.feed_forward.down": "vit.encoder.layer.{}.output.dense",
    "encoder.final_norm": "vit.layernorm",
    "head": "classifier",
}

VIT = Family(_read, _write, "vit.", _NAMES, ignored=r"pooler\..*")
