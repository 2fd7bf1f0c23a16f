"""The position-wise feed-forward network."""

from collections.abc import Callable
from functools import partial
from typing import Literal, Self, get_args

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from nnjax import ops
from nnjax.checks import check_choice, check_shape, check_sizes
from nnjax.layers.initializers import init_keys
from nnjax.layers.linear import Linear, project
from nnjax.layers.pytree import layer, static, stock
from pallas_kernels import feed_forward

Activation = Literal["quick_gelu", "gelu_tanh", "gelu_erf", "relu", "relu_squared", "silu", "swiglu"]
ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    name: partial(ops.activate, "silu" if name == "swiglu" else name) for name in get_args(Activation)
}


@layer
class FeedForward:
    """down(activation(up(x))), or down(silu(gate(x)) ⊙ up(x)) for "swiglu"."""

    gate: Linear | None
    up: Linear
    down: Linear
    activation: Activation = static()

    @classmethod
    def init(
        cls,
        key: PRNGKeyArray,
        d_model: int,
        d_ff: int,
        *,
        activation: Activation = "quick_gelu",
        bias: bool = True,
        fp8: bool = False,
    ) -> Self:
        check_sizes(d_model=d_model, d_ff=d_ff)
        check_choice("activation", activation, ACTIVATIONS)
        gate_key, up_key, down_key = init_keys(key, 3)
        return cls(
            gate=Linear.init(gate_key, d_model, d_ff, bias=bias, fp8=fp8) if activation == "swiglu" else None,
            up=Linear.init(up_key, d_model, d_ff, bias=bias, fp8=fp8),
            down=Linear.init(down_key, d_ff, d_model, bias=bias, fp8=fp8),
            activation=activation,
        )

    def __call__(
        self, x: Float[Array, "... d_model"], *, residual: Float[Array, "... d_model"] | None = None
    ) -> Float[Array, "... d_model"]:
        """A `residual` is added to the result, which saves a pass over memory."""
        if not stock(self.gate, self.up, self.down):
            activate = ACTIVATIONS[self.activation]
            hidden = activate(self.up(x)) if self.gate is None else activate(self.gate(x)) * self.up(x)
            return project(hidden, self.down, residual=residual)[0]
        check_shape("FeedForward's input", x.shape, ..., len(self.up.kernel))
        return feed_forward(
            jnp.asarray(x, ops.float_dtype(x)),
            self.up.weights,
            self.down.weights,
            activation="silu" if self.activation == "swiglu" else self.activation,
            gate=None if self.gate is None else self.gate.weights,
            residual=residual,
            fp8=self.up.fp8,
        )
