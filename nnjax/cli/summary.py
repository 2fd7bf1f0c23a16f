"""What `nnjax train` says before it starts."""

import re

import jax
import jax.numpy as jnp
from flax import nnx

from nnjax import ops, optim
from nnjax.config import Recipe
from nnjax.data.images import ImageData
from nnjax.data.text import TextData
from nnjax.models import GPTConfig, MLPConfig, Model
from nnjax.models.costs import costs, total
from nnjax.sharding import Layout
from pallas_kernels.backends import hopper_refusal


def summary(recipe: Recipe, model: Model, data: TextData | ImageData, layout: Layout) -> str:
    config, devices = model.config, layout.devices[0].device_kind
    if len(layout.devices) > 1:
        devices = f"{len(layout.devices)} × {devices}, {'FSDP' if layout.fsdp else 'data-parallel'}"
    lines = {
        "device": f"{devices}, computing in {config.compute_dtype()}",
        "data": str(data),
        "model": f"{type(model).__name__} with {total(costs(config)).parameters:,} parameters",
    }
    if not isinstance(config, MLPConfig):
        if config.fp8:
            reason = hopper_refusal() or (config.compute_dtype() != jnp.bfloat16 and "it needs bfloat16")
            lines["fp8"] = f"unused: {reason}" if reason else "in wide products"
        rows = recipe.train.batch_size // recipe.train.accumulate, config.seq_len
        q, k = (
            jax.ShapeDtypeStruct((*rows, heads, config.head_width), config.compute_dtype())
            for heads in (config.num_heads, config.num_kv_heads or config.num_heads)
        )
        packed = isinstance(data, TextData) and data.training.ends is not None
        lines["attention"] = ops.attention_backend(
            q,
            k,
            k,
            causal=isinstance(config, GPTConfig),
            segment_ids=jax.ShapeDtypeStruct(rows, jnp.int32) if packed else None,
            alibi_slopes=ops.alibi_slopes(config.num_heads) if config.positions == "alibi" else None,
            window=config.window if isinstance(config, GPTConfig) else None,
        )
    groups = optim.parameter_groups(nnx.state(model, nnx.Param), recipe.optimizer.name)
    lines |= {rule: _abbreviate(names) for rule, names in groups.items()}
    return "\n".join(f"{heading:<10} {text}" for heading, text in lines.items())


def _abbreviate(names: list[str]) -> str:
    """Parameter names with one line for those that repeat in every block."""
    return ", ".join(dict.fromkeys(re.sub(r"/\d+/", "/*/", name) for name in names)) or "nothing"
