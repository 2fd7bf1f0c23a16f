"""The position-wise feed-forward network."""

from collections.abc import Callable
from functools import partial
from typing import Literal, Self

from jaxtyping import Array, Float, PRNGKeyArray

from nnjax import ops
from nnjax.checks import check_choice, check_sizes
from nnjax.layers.initializers import init_keys
from nnjax.layers.linear import Linear
from nnjax.layers.pytree import layer, static

Activation = Literal["quick_gelu", "gelu_tanh", "gelu_erf", "relu", "silu", "swiglu"]
ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "quick_gelu": ops.quick_gelu,
    "gelu_tanh": ops.gelu,
    "gelu_erf": partial(ops.gelu, approximate=False),
    "relu": ops.relu,
    "silu": ops.silu,
    "swiglu": ops.silu,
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
        cls, key: PRNGKeyArray, d_model: int, d_ff: int, *, activation: Activation = "quick_gelu", bias: bool = True
    ) -> Self:
        check_sizes(d_model=d_model, d_ff=d_ff)
        check_choice("activation", activation, ACTIVATIONS)
        gate_key, up_key, down_key = init_keys(key, 3)
        return cls(
            gate=Linear.init(gate_key, d_model, d_ff, bias=bias) if activation == "swiglu" else None,
            up=Linear.init(up_key, d_model, d_ff, bias=bias),
            down=Linear.init(down_key, d_ff, d_model, bias=bias),
            activation=activation,
        )

    def __call__(self, x: Float[Array, "... d_model"]) -> Float[Array, "... d_model"]:
        activate = ACTIVATIONS[self.activation]
        return self.down(activate(self.up(x)) if self.gate is None else activate(self.gate(x)) * self.up(x))
