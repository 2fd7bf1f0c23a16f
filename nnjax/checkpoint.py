"""A run's folder, in the format that docs/runs.md states."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx

from nnjax.checks import check_shape
from nnjax.data.images import Preprocessing
from nnjax.data.tokenizer import Tokenizer, tokenizer_from_dict
from nnjax.models import CONFIGS, Model, ModelConfig, build_model

FORMAT = 1
Preprocessor = Tokenizer | Preprocessing


@dataclasses.dataclass(frozen=True)
class Run:
    folder: Path

    def check_unused(self) -> None:
        if self.folder.exists() and (not self.folder.is_dir() or any(self.folder.iterdir())):
            raise FileExistsError(f"{self.folder} already exists, and is never overwritten. Choose another --out.")

    def create(self, config: ModelConfig, preprocessor: Preprocessor, recipe: str) -> None:
        """Claim the folder, and describe the model and its inputs. `recipe` is the YAML that repeats the run."""
        self.check_unused()
        self.folder.mkdir(parents=True, exist_ok=True)
        description = {"format": FORMAT, "model": {"kind": config.kind, **dataclasses.asdict(config)}}
        if isinstance(preprocessor, Tokenizer):
            description["tokenizer"] = preprocessor.to_dict()
        else:
            description["preprocessing"] = dataclasses.asdict(preprocessor)
        with (self.folder / "run.json").open("x", encoding="utf-8") as file:  # Of two processes, one fails here.
            print(json.dumps(description, indent=2), file=file)
        (self.folder / "config.yaml").write_text(recipe, encoding="utf-8")

    def log(self, metrics: dict[str, float]) -> None:
        with (self.folder / "metrics.jsonl").open("a", encoding="utf-8") as file:
            print(json.dumps(metrics), file=file)

    def save(self, model: Model, step: int) -> None:
        """Write a checkpoint. The one before it is removed once this one is whole."""
        arrays = {name: variable.get_value() for name, variable in _variables(model).items()}
        options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=False)
        with ocp.CheckpointManager(self._checkpoints, options=options) as checkpoints:
            checkpoints.save(step, args=ocp.args.Composite(model=ocp.args.StandardSave(arrays)))

    def load(self) -> tuple[Model, Preprocessor]:
        """The model of the latest checkpoint, and what prepares its inputs."""
        config, preprocessor = self._description()
        model = nnx.eval_shape(lambda: build_model(config))
        variables, arrays = _variables(model), self._latest_arrays()
        if missing := sorted(variables.keys() - arrays.keys()):
            raise ValueError(f"The checkpoint of {self.folder} lacks {missing[0]}, which run.json calls for.")
        if extra := sorted(arrays.keys() - variables.keys()):
            raise ValueError(f"The model in {self.folder / 'run.json'} has no place for {extra[0]} of its checkpoint.")
        for name, variable in variables.items():
            check_shape(f"In {self.folder}, {name}", arrays[name].shape, *variable.shape)
            variable.set_value(jax.device_put(arrays.pop(name)))
        return model, preprocessor

    def _latest_arrays(self) -> dict[str, np.ndarray]:
        """Read to the host, so that the devices that wrote the checkpoint do not matter."""
        options, handlers = ocp.CheckpointManagerOptions(create=False), {"model": ocp.PyTreeCheckpointHandler()}
        with ocp.CheckpointManager(self._checkpoints, options=options, item_handlers=handlers) as checkpoints:
            if (step := checkpoints.latest_step()) is None:
                raise ValueError(f"{self.folder} has no checkpoint: its training stopped before the first evaluation.")
            try:
                on_host = dict.fromkeys(checkpoints.item_metadata(step)["model"].tree, ocp.RestoreArgs(np.ndarray))
                wanted = ocp.args.Composite(model=ocp.args.PyTreeRestore(restore_args=on_host))
                return checkpoints.restore(step, args=wanted)["model"]
            except Exception as error:  # Orbax and TensorStore raise many types, plain Exception among them.
                raise ValueError(f"Checkpoint {step} of {self.folder} is damaged: {str(error)[:200]}") from error

    def _description(self) -> tuple[ModelConfig, Preprocessor]:
        path = self.folder / "run.json"
        if not path.is_file():
            raise FileNotFoundError(f"{self.folder} is not a run: {path} does not exist.")
        try:
            stored = json.loads(path.read_text(encoding="utf-8"))
            if stored["format"] <= FORMAT:
                config = CONFIGS[stored["model"].pop("kind")](**stored["model"])
                if "tokenizer" in stored:
                    return config, tokenizer_from_dict(stored["tokenizer"])
                return config, Preprocessing(**{key: tuple(value) for key, value in stored["preprocessing"].items()})
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged, or from a later nnjax ({error!r}).") from None
        raise ValueError(f"{path} has format {stored['format']}, but this nnjax reads up to {FORMAT}. Upgrade nnjax.")

    @property
    def _checkpoints(self) -> Path:
        return (self.folder / "checkpoints").resolve()


def _variables(model: Model) -> dict[str, nnx.Variable]:
    """Every array of the model, by a name such as "blocks.0.attention.query.kernel"."""
    return {".".join(map(str, path)): node for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Variable)}
