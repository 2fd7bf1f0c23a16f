"""How the devices of a mesh share a kernel, which the compiler cannot see into.

An array's axes are described by a string with one letter for each. Axes with equal letters are split alike, and those
marked "_" stay whole. A result that lacks one of the arguments' letters is a sum over that axis. An argument that
is added to such a sum names that letter after a "+", so that only one device adds it. `granules` gives, for
each letter, what a device's share of every such axis must be a multiple of.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

Split = dict[str, tuple[str, ...]]  # the mesh axes of each letter


def vary_together(tree: Any, *others: Any) -> Any:
    """Inside `shard_map`, mark every array of `tree` as varying along each axis that it or `others` vary along."""

    def varying(x: jax.Array) -> frozenset:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves((tree, others))))
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(axes - varying(x)), to="varying"), tree) if axes else tree


def _may_be_split(x: jax.Array) -> bool:
    """Whether the compiler might spread `x` over devices."""
    several = jax.device_count() > 1 or jax.typeof(x).sharding.mesh.size > 1
    return several and not jax.sharding.get_abstract_mesh().manual_axes


def under_explicit_axes(
    function: Callable[..., Any], argument_axes: Any, result_axes: Any, granules: Mapping[str, int], *arguments: Any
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


def under_auto_axes(
    function: Callable[..., Any], argument_axes: Any, result_axes: Any, granules: Mapping[str, int], *arguments: Any
) -> Any:
    """Shardings are known only to the compiler, which asks how to split the call."""
    operands, structure = jax.tree.flatten(arguments)
    if not _may_be_split(operands[0]):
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
    return jax.tree.unflatten(jax.tree.structure(results), unless_mapped(call, flat)(*operands))


def unless_mapped(function: Callable[..., Any], substitute: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, but `substitute` under `vmap`."""
    call = jax.custom_batching.custom_vmap(lambda *arguments: function(*arguments))

    @call.def_vmap
    def _(size: int, batched: Any, *arguments: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(batched))
        results = jax.vmap(substitute, axes, axis_size=size)(*arguments)
        return results, jax.tree.map(lambda _: True, results)

    return call


def _for_each_array(axes: Any, arrays: Any) -> Any:
    """`axes` is a prefix of the tree `arrays`, or a function from an array to its letters."""
    if callable(axes):
        return jax.tree.map(axes, arrays)
    return jax.tree.map(lambda letters, tree: jax.tree.map(lambda _: letters, tree), axes, arrays)


def _split(arrays: Any, axes: list[str], granules: Mapping[str, int], mesh: Any) -> Split:
    """Each letter is split as the first array that has it is, less the mesh axes that an earlier letter took.

    It stays whole unless all of its axes divide well, which may differ in size: keys have fewer heads than queries.
    """
    found = [
        axis
        for x, letters in zip(arrays, axes, strict=True)
        for axis in zip(letters, x.shape, (*x.sharding.spec, *[None] * len(letters)), strict=False)
    ]
    split: Split = {"_": ()}
    for letter, _, names in found:
        if letter not in split:
            names = names if isinstance(names, tuple) else (names,) if names else ()
            free = tuple(name for name in names if name not in sum(split.values(), ()))
            unit = granules[letter] * math.prod(mesh.shape[name] for name in free)
            split[letter] = () if any(size % unit for other, size, _ in found if other == letter) else free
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
