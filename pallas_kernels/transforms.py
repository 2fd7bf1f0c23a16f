"""What JAX's transformations need to know about a fused operation: its gradient, and how devices may share it.

An array's axes are described by a string with one letter for each. Axes with equal letters are split alike, and those
marked "_" stay whole. A result that lacks one of the arguments' letters is a sum over that axis. An argument that
is added to such a sum names that letter after a "+", so that only one device adds it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

Split = dict[str, tuple[str, ...]]  # the mesh axes of each letter


@dataclasses.dataclass(frozen=True)
class Fused:
    """A function with passes of its own. The axes are prefixes of the trees that they describe."""

    forward: Callable[..., tuple[Any, Any]]
    """From the arguments to the result and what `backward` needs besides."""
    backward: Callable[[tuple, Any, Any], tuple]
    """From the arguments, the saved values and the result's gradient to the arguments' gradients."""
    argument_axes: tuple
    result_axes: Any
    saved_axes: Any
    granules: Mapping[str, int]
    """For each letter, what a device's share of that axis must be a multiple of."""
    primal: Callable[..., Any] | None = None
    """The result alone, if XLA cannot leave out the rest of `forward` itself."""
    plain_backward: bool = False
    """Whether `backward` is `jax.numpy` on whole arrays, which the compiler splits by itself."""

    def __call__(self, *arguments: Any) -> Any:
        def shared(function: Callable[..., Any], argument_axes: tuple, result_axes: Any) -> Callable[..., Any]:
            return functools.partial(_under_auto_axes, function, argument_axes, result_axes, self.granules)

        forward = shared(self.forward, self.argument_axes, (self.result_axes, self.saved_axes))
        backward = shared(self.backward, (self.argument_axes, self.saved_axes, self.result_axes), self.argument_axes)
        backward = self.backward if self.plain_backward else backward

        def saving_forward(*arguments: Any) -> tuple[Any, tuple]:
            result, saved = forward(*arguments)
            return result, (arguments, saved)

        primal = self.primal or (lambda *arguments: self.forward(*arguments)[0])
        call = jax.custom_vjp(shared(primal, self.argument_axes, self.result_axes))
        call.defvjp(saving_forward, lambda residuals, d_result: backward(residuals[0], residuals[1], d_result))
        return _under_explicit_axes(call, self.argument_axes, self.result_axes, self.granules, *arguments)

    def on_hopper_or(self, reference: Callable[..., Any], automatic: bool) -> "Fused":
        """With `reference` in the kernels' place wherever `hopper_or` needs one. It saves nothing, and recomputes."""
        forward = jax.jit(self.forward)

        def plain_forward(*arguments: Any) -> tuple[Any, Any]:
            return reference(*arguments), jax.tree.map(blank, jax.eval_shape(forward, *arguments)[1])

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
    return _unless_mapped(chosen if automatic else typed(kernel), typed(plain))


def blank(like: Any) -> jax.Array:
    return jnp.zeros(like.shape, like.dtype)


def vary_together(tree: Any, *others: Any) -> Any:
    """Inside `shard_map`, mark every array of `tree` as varying along each axis that it or `others` vary along."""

    def varying(x: jax.Array) -> frozenset:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves((tree, others))))
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(axes - varying(x)), to="varying"), tree) if axes else tree


def may_be_split(x: jax.Array) -> bool:
    """Whether the compiler might spread `x` over devices."""
    several = jax.device_count() > 1 or jax.typeof(x).sharding.mesh.size > 1
    return several and not jax.sharding.get_abstract_mesh().manual_axes


def _under_explicit_axes(
    function: Callable[..., Any], argument_axes: tuple, result_axes: Any, granules: Mapping[str, int], *arguments: Any
) -> Any:
    """Give each device its share, as the arguments' types state it."""
    types = [jax.typeof(x) for x in jax.tree.leaves(arguments)]
    mesh = next((x.sharding.mesh for x in types if x.sharding.mesh.explicit_axes), None)
    if mesh is None:
        return function(*vary_together(arguments))
    axes = _for_each_array(argument_axes, arguments)
    split = _split(types, jax.tree.leaves(axes), granules, mesh)
    specs, result_specs = jax.tree.map(functools.partial(_spec, split), (axes, result_axes))

    def local(*shards: Any) -> Any:
        return _summed(split, result_axes, function(*vary_together(_added_once(split, axes, shards))))

    arguments = jax.tree.map(lambda x, spec: jax.reshard(x, NamedSharding(mesh, spec)), arguments, specs)
    names = set(mesh.explicit_axes)
    return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=result_specs, axis_names=names)(*arguments)


