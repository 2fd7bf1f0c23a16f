"""Layers and models as readable trees."""

import dataclasses
import math
from itertools import groupby
from typing import Any

import jax

# NNX sorts attributes by name, but a model reads best from its input to its output.
_PLACES = {"token_embedding": -2, "patch_embedding": -2, "position_embedding": -1, "head": 1}


def printed_as_tree[T: type](cls: T) -> T:
    """Give a layer or a model `outline` as its text, unless it has a `__repr__` of its own."""
    if "__repr__" not in vars(cls):
        cls.__repr__ = cls.__str__ = outline  # type: ignore[method-assign, assignment]
    return cls


def outline(root: Any) -> str:
    """Each layer on a line of its own, with its arrays' shapes and the settings in use. Equal neighbours share one."""
    first, *rest = _lines(root)
    size = sum(math.prod(getattr(leaf, "shape", [0])) for leaf in jax.tree.leaves(root))
    return "\n".join([f"{first}  # {size:,} numbers" if rest else first, *rest])


def _lines(node: Any) -> list[str]:
    members = dict(enumerate(node)) if isinstance(node, list | tuple) else _members(node)
    drawn = {name: _lines(value) for name, value in members.items() if _has_layers(value)}
    if isinstance(node, list | tuple):
        runs = [(lines, list(indices)) for lines, indices in groupby(drawn, drawn.get)]
        if len(runs) == 1 and len(drawn) == len(node):
            return [f"{len(node)} × {drawn[0][0]}", *drawn[0][1:]]
        drawn = {"–".join(map(str, sorted({run[0], run[-1]}))): drawn[run[0]] for _, run in runs}
    settings = ", ".join(f"{name}={_brief(value)}" for name, value in members.items() if not _has_layers(value))
    lines = [type(node).__name__ + (f"({settings})" if settings else "")]
    for index, (name, (first, *rest)) in enumerate(drawn.items(), 1):
        branch, trunk = ("└─", "  ") if index == len(drawn) else ("├─", "│ ")
        lines += [f"{branch} {name}: {first}", *(f"{trunk} {line}" for line in rest)]
    return lines


def _members(node: Any) -> dict[Any, Any]:
    """The fields that are in use and, for a model, those settings of its config that are not the default."""
    members = {
        name: value
        for name, value in vars(node).items()
        if not name.startswith("_") and value is not False and (_has_layers(value) or jax.tree.leaves(value))
    }
    if dataclasses.is_dataclass(node):
        return members
    config = members.pop("config")
    settings = ((field, getattr(config, field.name)) for field in dataclasses.fields(config))
    in_use_order = sorted(members.items(), key=lambda member: _PLACES.get(member[0], 0))
    return {field.name: value for field, value in settings if value != field.default} | dict(in_use_order)


def _has_layers(value: Any) -> bool:
    return any(map(_has_layers, value)) if isinstance(value, list | tuple) else type(value).__repr__ is outline


def _brief(value: Any) -> str:
    value = value.get_value() if hasattr(value, "get_value") else value  # An nnx.Variable.
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype}{list(value.shape)}"
    if leaves := [leaf for leaf in jax.tree.leaves(value) if hasattr(leaf, "shape")]:
        return f"<{len(leaves)} arrays>"
    return repr(value)
