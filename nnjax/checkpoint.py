"""A run's folder, in the format that docs/runs.md states."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from flax import nnx

from nnjax.data.images import Preprocessing
from nnjax.data.tokenizer import CharTokenizer
from nnjax.models import CONFIGS, Model, ModelConfig, build_model

FORMAT = 1
Preprocessor = CharTokenizer | Preprocessing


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
        if isinstance(preprocessor, CharTokenizer):
            description["tokenizer"] = {"kind": preprocessor.kind, **dataclasses.asdict(preprocessor)}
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
        with self._checkpoints(max_to_keep=1) as checkpoints:
            arrays = {name: variable.get_value() for name, variable in _variables(model).items()}
            checkpoints.save(step, args=ocp.args.Composite(model=ocp.args.StandardSave(arrays)))

    def load(self) -> tuple[Model, Preprocessor]:
        """The model of the latest checkpoint, on the default device, and what prepares its inputs."""
        config, preprocessor = self._description()
        model = nnx.eval_shape(lambda: build_model(config))
        variables = _variables(model)
        device = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        wanted = {name: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=device) for name, v in variables.items()}
        with self._checkpoints(create=False) as checkpoints:
            if (step := checkpoints.latest_step()) is None:
                raise ValueError(f"{self.folder} has no checkpoint: its training stopped before the first evaluation.")
            try:
                arrays = checkpoints.restore(step, args=ocp.args.Composite(model=ocp.args.StandardRestore(wanted)))
            except Exception as error:  # Orbax and TensorStore raise many types, plain Exception among them.
                cause = " ".join(str(error).split())[:400]
                raise ValueError(
                    f"Checkpoint {step} of {self.folder} is damaged or does not fit run.json: {cause}"
                ) from error
        for name, variable in variables.items():
            variable.set_value(arrays["model"][name])
        return model, preprocessor

    def _description(self) -> tuple[ModelConfig, Preprocessor]:
        path = self.folder / "run.json"
        if not path.is_file():
            raise FileNotFoundError(f"{self.folder} is not a run: {path} does not exist.")
        try:
            stored = json.loads(path.read_text(encoding="utf-8"))
            if stored["format"] <= FORMAT:
                config = CONFIGS[stored["model"].pop("kind")](**stored["model"])
                if "tokenizer" in stored:
                    return config, CharTokenizer(stored["tokenizer"]["characters"])
                return config, Preprocessing(**{key: tuple(value) for key, value in stored["preprocessing"].items()})
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged, or from a later nnjax ({error!r}).") from None
        raise ValueError(f"{path} has format {stored['format']}, but this nnjax reads up to {FORMAT}. Upgrade nnjax.")

    def _checkpoints(self, **options: Any) -> ocp.CheckpointManager:
        settings = ocp.CheckpointManagerOptions(enable_async_checkpointing=False, **options)
        return ocp.CheckpointManager((self.folder / "checkpoints").resolve(), options=settings)


def _variables(model: Model) -> dict[str, nnx.Variable]:
    """Every array of the model, by a name such as "blocks.0.attention.query.kernel"."""
    return {".".join(map(str, path)): node for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Variable)}