def _under_auto_axes(
    function: Callable[..., Any], argument_axes: tuple, result_axes: Any, granules: Mapping[str, int], *arguments: Any
) -> Any:
    """Shardings are known only to the compiler, which asks how to split the call."""
    operands, structure = jax.tree.flatten(arguments)
    if not may_be_split(operands[0]):
        return function(*arguments)
    function = jax.jit(function)  # which also keeps constants out of custom_partitioning's sight
    results = jax.eval_shape(function, *arguments)
    inputs, outputs = map(jax.tree.leaves, map(_for_each_array, (argument_axes, result_axes), (arguments, results)))

    def flat(*operands: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(function(*jax.tree.unflatten(structure, operands)))

    def partition(mesh: jax.sharding.Mesh, shapes: tuple, _: Any) -> tuple:
        split = _split(shapes, inputs, granules, mesh)
        before, after = ([NamedSharding(mesh, _spec(split, axes)) for axes in side] for side in (inputs, outputs))
        return (
            mesh,
            lambda *shards: _summed(split, outputs, flat(*_added_once(split, inputs, list(shards)))),
            after,
            tuple(before),
        )

    terms = [
        " ".join(
            f"whole{array}_{axis}" if letter == "_" else letter for axis, letter in enumerate(axes.partition("+")[0])
        )
        for array, axes in enumerate(inputs + outputs)
    ]
    call = custom_partitioning(lambda *operands: flat(*operands))
    call.def_partition(
        partition, sharding_rule=f"{', '.join(terms[: len(inputs)])} -> {', '.join(terms[len(inputs) :])}"
    )
    return jax.tree.unflatten(jax.tree.structure(results), _unless_mapped(call, flat)(*operands))


def _unless_mapped(function: Callable[..., Any], substitute: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, but `substitute` under `vmap`."""
    call = jax.custom_batching.custom_vmap(lambda *arguments: function(*arguments))

    @call.def_vmap
    def _(size: int, batched: Any, *arguments: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(batched))
        results = jax.vmap(substitute, axes, axis_size=size)(*arguments)
        return results, jax.tree.map(lambda _: True, results)

    return call


def _for_each_array(axes: Any, arrays: Any) -> Any:
    return jax.tree.map(lambda letters, tree: jax.tree.map(lambda _: letters, tree), axes, arrays)


def _split(arrays: Any, axes: list[str], granules: Mapping[str, int], mesh: Any) -> Split:
    """Each letter is split as the first array that has it is, less the mesh axes that an earlier letter took."""
    split: Split = {"_": ()}
    for x, letters in zip(arrays, axes, strict=True):
        for letter, size, names in zip(letters, x.shape, (*x.sharding.spec, *[None] * len(letters)), strict=False):
            if letter not in split:
                names = names if isinstance(names, tuple) else (names,) if names else ()
                free = tuple(name for name in names if name not in sum(split.values(), ()))
                shards = math.prod(mesh.shape[name] for name in free)
                split[letter] = () if size % (shards * granules[letter]) else free
    return split


def _spec(split: Split, letters: str) -> PartitionSpec:
    return PartitionSpec(*(split[letter] or None for letter in letters.partition("+")[0]))


def _added_once(split: Split, axes: Any, arguments: Any) -> Any:
    def on_first(letters: str, x: jax.Array) -> jax.Array:
        names = split.get(letters.partition("+")[2])
        return jnp.where(jax.lax.axis_index(names) == 0, x, 0) if names else x

    return jax.tree.map(on_first, axes, arguments)


def _summed(split: Split, axes: Any, results: Any) -> Any:
    def total(letters: str, x: Any) -> Any:
        return jax.lax.psum(x, sum((names for letter, names in split.items() if letter not in letters), ()))

    return jax.tree.map(total, axes, results)
