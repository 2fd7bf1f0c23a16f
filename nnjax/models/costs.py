"""Parameters and floating-point operations of each component, from a config alone.

Operations are for one example: a sequence of full length, or an image. A product of matrices takes 2 for each
multiply-add forward, and twice that backward. Attention counts the whole score matrix, masked or not.
Elementwise work is a customary estimate for each element; biases, residuals and positions count nothing.
"""

from itertools import pairwise
from typing import NamedTuple

from nnjax.layers.attention import key_value_width
from nnjax.models import GPTConfig, MLPConfig, ModelConfig, ViTConfig


class Cost(NamedTuple):
    component: str
    parameters: int
    forward: int = 0
    backward: int = 0


def costs(config: ModelConfig) -> list[Cost]:
    """One row for each kind of component, summed over the blocks."""
    if isinstance(config, MLPConfig):
        *hidden, head = pairwise(config.widths)
        linears = [_linear(f"hidden layer {index}", *shape) for index, shape in enumerate(hidden)]
        return [*linears, _activation(config, sum(config.hidden_sizes)), _linear("head", *head)]
    return _gpt(config) if isinstance(config, GPTConfig) else _vit(config)


def total(rows: list[Cost], component: str = "total", times: int = 1) -> Cost:
    return Cost(component, *(times * sum(column) for column in list(zip(*rows, strict=True))[1:]))


def _gpt(config: GPTConfig) -> list[Cost]:
    head = _linear("head", config.d_model, config.vocab_size, config.seq_len, config.has_head_bias)
    return [
        Cost("token embedding", config.vocab_size * config.d_model),
        *_transformer(config, final_norm=True),
        head._replace(parameters=0) if config.tied_head else head,
    ]


def _vit(config: ViTConfig) -> list[Cost]:
    return [
        _linear("patch embedding", config.patch_size**2 * config.channels, config.d_model, config.num_patches),
        *([Cost("class token", config.d_model)] if config.class_token else []),
        *_transformer(config, config.final_norm),
        _linear("head", config.d_model, config.num_classes, bias=config.has_head_bias),
    ]


def _transformer(config: GPTConfig | ViTConfig, final_norm: bool) -> list[Cost]:
    width, length, blocks = config.d_model, config.seq_len, config.num_layers
    kv_width = key_value_width(width, config.num_heads, config.num_kv_heads)
    projections = [_linear("", width, outputs, length, config.has_qkv_bias) for outputs in (width, kv_width, kv_width)]
    projections.append(_linear("", width, width, length, config.bias))
    up = [_linear("", width, config.d_ff, length, config.bias)] * (2 if config.activation == "swiglu" else 1)
    norm = Cost("", width if config.norm == "rms" else 2 * width, 5 * length * width, 8 * length * width)
    head_norms = Cost("", 2 * config.head_width, 5 * length * (width + kv_width), 8 * length * (width + kv_width))
    scores = blocks * length**2
    return [
        Cost("positions", length * width if config.positions == "learned" else 0),
        total(projections, "attention projections", blocks),
        Cost("attention products", 0, 4 * width * scores, 8 * width * scores),
        Cost("softmax", 0, 3 * config.num_heads * scores, 3 * config.num_heads * scores),
        total([*up, _linear("", config.d_ff, width, length, config.bias)], "feed-forward", blocks),
        _activation(config, blocks * length * config.d_ff),
        total([norm], "norms", 2 * blocks + final_norm),
        *([total([head_norms], "query and key norms", blocks)] if config.qk_norm else []),
    ]


def _linear(component: str, inputs: int, outputs: int, rows: int = 1, bias: bool = True) -> Cost:
    products = rows * inputs * outputs
    return Cost(component, (inputs + bias) * outputs, 2 * products, 4 * products)


def _activation(config: ModelConfig, elements: int) -> Cost:
    operations = elements * (1 if config.activation == "relu" else 5)
    return Cost("activation", 0, operations, operations)
