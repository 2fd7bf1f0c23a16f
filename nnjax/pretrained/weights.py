"""Safetensors files as our arrays, and back, by a family's table of names."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike
from safetensors import SafetensorError, safe_open

from nnjax.checks import check_shape
from nnjax.models import GPTConfig, Model, ViTConfig, abstract_model
from nnjax.models.common import named_variables
from nnjax.pretrained.families import family_of, read_config
from nnjax.pretrained.files import Files
from nnjax.pretrained.gpt2 import GPT2

Shapes = Mapping[str, tuple[int, ...]]

_FLOATS = "F64", "F32", "F16", "BF16"


class Tensor(NamedTuple):
    """One of theirs: our `parts` side by side, reshaped to `view`, with its axes in the order of `axes`."""

    parts: list[str]
    view: tuple[int, ...]
    axes: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.view[axis] for axis in self.axes)

    def join(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        joined = np.concatenate([arrays[part] for part in self.parts], -1)
        return np.ascontiguousarray(joined.reshape(self.view).transpose(self.axes))

    def split(self, array: np.ndarray, shapes: Shapes) -> Iterator[tuple[str, np.ndarray]]:
        joined = array.transpose(np.argsort(self.axes).tolist()).reshape(*shapes[self.parts[0]][:-1], -1)
        return zip(self.parts, np.split(joined, len(self.parts), -1), strict=True)


def tensors(config: GPTConfig | ViTConfig, shapes: Shapes) -> dict[str, Tensor]:
    """Their tensors, by name, that hold our arrays of these names and shapes."""
    family, found = family_of(config), dict[str, Tensor]()
    modules = {
        ours.format(block): theirs.format(block)
        for ours, theirs in family.names.items()
        for block in range(config.num_layers)
    }
    order = {module: index for index, module in enumerate(modules)}
    for ours in sorted(shapes, key=lambda name: order[name.rpartition(".")[0]]):
        module, _, leaf = ours.rpartition(".")
        name, view = f"{modules[module]}.{'bias' if leaf == 'bias' else 'weight'}", shapes[ours]
        axes = tuple(range(len(view)))
        if isinstance(config, ViTConfig) and leaf == "embedding":  # Bare parameters, with a batch axis.
            name, view, axes = modules[module], (1, *view), (0, 1, 2)
        elif isinstance(config, ViTConfig) and ours == "patch_embedding.projection.kernel":  # A convolution.
            view, axes = (config.patch_size, config.patch_size, config.channels, config.d_model), (3, 2, 0, 1)
        elif leaf == "kernel" and (family is not GPT2 or module == "head"):  # [out, in], but for GPT-2's blocks.
            axes = 1, 0
        parts = [*found[name].parts, ours] if name in found else [ours]
        found[name] = Tensor(parts, (*view[:-1], view[-1] * len(parts)), axes)
    return found


def read_model(files: Files, dtype: DTypeLike = "float32", *, head: bool = True) -> Model:
    """Without `head`, a classifier's is neither read nor required, and its arrays stay abstract."""
    config = read_config(files)
    model = abstract_model(config)
    variables = named_variables(model)
    shapes = {name: variable.shape for name, variable in variables.items() if head or not name.startswith("head.")}
    for name, array in _read_arrays(files, config, shapes):
        # Waiting keeps a slow transfer from piling up arrays on the host.
        variables[name].set_value(jax.device_put(array.astype(dtype, copy=False)).block_until_ready())
    return model


def _read_arrays(files: Files, config: GPTConfig | ViTConfig, shapes: Shapes) -> Iterator[tuple[str, np.ndarray]]:
    """Ours, once all names and shapes are found right. The largest come first, while there is room to convert them."""
    family, wanted = family_of(config), tensors(config, shapes)
    with ExitStack() as stack:
        stored = _open_all(files, stack)
        prefix = "" if any(name.startswith(family.prefix) for name in stored) else family.prefix
        wanted = {name.removeprefix(prefix): tensor for name, tensor in wanted.items()}
        head = f"{family.names['head']}."
        for name in sorted(stored.keys() - wanted.keys()):
            if isinstance(config, GPTConfig) and config.tied_head and name == f"{head}weight":
                _check_tied(files, stored, name, f"{family.names['token_embedding']}.weight".removeprefix(prefix))
            elif not (
                re.fullmatch(family.ignored, name.removeprefix(family.prefix))
                or (name.startswith(head) and isinstance(config, ViTConfig) and "head.kernel" not in shapes)
            ):
                raise ValueError(f"{files.name} has the tensor {name}, for which its config.json has no place.")
        for name, tensor in wanted.items():
            if name not in stored:
                raise ValueError(f"{files.name} lacks the tensor {name}, which its config.json calls for.")
            header = stored[name].get_slice(name)
            check_shape(f"In {files.name}, {name}", header.get_shape(), *tensor.shape)
            if header.get_dtype() not in _FLOATS:
                raise ValueError(f"In {files.name}, {name} is {header.get_dtype()}, but must be one of {_FLOATS}.")
        for name in sorted(wanted, key=lambda name: -math.prod(wanted[name].view)):
            yield from wanted[name].split(stored[name].get_tensor(name), shapes)


def _check_tied(files: Files, stored: dict[str, Any], head: str, embedding: str) -> None:
    if embedding in stored and not np.array_equal(*(stored[name].get_tensor(name) for name in (head, embedding))):
        raise ValueError(f"In {files.name}, {head} differs from {embedding}, but tie_word_embeddings is true.")


def _open_all(files: Files, stack: ExitStack) -> dict[str, Any]:
    """The open file of each tensor."""
    whole = (files.folder / "model.safetensors").is_file()  # An index beside it is left from an earlier save.
    shards = () if whole else files.json("model.safetensors.index.json").get("weight_map", {}).values()
    names = sorted(set(map(str, shards))) or ["model.safetensors"]
    if not shards and files.path(names[0]) is None:
        raise FileNotFoundError(
            f"{files.name} has no model.safetensors. nnjax never loads pickle files such as pytorch_model.bin, which "
            "can run any code. Save the model again with transformers' save_pretrained."
        )
    stored: dict[str, Any] = {}
    for name in names:
        if (path := files.path(name)) is None:
            raise FileNotFoundError(f"{files.name} lacks {name}, which its model.safetensors.index.json lists.")
        try:  # A memory map would keep a second copy of the weights resident.
            file = stack.enter_context(safe_open(path, "numpy", backend="pread"))
        except SafetensorError as error:
            raise ValueError(f"{name} of {files.name} is damaged, or no safetensors file ({error}).") from None
        if repeated := stored.keys() & file.keys():
            raise ValueError(f"{files.name} has the tensor {min(repeated)} in two files.")
        stored |= dict.fromkeys(file.keys(), file)
    return stored
