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
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from pallas_kernels.attention import xla
from pallas_kernels.attention.mask import Mask
from pallas_kernels.transforms import may_be_split, vary_together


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
    """Both passes, with `fold` on other platforms. It saves nothing, or the kernel would save zeros in its place."""

    def fold_forward(*arguments: Any) -> tuple[jax.Array, tuple]:
        blanks = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(forward, *arguments)[1])
        return fold(*arguments), vary_together(blanks, arguments[0])

    def fold_backward(q: Any, k: Any, v: Any, mask: Mask, out: Any, saved: tuple, d_out: Any) -> tuple:
        return jax.vjp(lambda *qkv: fold(*qkv, mask), q, k, v)[1](d_out)

    return (
        functools.partial(jax.lax.platform_dependent, default=fold_forward, **{platform: forward}),
        functools.partial(jax.lax.platform_dependent, default=fold_backward, **{platform: backward}),
    )


def on_each_device(attend: Callable[..., jax.Array], q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask) -> jax.Array:
    """Under Explicit mesh axes, give each device the examples and heads that it holds of `q`."""
    sharding = jax.typeof(q).sharding
    explicit = set(sharding.mesh.explicit_axes)
    if not explicit:
        return attend(*vary_together((q, k, v, mask)))
    batch_axes, _, head_axes, _ = sharding.spec
    shards = q.shape[2] // sharding.shard_shape(q.shape)[2]
    if k.shape[2] > 1 and k.shape[2] % shards:  # some devices share a key head, so each gets a copy
        copies, whole_heads = shards // math.gcd(shards, k.shape[2]), sharding.update(spec=PartitionSpec(batch_axes))
        k, v = (jnp.repeat(x, copies, 2, out_sharding=whole_heads) for x in (k, v))
    specs = jax.tree.map(lambda x: _spec(x, batch_axes, head_axes), (q, k, v, mask))
    arguments = jax.tree.map(lambda x, spec: jax.reshard(x, NamedSharding(sharding.mesh, spec)), (q, k, v, mask), specs)
    local = jax.shard_map(
        lambda *shard: attend(*vary_together(shard)),
        mesh=sharding.mesh,
        in_specs=specs,
        out_specs=specs[0],
        axis_names=explicit,
    )
    return local(*arguments)


def _head_axis(x: Any) -> int | None:
    """None for a single head too, which every device holds."""
    axis = 2 if len(x.shape) == 4 else 1
    return None if jnp.issubdtype(x.dtype, jnp.integer) or x.shape[axis] == 1 else axis


def _spec(x: Any, batch_axes: Any, head_axes: Any) -> PartitionSpec:
    return PartitionSpec(batch_axes, *(head_axes if axis == _head_axis(x) else None for axis in range(1, len(x.shape))))


def _independent(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let `vmap` fold its axis into the batch, and the partitioner split the batch and heads."""

    @jax.custom_batching.custom_vmap
    def call(*arguments: Any) -> Any:
        with jax.enable_x64(False):  # kernels index with int32
            results = _partitioned(function, arguments) if may_be_split(arguments[0]) else function(*arguments)
        return vary_together(results, arguments[0])

    @call.def_vmap
    def _(size: int, batched: Any, *arguments: Any) -> tuple[Any, Any]:
        def fold(x: jax.Array, mapped: bool) -> jax.Array:
            return jax.lax.collapse(x if mapped else jax.lax.broadcast(x, (size,)), 0, 2)

        results = call(*jax.tree.map(fold, arguments, tuple(batched)))
        return jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), results), jax.tree.map(lambda _: True, results)

    return call


def _partitioned(function: Callable[..., Any], arguments: tuple) -> Any:
    """Under Auto mesh axes, shardings are known only to the compiler, which asks how to split the call."""
    operands, structure = jax.tree.flatten(arguments)
    results, result_structure = jax.tree.flatten(jax.eval_shape(function, *arguments))
    heads, key_heads = arguments[0].shape[2], arguments[1].shape[2]

    @jax.jit  # which also keeps constants out of custom_partitioning's sight
    def flat(*operands: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(function(*jax.tree.unflatten(structure, operands)))

    def partition(mesh: jax.sharding.Mesh, shapes: tuple, result_shapes: Any) -> tuple:
        batch_axes, _, head_axes = (*shapes[0].sharding.spec, None, None, None)[:3]
        if key_heads > 1 and key_heads % (heads // shapes[0].sharding.shard_shape(shapes[0].shape)[2]):
            head_axes = None
        shardings = [NamedSharding(mesh, _spec(x, batch_axes, head_axes)) for x in (*operands, *results)]

        def local(*shards: jax.Array) -> list[jax.Array]:
            shared = (head_axes is not None and _head_axis(x) is None for x in results)  # one key head's gradients
            return [jax.lax.psum(x, head_axes) if add else x for x, add in zip(flat(*shards), shared, strict=True)]

        return mesh, local, shardings[len(operands) :], tuple(shardings[: len(operands)])

    def factors(index: int, x: Any) -> str:
        names = ["batch", *(f"other{index}_{axis}" for axis in range(1, len(x.shape)))]
        if (axis := _head_axis(x)) is not None:
            names[axis] = "head" if key_heads in (1, x.shape[axis]) else "(head group)"
        return " ".join(names)

    terms = [factors(index, x) for index, x in enumerate((*operands, *results))]
    call = custom_partitioning(lambda *operands: flat(*operands))
    call.def_partition(
        partition,
        sharding_rule=f"{', '.join(terms[: len(operands)])} -> {', '.join(terms[len(operands) :])}",
        **({"group": heads // key_heads} if 1 < key_heads < heads else {}),
    )
    return jax.tree.unflatten(result_structure, call(*operands))
