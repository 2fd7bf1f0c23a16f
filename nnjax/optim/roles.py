"""What each parameter is, from its name and shape: a hidden matrix, an embedding or head, or a vector."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp
import optax

Axes = tuple[str, ...]
"""One of "stack", "in" and "out" for each axis of a parameter."""

Matrices = Mapping[str, str | None]
"""From a pattern of names to the axes of those parameters, such as "in out out", or None if they are no matrices."""

FLAX_ATTENTION: Matrices = {
    "query/kernel": "in out out",
    "key/kernel": "in out out",
    "value/kernel": "in out out",
    "out/kernel": "in in out",
}
"""How the kernels of Flax's `MultiHeadAttention`, Linen or NNX, fold into matrices."""

_VECTOR = re.compile(r"(^|[/_])(bias|scale)$", re.IGNORECASE)
# An embedding or a head: the leaf itself, its module, or the module around that.
_OUTER = re.compile(
    r"((^|/)([^/]*embed[^/]*|[^/]*_emb|emb|wte|wpe|cls|(cls|class)_token|(?!multi)(\w+_)?head|classifier|logits)"
    r"|^(params/)?output)(/[^/]+){0,2}$",
    re.IGNORECASE,
)


def name_of(path: jax.tree_util.KeyPath) -> str:
    """A parameter's name, such as "blocks/0/attention/query/kernel", without the `.value` of Flax's boxes."""
    if len(path) > 1 and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]
    return jax.tree_util.keystr(path, simple=True, separator="/")


def decay_mask(params: optax.Params) -> Any:
    """The customary `mask` for weight decay: true for kernels and embeddings, false for biases, scales and vectors."""
    return jax.tree.map_with_path(lambda path, p: jnp.ndim(p) > 1 and not _VECTOR.search(name_of(path)), params)


@dataclass(frozen=True)
class Roles:
    """Decides which parameters Muon orthogonalises, and how each one folds into matrices."""

    matrices: Matrices | None = None
    stacked: str | Sequence[str] = ()
    hidden_only: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.matrices or {}, Mapping):
            raise TypeError(
                f"matrices must be a dict such as {{'conv/kernel': 'in in in out'}}, not {self.matrices!r}."
            )
        for pattern, axes in (self.matrices or {}).items():
            if axes is not None and set(str(axes).split()) - {"stack"} != {"in", "out"}:
                raise ValueError(
                    f"matrices[{pattern!r}] is {axes!r}. Give None, or a word for each axis as in 'stack in out': "
                    "'in' and 'out' at least once each, and 'stack' for an axis that counts separate matrices."
                )

    def __call__(self, params: optax.Params) -> list[Axes | None]:
        """The axes of each leaf of `params`, or None for a leaf that Muon does not orthogonalise."""
        self._check_patterns(params)
        return [self._axes(name_of(path), jnp.shape(leaf)) for path, leaf in jax.tree.leaves_with_path(params)]

    @property
    def _stacks(self) -> Sequence[str]:
        return [self.stacked] if isinstance(self.stacked, str) else self.stacked

    def _axes(self, name: str, shape: tuple[int, ...]) -> Axes | None:
        stack = ("stack",) * sum(_matches(pattern, name) for pattern in self._stacks)
        own_shape = shape[len(stack) :]
        for pattern, axes in (self.matrices or {}).items():
            if _matches(pattern, name):
                if axes is not None and len(axes.split()) != len(own_shape):
                    raise ValueError(
                        f"matrices[{pattern!r}] = {axes!r} names {len(axes.split())} axes, but {name!r} has shape "
                        f"{own_shape}{' in each block' if stack else ''}. Mend the axes, or narrow the pattern."
                    )
                return None if axes is None else (*stack, *axes.split())
        if (
            sum(size > 1 for size in own_shape) < 2
            or _VECTOR.search(name)
            or (self.hidden_only and _OUTER.search(name))
        ):
            return None
        if len(own_shape) > 2:
            example = " ".join(["in"] * (len(own_shape) - 1) + ["out"])
            raise ValueError(
                f"Muon needs matrices, but {name!r} has shape {shape}. Say how it folds: matrices={{{name!r}: "
                f"{example!r}}} with a word for each axis, or None in their place to leave it out; "
                "matrices=optim.FLAX_ATTENTION for Flax's attention; or stacked='<module>' if axis 0 counts blocks."
            )
        return (*stack, "in", "out")

    def _check_patterns(self, params: optax.Params) -> None:
        leaves = jax.tree.leaves_with_path(params, is_leaf=lambda node: isinstance(node, optax.MaskedNode))
        names = [name_of(path) for path, _ in leaves]
        for pattern in (*(self.matrices or {}), *self._stacks):
            # optax.tree_map_params calls `init` on an empty stand-in for the parameters.
            if names and not any(_matches(pattern, name) for name in names):
                raise ValueError(f"The pattern {pattern!r} matches no parameter. Their names are like {names[:4]}.")


def _matches(pattern: str, name: str) -> bool:
    """Whether a shell-style pattern matches consecutive parts of a name: the first ones, if it begins with a slash."""
    return fnmatchcase(f"/{name}/", f"{pattern}/*" if pattern.startswith("/") else f"*/{pattern}/*")
