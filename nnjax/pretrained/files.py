"""A model's files, in a folder or on the Hugging Face hub."""

import glob
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_SETTINGS = [
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
]


@dataclass(frozen=True)
class Files:
    """Weights are downloaded only when they are asked for, so that a refused model costs little."""

    name: str
    folder: Path
    on_hub: bool

    @classmethod
    def open(cls, source: str | Path) -> Self:
        """A folder that exists comes before a model of the same name on the hub, and a `Path` is never looked up."""
        folder = Path(source).expanduser()
        if source and folder.is_dir():
            return cls(str(source), folder, on_hub=False)
        if source and folder.exists():
            raise ValueError(f"{source} is a file. Give the folder of a run or a model.")
        if isinstance(source, Path) or not _HUB_NAME.fullmatch(source):
            raise FileNotFoundError(f"There is no folder {str(source)!r}.")
        return cls(source, _download(source), on_hub=True)

    def path(self, name: str) -> Path | None:
        if Path(name).name != name:
            raise ValueError(f"{self.name} refers to {name!r}, which is outside its folder.")
        path = self.folder / name
        if self.on_hub and name not in _SETTINGS and not path.is_file():
            # The hub's cache names each folder after its commit, which keeps all files to one version.
            _download(self.name, name, commit=self.folder.name)
        return path if path.is_file() else None

    def text(self, name: str) -> str | None:
        try:
            return None if (path := self.path(name)) is None else path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise ValueError(f"{name} of {self.name} is not UTF-8 text. Save it as UTF-8.") from None

    def json(self, name: str) -> dict[str, Any]:
        """The file's object, which is empty if there is no such file."""
        try:
            content = {} if (text := self.text(name)) is None else json.loads(text)
        except json.JSONDecodeError as error:
            raise ValueError(f"{name} of {self.name} is not valid JSON: {error}.") from None
        if not isinstance(content, dict):
            raise ValueError(f"{name} of {self.name} must hold a JSON object.")
        return content


def _download(model: str, *names: str, commit: str | None = None) -> Path:
    """The cache's folder, with the model's settings and `names`. It knows offline too which files the model lacks."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    large = any(name.endswith(".safetensors") for name in names)
    with _explained(model), nullcontext() if large else disable_progress_bars():
        return Path(snapshot_download(model, revision=commit, allow_patterns=[*_SETTINGS, *map(glob.escape, names)]))


@contextmanager
def _explained(model: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise PermissionError(f"{model} is gated. Accept its terms on the hub, then run `hf auth login`.") from None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HTTPError) as error:
        if (status := _status(error)) in (401, 403, 404):
            raise FileNotFoundError(
                f"{model!r} is neither a folder nor a model that the hub offers (HTTP {status}). Check its name, or "
                "run `hf auth login` if it is private."
            ) from None
        raise ConnectionError(
            f"{model!r} is no folder, and could not be downloaded from the hub ({error.__cause__ or error}). "
            "Check the name and the network."
        ) from None


def _status(error: BaseException) -> int | None:
    """The HTTP status behind an error of the hub's client, if the hub answered."""
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return None if response is None else response.status_code
