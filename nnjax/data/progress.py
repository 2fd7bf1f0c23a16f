"""How long loops over data show their progress."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

Track = Callable[[str, Iterable[tuple[float, Any]]], Iterator[Any]]
"""From a task's name and its items, each paired with the share that is done, to the items alone."""


def untracked(task: str, items: Iterable[tuple[float, Any]]) -> Iterator[Any]:
    return (item for _, item in items)
