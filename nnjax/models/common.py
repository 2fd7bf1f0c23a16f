"""What the models share."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from flax import nnx

from nnjax.checks import check_choice, check_fraction, check_positive, check_sizes
from nnjax.layers.attention import key_value_width
from nnjax.layers.embeddings import image_shape
from nnjax.layers.feed_forward import ACTIVATIONS, Activation
from nnjax.layers.norms import NORMS, NormName

ComputeDtype = Literal["auto", "float32", "bfloat16"]


@dataclass(frozen=True, kw_only=True)
class BaseConfig:
    activation: Activation = "quick_gelu"
    dropout: float = 0.0
    dtype: ComputeDtype = "auto"

    def __post_init__(self) -> None:
        check_choice("activation", self.activation, ACTIVATIONS)
        check_fraction("dropout", self.dropout, below_one=True)
        check_choice("dtype", self.dtype, get_args(ComputeDtype))

    def compute_dtype(self, weights: Any = jnp.float32) -> jnp.dtype:
        """The dtype of the activations. "auto" is bfloat16 on an accelerator and float32 on a CPU."""
        if jnp.dtype(weights) == jnp.float64:
            return jnp.dtype(jnp.float64)
        if self.dtype == "auto":
            return jnp.dtype(jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16)
        return jnp.dtype(self.dtype)


@dataclass(frozen=True, kw_only=True)
class TransformerConfig(BaseConfig):
    d_model: int
    num_heads: int
    d_ff: int
    num_layers: int
    num_kv_heads: int | None = None
    norm: NormName = "layer"
    norm_eps: float | None = None
    bias: bool = True
    qkv_bias: bool | None = None
    head_bias: bool | None = None
    qk_norm: bool = False
    remat: bool = False
    fp8: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sizes(d_ff=self.d_ff, num_layers=self.num_layers)
        key_value_width(self.d_model, self.num_heads, self.num_kv_heads)
        check_choice("norm", self.norm, NORMS)
        if self.norm_eps is not None:
            check_positive(norm_eps=self.norm_eps)

    @property
    def head_width(self) -> int:
        return self.d_model // self.num_heads

    @property
    def has_qkv_bias(self) -> bool:
        return self.bias if self.qkv_bias is None else self.qkv_bias

    @property
    def has_head_bias(self) -> bool:
        return self.bias if self.head_bias is None else self.head_bias

    @property
    def block_options(self) -> dict[str, Any]:
        """The arguments of `Block.init`."""
        names = "d_model", "num_heads", "d_ff", "num_kv_heads", "norm", "norm_eps", "activation", "dropout", "bias"
        return {name: getattr(self, name) for name in (*names, "qkv_bias", "qk_norm", "remat", "fp8")}


@dataclass(frozen=True, kw_only=True)
class ClassifierConfig(BaseConfig):
    num_classes: int
    image_size: int | tuple[int, int]
    channels: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sizes(num_classes=self.num_classes)
        object.__setattr__(self, "image_size", self.image_shape[:2])

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return image_shape(self.image_size, self.channels)


def weights_dtype(tree: Any) -> jnp.dtype:
    """That of the first floating-point array, whatever classes the layers have."""
    return next(leaf.dtype for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating))


def named_variables(model: nnx.Module) -> dict[str, nnx.Variable]:
    """Every array of the model, by a name such as "blocks.0.attention.query.kernel"."""
    return {".".join(map(str, path)): node for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Variable)}


def parameters[T](layer: T) -> T:
    """`layer` as an attribute of an NNX module, with each array an `nnx.Param`. `nnx.as_pure` unboxes it again."""
    return nnx.data(jax.tree.map(nnx.Param, layer))
