"""What JAX's transformations need to know about a fused operation: its gradient, and where its kernels cannot run."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.partitioning import under_auto_axes, unless_mapped, vary_together


@dataclasses.dataclass(frozen=True)
class Fused:
    """A function with passes of its own. The axes, in `partitioning`'s letters, are prefixes of their trees.

    They serve under Auto mesh axes. Explicit ones are taken apart before a backend is chosen.
    """

    forward: Callable[..., tuple[Any, Any]]
    """From the arguments to the result and what `backward` needs besides."""
    backward: Callable[[tuple, Any, Any], tuple]
    """From the arguments, the saved values and the result's gradient to the arguments' gradients."""
    argument_axes: tuple
    result_axes: Any
    saved_axes: Any
    granules: Mapping[str, int] = dataclasses.field(default_factory=dict)
    primal: Callable[..., Any] | None = None
    """The result alone, if XLA cannot leave out the rest of `forward` itself."""
    plain_backward: bool = False
    """Whether `backward` is `jax.numpy` on whole arrays, which the compiler splits by itself."""

    def __call__(self, *arguments: Any) -> Any:
        def shared(function: Callable[..., Any], argument_axes: tuple, result_axes: Any) -> Callable[..., Any]:
            return functools.partial(under_auto_axes, function, argument_axes, result_axes, self.granules)

        forward = shared(self.forward, self.argument_axes, (self.result_axes, self.saved_axes))
        backward = shared(self.backward, (self.argument_axes, self.saved_axes, self.result_axes), self.argument_axes)
        backward = self.backward if self.plain_backward else backward

        def saving_forward(*arguments: Any) -> tuple[Any, tuple]:
            result, saved = forward(*arguments)
            return result, (arguments, saved)

        primal = self.primal or (lambda *arguments: self.forward(*arguments)[0])
        call = jax.custom_vjp(shared(primal, self.argument_axes, self.result_axes))
        call.defvjp(saving_forward, lambda residuals, d_result: backward(residuals[0], residuals[1], d_result))
        return call(*vary_together(arguments))

    def on_hopper_or(self, reference: Callable[..., Any], automatic: bool) -> "Fused":
        """With `reference` in the kernels' place wherever `hopper_or` needs one. It saves nothing, and recomputes."""
        forward = jax.jit(self.forward)

        def plain_forward(*arguments: Any) -> tuple[Any, Any]:
            return reference(*arguments), nothing_saved(forward, arguments)

        def recomputing_backward(arguments: tuple, _: Any, d_result: Any) -> tuple:
            return jax.vjp(reference, *arguments)[1](d_result)

        return dataclasses.replace(
            self,
            forward=hopper_or(forward, plain_forward, automatic),
            backward=hopper_or(self.backward, recomputing_backward, automatic),
            primal=self.primal and hopper_or(self.primal, reference, automatic),
        )


def hopper_or(kernel: Callable[..., Any], plain: Callable[..., Any], automatic: bool) -> Callable[..., Any]:
    """`kernel`, but `plain` under `vmap` and, if the choice was `automatic`, for arrays on another platform."""

    def typed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            with jax.enable_x64(False):  # kernels index with int32
                return vary_together(function(*arguments), arguments)

        return call

    chosen = functools.partial(jax.lax.platform_dependent, cuda=typed(kernel), default=typed(plain))
    return unless_mapped(chosen if automatic else typed(kernel), typed(plain))


def blank(like: Any) -> jax.Array:
    return jnp.zeros(like.shape, like.dtype)


def nothing_saved(forward: Callable[..., tuple[Any, Any]], arguments: tuple) -> Any:
    """Zeros like what `forward` saves. Were a substitute to save values, the kernel would have to write such zeros."""
    return vary_together(jax.tree.map(blank, jax.eval_shape(forward, *arguments)[1]), arguments)
