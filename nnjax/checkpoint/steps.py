"""The checkpoints of a run. Orbax writes the arrays; a checkpoint counts once it has its checksums and its name."""

import json
import logging
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax

from nnjax.checks import check_shape
from nnjax.sharding import on_first_process

_MANIFEST = "manifest.json"
_KEPT = 2  # The one before the latest stands in if that is damaged.


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self._saving: Future[None] | None = None

    def steps(self) -> list[int]:
        """Newest first."""
        return sorted((int(path.name) for path in self.folder.glob("*") if path.name.isdecimal()), reverse=True)

    def ranked(self) -> list[int]:
        """The evaluated steps, lowest validation loss first."""
        losses = {}
        for step in self.steps():
            with suppress(OSError, ValueError, KeyError, TypeError):
                losses[step] = float(self.progress(step)["val_loss"])
        return sorted(losses, key=losses.__getitem__)

    def progress(self, step: int) -> dict[str, Any]:
        return self._manifest(step)["progress"]

    def first_intact(self, steps: list[int]) -> int:
        """Reports each damaged checkpoint that it passes over."""
        problems: list[str] = []
        for step in steps:
            if (damage := self._damage(step)) is None:
                for problem in problems:
                    logging.getLogger(__name__).warning(f"{problem} Using checkpoint {step}.")
                return step
            problems.append(f"Checkpoint {step} of {self.folder.parent} is damaged: {damage}.")
        raise ValueError(" ".join([*problems, "No intact checkpoint is left."]))

    def recover(self) -> None:
        """Clear away interrupted writes, and set damaged checkpoints aside until the newest is intact."""
        self._remove_unfinished()
        if steps := self.steps():
            for step in steps[: steps.index(self.first_intact(steps))]:
                shutil.rmtree(aside := self.folder / f"{step}.damaged", ignore_errors=True)
                (self.folder / str(step)).rename(aside)

    def restore(self, step: int, item: str, like: Any) -> Any:
        """A tree like `like`, whose leaves give the shapes and shardings, whichever devices wrote it."""
        import orbax.checkpoint as ocp  # Slow to import, and most commands need none of it.

        path, wanted = self.folder / str(step) / item, _named(like)
        with ocp.PyTreeCheckpointer() as reader:
            stored = reader.handler.metadata(path).tree if path.exists() else {}
            if missing := sorted(wanted.keys() - stored.keys()):
                raise ValueError(f"{path} lacks {missing[0]}, which the {item} calls for.")
            if extra := sorted(stored.keys() - wanted.keys()):
                raise ValueError(f"The {item} has no place for {extra[0]} of {path}.")
            for name, array in wanted.items():
                if not jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
                    check_shape(f"In {path}, {name}", stored[name].shape, *array.shape)
            arguments = {name: ocp.ArrayRestoreArgs(sharding=array.sharding) for name, array in wanted.items()}
            arrays = reader.restore(path, restore_args=arguments) if wanted else {}
        return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in wanted])

    def save(self, step: int, items: dict[str, Any], progress: dict[str, Any]) -> None:
        """Returns once the arrays are on the host. `wait` raises if writing them fails."""
        import orbax.checkpoint as ocp

        self.wait()
        partial = self.folder / f"{step}.partial"
        arguments = {item: ocp.args.PyTreeSave(named) for item, tree in items.items() if (named := _named(tree))}
        options = ocp.AsyncOptions(timeout_secs=3600, create_directories_asynchronously=False)
        with self._reporting_failure(step):
            on_first_process(lambda: self.folder.mkdir(exist_ok=True))
            writer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(), async_options=options)
            writer.save(partial, args=ocp.args.Composite(**arguments))

        def finish() -> None:
            with self._reporting_failure(step):
                writer.close()
                if jax.process_index() == 0:
                    self._commit(partial, progress)

        background = ThreadPoolExecutor(1)
        self._saving = background.submit(finish)
        background.shutdown(wait=False)

    def wait(self, *, block: bool = True) -> None:
        if self._saving is not None and (block or self._saving.done()):
            saving, self._saving = self._saving, None
            saving.result()

    def _commit(self, partial: Path, progress: dict[str, Any]) -> None:
        files = [path for path in sorted(partial.rglob("*")) if path.is_file()]
        checksums = {path.relative_to(partial).as_posix(): _checksum(path) for path in files}
        (partial / _MANIFEST).write_text(json.dumps({"progress": progress, "crc32": checksums}, indent=2) + "\n")
        for path in *partial.rglob("*"), partial:
            flush(path)
        partial.rename(partial.with_suffix(""))
        flush(self.folder)
        for step in set(self.steps()[_KEPT:]).difference(self.ranked()[:1]):
            (self.folder / str(step)).rename(self.folder / f"{step}.partial")
        self._remove_unfinished()

    def _remove_unfinished(self) -> None:
        for path in self.folder.glob("*.partial*"):
            shutil.rmtree(path, ignore_errors=True)

    @contextmanager
    def _reporting_failure(self, step: int) -> Iterator[None]:
        try:
            yield
        except jax.errors.JaxRuntimeError:
            raise
        except Exception as error:  # Orbax and TensorStore raise many types, plain Exception among them.
            free = shutil.disk_usage(self.folder.parent).free
            code = re.search(r"os_error_code='(\d+)'", str(error))
            cause = os.strerror(int(code[1])) if code else str(error)[:300]
            self._remove_unfinished()
            raise OSError(
                f"Could not save checkpoint {step} in {self.folder}, where {free / 1e6:,.0f} MB were free: "
                f"{cause}. Earlier checkpoints are intact, and the run can resume from them."
            ) from error

    def _manifest(self, step: int) -> dict[str, Any]:
        return json.loads((self.folder / str(step) / _MANIFEST).read_bytes())

    def _damage(self, step: int) -> str | None:
        try:
            self.progress(step)
            checksums = self._manifest(step)["crc32"].items()
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return f"{_MANIFEST} is missing or unreadable"
        for name, checksum in checksums:
            if not (path := self.folder / str(step) / name).is_file() or _checksum(path) != checksum:
                return f"{name} is missing or altered"
        return None


def flush(path: Path) -> None:
    """Make a file or a folder outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _named(tree: Any) -> dict[str, Any]:
    """Every array, by a name such as "blocks.0.attention.query.kernel"."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
