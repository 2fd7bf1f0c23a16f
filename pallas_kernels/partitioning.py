"""How the devices of a mesh share an operation, such as a kernel that the compiler cannot see into.

An array's axes are described by a string with one letter for each. Axes with equal letters are split alike, and those
marked "_" stay whole. A result that lacks one of the arguments' letters is a sum over that axis. An argument that
is added to such a sum names that letter after a "+", so that only one device adds it.
"""

import functools
import math
import string
from collections.abc import Callable, Hashable, Mapping, Sequence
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


def _may_be_split(arrays: Sequence[jax.Array]) -> bool:
    """Whether the compiler might spread these over devices."""
    several = jax.device_count() > 1 or any(jax.typeof(x).sharding.mesh.size > 1 for x in arrays)
    return several and not jax.sharding.get_abstract_mesh().manual_axes


def under_explicit_axes(
    function: Callable[..., Any], argument_axes: Any, result_axes: str, /, *arguments: Any, **options: Hashable
) -> Any:
    """Give each device its share, as the arguments' types state it. "m" is all the first argument's leading axes.

    Any function may be shared so, for `jax.numpy` refuses many shardings as ambiguous that the letters settle.
    """
    arrays = jax.tree.leaves(arguments)
    mesh = next((mesh for x in arrays if (mesh := jax.typeof(x).sharding.mesh).explicit_axes), None)
    if mesh is None:
        return function(*arguments, **options)
    axes = [*jax.tree.leaves(_for_each_array(argument_axes, arguments)), result_axes]
    leading = string.digits[: arrays[0].ndim - len(axes[0]) + 1]
    *axes, result_axes = (letters.replace("m", leading) for letters in axes)
    return _in_shares(function, tuple(options.items()), tuple(axes), result_axes, mesh, arguments)


@functools.partial(jax.jit, static_argnums=range(5))  # Outside jit, shard_map is slow and needs jax.set_mesh.
def _in_shares(
    function: Callable[..., Any], options: tuple, axes: tuple[str, ...], result_axes: str, mesh: Any, arguments: tuple
) -> Any:
    arrays, structure = jax.tree.flatten(arguments)
    split = _split(map(jax.typeof, arrays), axes, {}, mesh)
    specs, result_spec = tuple(_spec(split, letters) for letters in axes), _spec(split, result_axes)

    def local(*shards: jax.Array) -> Any:
        own = jax.tree.unflatten(structure, _added_once(split, axes, shards))
        return _summed(split, result_axes, function(*own, **dict(options)))

    arrays = [jax.reshard(x, NamedSharding(mesh, spec)) for x, spec in zip(arrays, specs, strict=True)]
    names = set(mesh.explicit_axes)
    return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=result_spec, axis_names=names)(*arrays)


def under_auto_axes(
    function: Callable[..., Any], argument_axes: Any, result_axes: Any, granules: Mapping[str, int], *arguments: Any
) -> Any:
    """Shardings are known only to the compiler, which asks how to split the call.

    `granules` gives, for some letters, what a device's share of every such axis must be a multiple of.
    """
    operands, structure = jax.tree.flatten(arguments)
    if not _may_be_split(operands):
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


def _split(arrays: Any, axes: Sequence[str], granules: Mapping[str, int], mesh: Any) -> Split:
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
            unit = granules.get(letter, 1) * math.prod(mesh.shape[name] for name in free)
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
