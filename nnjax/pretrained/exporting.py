"""Writing a model as a folder that transformers loads."""

import dataclasses
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from nnjax.data.images import Preprocessing
from nnjax.data.tokenizer import Tokenizer
from nnjax.layers.norms import init_norm
from nnjax.models import GPTConfig, MLPConfig, Model, ViTConfig, abstract_model
from nnjax.models.common import named_variables
from nnjax.pretrained.families import family_of
from nnjax.pretrained.images import write_preprocessing
from nnjax.pretrained.tokenizer import is_qwens, start_token, write_tokenizer
from nnjax.pretrained.weights import tensors

# Settings that change logits by rounding at most, and those that the arrays are converted for or checked against.
_FREE = "dropout", "dtype", "remat", "fp8", "rope_layout", "rope_base", "bias", "qkv_bias", "head_bias"


def export(
    model: Model, preprocessor: Tokenizer | Preprocessing | None, end_tokens: Sequence[int], folder: Path
) -> None:
    """Write all of `folder` or nothing."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} already exists, and is never overwritten. Choose another folder.")
    if isinstance(model.config, MLPConfig):
        raise ValueError("kind is 'mlp', which has no equivalent in transformers.")
    settings, equivalent = _equivalent(model.config)
    if settings["model_type"] == "qwen2" and isinstance(preprocessor, Tokenizer) and not is_qwens(preprocessor):
        # transformers would split text as Qwen2 does, whatever the files say. A Llama with more biases is the same.
        if settings["use_sliding_window"]:
            raise ValueError("transformers has qkv_bias with a window only in Qwen2, which needs Qwen2's tokenizer.")
        settings, equivalent = _equivalent(dataclasses.replace(model.config, bias=True))
    arrays = _arrays(model, equivalent, settings["model_type"])
    settings["dtype"] = next(iter(arrays.values())).dtype.name
    contents: dict[str, Any] = {"config.json": settings}
    if isinstance(equivalent, GPTConfig):
        ends = list(end_tokens) if len(end_tokens) > 1 else next(iter(end_tokens), None)
        settings |= {"bos_token_id": None, "eos_token_id": ends}
    if isinstance(preprocessor, Preprocessing):
        if len(classes := preprocessor.classes) != settings["num_labels"]:
            raise ValueError(
                f"num_classes is {settings['num_labels']}, but transformers would use all, not {len(classes)}."
            )
        settings |= {"id2label": dict(enumerate(classes)), "label2id": {name: i for i, name in enumerate(classes)}}
        contents |= write_preprocessing(preprocessor)
    elif preprocessor is not None:
        settings["bos_token_id"] = start_token(preprocessor)
        contents |= write_tokenizer(preprocessor, equivalent.seq_len)

    with _draft_of(folder.resolve()) as draft:
        for name, content in contents.items():
            (draft / name).write_text(json.dumps(content, indent=2), encoding="utf-8")
        table = tensors(equivalent, {name: array.shape for name, array in arrays.items()})
        save_file(
            {name: tensor.join(arrays) for name, tensor in table.items()}, draft / "model.safetensors", {"format": "pt"}
        )
        shutil.copymode(draft / "config.json", draft / "model.safetensors")  # It is written for its owner alone.


@contextmanager
def _draft_of(folder: Path) -> Iterator[Path]:
    """Where to write. An empty `folder` is filled and not replaced: it may be mounted, or someone's working folder."""
    home = folder if folder.exists() else folder.parent
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home, prefix=f".{folder.name}-") as scratch:
        (draft := Path(scratch, "model")).mkdir()
        yield draft
        if home != folder:
            draft.rename(folder)
            return
        for file in sorted(draft.iterdir(), key=lambda file: file.name == "config.json"):  # Nothing loads without it.
            file.rename(folder / file.name)


def _equivalent(config: GPTConfig | ViTConfig) -> tuple[dict[str, Any], GPTConfig | ViTConfig]:
    """Their nearest settings, and the config that those mean. A setting that does not survive the trip is refused."""
    family, config = family_of(config), _explicit(config)
    settings = family.write(config)
    equivalent = _explicit(family.read(settings))
    pairs = {
        field.name: (getattr(config, field.name), getattr(equivalent, field.name))
        for field in dataclasses.fields(config)
    }
    if lost := [
        f"{name}={ours!r} (it has {theirs!r})"
        for name, (ours, theirs) in pairs.items()
        if ours != theirs and name not in _FREE
    ]:
        raise ValueError(
            f"transformers' nearest model, {settings['model_type']}, has no equivalent of {', '.join(lost)}."
        )
    return settings, equivalent


def _explicit(config: GPTConfig | ViTConfig) -> GPTConfig | ViTConfig:
    eps = init_norm(config.norm, 1, config.norm_eps).eps
    return dataclasses.replace(config, norm_eps=eps, num_kv_heads=config.num_kv_heads or config.num_heads)


def _arrays(model: Model, equivalent: GPTConfig | ViTConfig, model_type: str) -> dict[str, np.ndarray]:
    """The arrays of the equivalent model: zeros for the biases that ours lacks, and RoPE's pairs in halves."""
    arrays = {name: np.asarray(variable.get_value()) for name, variable in named_variables(model).items()}
    wanted, dtype = named_variables(abstract_model(equivalent)), next(iter(arrays.values())).dtype
    if lost := sorted(arrays.keys() - wanted.keys()):
        setting = "head_bias" if lost == ["head.bias"] else "bias"
        raise ValueError(f"transformers' nearest model, {model_type}, has no equivalent of {setting}=True ({lost[0]}).")
    arrays |= {name: np.zeros(wanted[name].shape, dtype) for name in wanted.keys() - arrays.keys()}
    if isinstance(config := model.config, GPTConfig) and config.rope == "interleaved":
        for name, array in arrays.items():
            if ".query." in name or ".key." in name:
                pairs = array.reshape(*array.shape[:-1], -1, config.head_width // 2, 2)
                arrays[name] = pairs.swapaxes(-1, -2).reshape(array.shape)
    return arrays
