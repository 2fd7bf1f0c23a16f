"""What JAX's transformations need to know about a kernel: its gradient, and that examples and heads are independent.

Every array here has the batch first. Its heads are axis 2 if it has four axes, and otherwise axis 1;
document ids, the only integers, have none.
"""

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.attention import xla
from pallas_kernels.attention.mask import Mask
from pallas_kernels.partitioning import under_auto_axes, under_explicit_axes, vary_together
from pallas_kernels.transforms import nothing_saved


def differentiable(
    passes: ModuleType,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    scale: float,
    deterministic: bool,
    platform: str | None = None,
) -> jax.Array:
    """Attention through a backend's `forward` and `backward`.

    The XLA fold takes over if the slopes are being learnt, or if the call is compiled for another `platform`.
    """
    fold = functools.partial(xla.attend, scale=scale)
    forward = _independent(functools.partial(passes.forward, scale=scale))
    backward = _independent(functools.partial(passes.backward, scale=scale, deterministic=deterministic))
    if platform is not None:
        forward, backward = _only_on(platform, jax.jit(forward), backward, fold)

    def saving_forward(*primals: Any) -> tuple[jax.Array, tuple]:
        arguments = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
        slopes = primals[3].slopes
        if slopes is not None and slopes.perturbed:
            out, pullback = jax.vjp(fold, *arguments)
            return out, (pullback,)
        out, saved = forward(*arguments)
        return out, (*arguments, out, saved)

    def gradients(residuals: tuple, d_out: Any) -> tuple:
        if isinstance(d_out, jax.custom_derivatives.SymbolicZero):
            return (None,) * 4
        return residuals[0](d_out) if len(residuals) == 1 else (*backward(*residuals, d_out), None)

    attend = jax.custom_vjp(lambda *arguments: forward(*arguments)[0])
    attend.defvjp(saving_forward, gradients, symbolic_zeros=True)
    return attend(q, k, v, mask)


def _only_on(platform: str, forward: Callable, backward: Callable, fold: Callable) -> tuple[Callable, Callable]:
    """Both passes, with `fold` on other platforms, which recomputes."""

    def fold_forward(*arguments: Any) -> tuple[jax.Array, tuple]:
        return fold(*arguments), nothing_saved(forward, arguments)

    def fold_backward(q: Any, k: Any, v: Any, mask: Mask, out: Any, saved: tuple, d_out: Any) -> tuple:
        return jax.vjp(lambda *qkv: fold(*qkv, mask), q, k, v)[1](d_out)

    return (
        functools.partial(jax.lax.platform_dependent, default=fold_forward, **{platform: forward}),
        functools.partial(jax.lax.platform_dependent, default=fold_backward, **{platform: backward}),
    )


def on_each_device(attend: Callable[..., jax.Array], q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask) -> jax.Array:
    """Under Explicit mesh axes, give each device the examples and heads that it holds of `q`."""
    sharding = jax.typeof(q).sharding
    shards = q.shape[2] // sharding.shard_shape(q.shape)[2] if sharding.spec[2] else 1
    if k.shape[2] > 1 and k.shape[2] % shards:  # some devices share a key head, so each gets a copy
        copies, whole_heads = shards // math.gcd(shards, k.shape[2]), sharding.update(spec=jax.P(sharding.spec[0]))
        k, v = (jnp.repeat(x, copies, 2, out_sharding=whole_heads) for x in (k, v))
    return under_explicit_axes(lambda *shards: attend(*vary_together(shards)), _letters, _letters(q), q, k, v, mask)


def _letters(x: Any) -> str:
    """Every device holds a single head, and adds to its gradient."""
    axis = 2 if len(x.shape) == 4 else 1
    whole = jnp.issubdtype(x.dtype, jnp.integer) or x.shape[axis] == 1
    return "b" + "".join("h" if index == axis and not whole else "_" for index in range(1, len(x.shape)))


def _independent(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let `vmap` fold its axis into the batch, and the partitioner split the batch and heads."""

    @jax.custom_batching.custom_vmap
    def call(*arguments: Any) -> Any:
        with jax.enable_x64(False):  # kernels index with int32
            return vary_together(under_auto_axes(function, _letters, _letters, {}, *arguments), arguments[0])

    @call.def_vmap
    def _(size: int, batched: Any, *arguments: Any) -> tuple[Any, Any]:
        def fold(x: jax.Array, mapped: bool) -> jax.Array:
            return jax.lax.collapse(x if mapped else jax.lax.broadcast(x, (size,)), 0, 2)

        results = call(*jax.tree.map(fold, arguments, tuple(batched)))
        return jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), results), jax.tree.map(lambda _: True, results)

    return call
