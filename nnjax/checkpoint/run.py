"""The folder: its description, its lock, and the model in it."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
from filelock import BaseFileLock, FileLock, Timeout

from nnjax.checkpoint.steps import Checkpoints, flush
from nnjax.data.images import Preprocessing
from nnjax.data.tokenizer import Tokenizer, tokenizer_from_dict
from nnjax.metrics import METRICS_FILE, Metrics, append_metrics, rewind_metrics
from nnjax.models import CONFIGS, Model, ModelConfig, abstract_model
from nnjax.models.common import named_variables
from nnjax.sharding import Layout, on_first_process

FORMAT = 1
Preprocessor = Tokenizer | Preprocessing

_LOCK, _UNFINISHED = ".lock", ".partial"


@dataclasses.dataclass(frozen=True)
class Run:
    folder: Path

    @cached_property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.folder / "checkpoints")

    @property
    def metrics(self) -> Path:
        return self.folder / METRICS_FILE

    def exists(self) -> bool:
        """False for a new or empty folder. Raises for one that holds something else."""
        if "run.json" in (names := {path.name for path in self.folder.glob("*")}):
            return True
        if self.folder.is_file() or names - {_LOCK, _UNFINISHED}:
            raise FileExistsError(f"{self.folder} already exists, is no run, and is never overwritten. Choose another.")
        return False

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer. The system frees the lock however the process ends, and one `Run` may nest it."""
        self.exists()
        with ExitStack() as held:

            def acquire() -> None:
                try:
                    held.enter_context(self._lock.acquire(blocking=False))
                except Timeout:
                    raise OSError(f"Another process is writing {self.folder}. Stop it, or choose another.") from None

            on_first_process(acquire)
            yield

    def create(self, **description: Any) -> None:
        self.write("run.json", json.dumps({"format": FORMAT, **description}, indent=2) + "\n")

    def write(self, name: str, text: str) -> None:
        """The file appears whole or not at all."""
        (unfinished := self.folder / _UNFINISHED).write_text(text, encoding="utf-8")
        flush(unfinished)
        unfinished.replace(self.folder / name)

    def recover(self) -> None:
        """Go back to the newest intact checkpoint, or to the start if there has been none."""
        self.checkpoints.recover()
        rewind_metrics(self.metrics, max(self.checkpoints.steps(), default=0))

    def log(self, metrics: Metrics) -> None:
        """Also raises if a save has failed in the background."""
        self.checkpoints.wait(block=False)
        if jax.process_index() == 0:
            append_metrics(self.metrics, metrics)

    def flush_metrics(self) -> None:
        if self.metrics.exists():
            flush(self.metrics)

    def stored(self) -> dict[str, Any]:
        """The content of run.json."""
        path = self.folder / "run.json"
        if not path.is_file():
            raise FileNotFoundError(f"{self.folder} is not a run: {path} does not exist.")
        with self._reading():
            if (stored := json.loads(path.read_bytes()))["format"] <= FORMAT:
                return stored
        raise ValueError(f"{path} has format {stored['format']}, but this nnjax reads up to {FORMAT}. Upgrade nnjax.")

    def description(self) -> tuple[ModelConfig, Preprocessor]:
        if "model" not in (stored := self.stored()):
            raise ValueError(f"{self.folder} holds a model of your own. Restore it by passing the folder to `fit`.")
        with self._reading():
            config = CONFIGS[stored["model"].pop("kind")](**stored["model"])
            if "tokenizer" in stored:
                return config, tokenizer_from_dict(stored["tokenizer"])
            return config, Preprocessing(**stored["preprocessing"])

    def load(self, *, best: bool = False) -> tuple[Model, Preprocessor]:
        """The model of the latest checkpoint, or that of the lowest validation loss, and what prepares its inputs."""
        config, preprocessor = self.description()
        if not (steps := self.checkpoints.ranked() if best else self.checkpoints.steps()):
            raise ValueError(f"{self.folder} has no checkpoint: its training stopped before the first evaluation.")
        model, layout = abstract_model(config), Layout(jax.local_devices()[:1])
        variables = named_variables(model)
        like = layout.abstract({name: variable.get_value() for name, variable in variables.items()})
        for name, array in self.checkpoints.restore(self.checkpoints.first_intact(steps), "model", like).items():
            variables[name].set_value(array)
        return model, preprocessor

    @cached_property
    def _lock(self) -> BaseFileLock:
        return FileLock(self.folder / _LOCK)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{self.folder / 'run.json'} is damaged, or from a later nnjax ({error!r}).") from None


def describe(config: ModelConfig, preprocessor: Preprocessor) -> dict[str, Any]:
    """The keys of run.json that `Run.description` reads."""
    model = {"kind": config.kind, **dataclasses.asdict(config)}
    if isinstance(preprocessor, Preprocessing):
        return {"model": model, "preprocessing": dataclasses.asdict(preprocessor)}
    return {"model": model, "tokenizer": preprocessor.to_dict()}
