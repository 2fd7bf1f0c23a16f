"""The fully connected layer."""

from collections.abc import Sequence
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from nnjax import ops
from nnjax.checks import check_shape, check_sizes
from nnjax.layers.initializers import xavier_uniform
from nnjax.layers.pytree import layer, static, stock
from pallas_kernels import linear


@layer
class Linear:
    """x·kernel + bias. With `fp8`, a Hopper GPU rounds the operands of large products to 8 bits."""

    kernel: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"] | None
    fp8: bool = static(default=False)

    @classmethod
    def init(
        cls, key: PRNGKeyArray, in_features: int, out_features: int, *, bias: bool = True, fp8: bool = False
    ) -> Self:
        """A Xavier-uniform kernel and a zero bias."""
        check_sizes(in_features=in_features, out_features=out_features)
        kernel = xavier_uniform(key, in_features, out_features)
        return cls(kernel, jnp.zeros(out_features, jnp.float32) if bias else None, fp8)

    def __call__(
        self, x: Float[Array, "... inputs"], *, residual: Float[Array, "... outputs"] | None = None
    ) -> Float[Array, "... outputs"]:
        """A `residual` is added to the result, which saves a pass over memory."""
        return _project(x, [self], residual)[0]

    @property
    def weights(self) -> tuple[Array, Array | None]:
        return self.kernel, self.bias


def input_width(layer: Linear) -> int | str:
    """For `check_shape`. A class of the user's own may have no kernel."""
    return len(layer.kernel) if stock(layer) else "width"


def project(x: Array, *layers: Linear, residual: Array | None = None) -> list[Array]:
    """Each of `layers` applied to `x`, which is read once."""
    if stock(*layers):
        return _project(x, layers, residual)
    return [layer(x) if residual is None else residual + layer(x) for layer in layers]


def _project(x: Array, layers: Sequence[Linear], residual: Array | None) -> list[Array]:
    check_shape("Linear's input", x.shape, ..., layers[0].kernel.shape[0])
    x = jnp.asarray(x, ops.float_dtype(x))
    return linear(x, *(layer.weights for layer in layers), residual=residual, fp8=layers[0].fp8)
