"""The fully connected layer."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from nnjax import ops
from nnjax.checks import check_shape, check_sizes
from nnjax.layers.initializers import xavier_uniform
from nnjax.layers.pytree import layer


@layer
class Linear:
    """x·kernel + bias."""

    kernel: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"] | None

    @classmethod
    def init(cls, key: PRNGKeyArray, in_features: int, out_features: int, *, bias: bool = True) -> Self:
        """A Xavier-uniform kernel and a zero bias."""
        check_sizes(in_features=in_features, out_features=out_features)
        kernel = xavier_uniform(key, in_features, out_features)
        return cls(kernel, jnp.zeros(out_features, jnp.float32) if bias else None)

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        check_shape("Linear's input", x.shape, ..., self.kernel.shape[0])
        y = jnp.dot(x.reshape(-1, x.shape[-1]), self.kernel.astype(ops.float_dtype(x)))
        y = y if self.bias is None else y + ops.per_feature(self.bias, y)
        return y.reshape(*x.shape[:-1], y.shape[-1])
