"""Checks on settings and shapes, with messages that give the value and the mend."""

from collections.abc import Collection
from numbers import Integral
from typing import Any


def check_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        if not isinstance(size, Integral) or size < 1:
            raise ValueError(f"{name} is {size!r}, but must be a whole number of 1 or more.")


def check_positive(**values: float) -> None:
    for name, value in values.items():
        if not value > 0:
            raise ValueError(f"{name} is {value!r}, but must be above 0.")


def check_fraction(name: str, value: float, *, below_one: bool = False) -> None:
    if not 0 <= value <= 1 or (below_one and value == 1):
        raise ValueError(f"{name} is {value!r}, but must be from 0 to {'below 1' if below_one else '1'}.")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}. Choose one of {', '.join(map(repr, choices))}.")


def check_shape(name: str, shape: tuple[int, ...], *expected: Any) -> None:
    """`expected` has a size or a name (for any size) per axis, and may begin with `...` for any leading axes."""
    axes = [axis for axis in expected if axis is not ...]
    rank_fits = len(shape) >= len(axes) if ... in expected else len(shape) == len(axes)
    pairs = zip(reversed(axes), reversed(shape), strict=False)
    if not rank_fits or any(not isinstance(axis, str) and axis != size for axis, size in pairs):
        wanted = ", ".join("..." if axis is ... else str(axis) for axis in expected)
        raise ValueError(f"{name} has shape {list(shape)}, but must have shape [{wanted}].")
