"""Recipes: YAML files with dotted overrides, checked before anything runs."""

import dataclasses
import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

import pydantic
import yaml

from nnjax.checkpoint import Preprocessor, Run
from nnjax.checks import check_choice
from nnjax.data.config import DataConfig
from nnjax.data.images import ImageData, Preprocessing
from nnjax.data.progress import Track, untracked
from nnjax.data.text import TextData, read_text
from nnjax.data.text.cache import digest_of
from nnjax.data.tokenizer import SubwordTokenizer, Tokenizer
from nnjax.models import CONFIGS, GPTConfig, ModelConfig
from nnjax.training.loop import TrainConfig
from nnjax.training.optimizer import OptimizerConfig, foreign_options

_PACKAGE = Path(__file__).parent
RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "configs"
"""The shipped recipes: inside an installed package, or beside it in a checkout."""

_MAY_CHANGE = {
    "model": {"remat"},
    "data": {"path", "dataset", "validation_path"},  # The fingerprint tells whether the data is the same.
    "train": {"accumulate", "fsdp", "log_every", "eval_every", "save_every", "tensorboard"},
}
"""The settings in which a recipe may differ from the run that it resumes."""

_HASHED_ONLY_IF_SET = {"model.qk_norm", "model.fp8"}
"""A new setting belongs here, or the default folder of every stored run would change its name."""


class Base(NamedTuple):
    """The model that `model.pretrained` names."""

    source: str
    preprocessor: Preprocessor


@dataclasses.dataclass(frozen=True)
class Recipe:
    model: dict[str, Any]
    """The settings of `model_config`, which may still lack the size that the data decides."""
    data: DataConfig
    optimizer: OptimizerConfig
    train: TrainConfig
    base: Base | None = None

    @property
    def outputs_key(self) -> str:
        return "vocab_size" if self.model["kind"] == "gpt" else "num_classes"

    def model_config(self, num_outputs: int = 1) -> ModelConfig:
        """The model for data with this many characters or classes. The recipe may ask for more, but not for fewer."""
        settings = dict(self.model)
        config_type = CONFIGS[settings.pop("kind")]
        if settings.get(self.outputs_key) is None:
            settings[self.outputs_key] = num_outputs
        config = _validate("model", config_type, settings)
        inherited = self.base is not None and isinstance(config, GPTConfig)  # `load_data` checks the ids in use.
        if (stated := getattr(config, self.outputs_key)) < num_outputs and not inherited:
            raise ValueError(
                f"model.{self.outputs_key} is {stated}, but the data needs {num_outputs}. Leave it out to fit the data."
            )
        return config

    def load_data(self, track: Track = untracked, stored: Preprocessor | None = None) -> TextData | ImageData:
        """A run that resumes gives its `stored` preprocessor, so that no tokenizer is trained or fetched again."""
        config, given = self.model_config(), self.base.preprocessor if self.base and stored is None else stored
        if not isinstance(config, GPTConfig):
            return ImageData.load(
                self.data, config.image_shape, track, given if isinstance(given, Preprocessing) else None
            )
        if self.base is None and not isinstance(given, SubwordTokenizer):  # Other data may have other characters.
            given = None if (name := self.data.pretrained_tokenizer) is None else _pretrained_tokenizer(name)
        data = TextData.load(self.data, config.seq_len, track, given if isinstance(given, Tokenizer) else None)
        if self.base is not None:
            data.check_ids(config.vocab_size)
        return data

    @property
    def settings(self) -> dict[str, dict[str, Any]]:
        """All but the model's."""
        return {section: dataclasses.asdict(getattr(self, section)) for section in ("data", "optimizer", "train")}

    @property
    def digest(self) -> str:
        """The same for recipes that name the same data and resume the same run."""
        binding = self._binding(self.model_config())
        hashed = {key: value for key, value in binding.items() if value or key not in _HASHED_ONLY_IF_SET}
        return digest_of([hashed, dataclasses.asdict(self.data)])

    def check_fits(self, run: Run, data: TextData | ImageData | None = None) -> None:
        """Raise unless this recipe continues `run`. Without `data`, the run is trusted for what the data decides."""
        stored, (model, _) = run.stored(), run.description()
        if not self.settings.keys() <= stored.keys():
            raise FileExistsError(
                f"{run.folder} already exists, and holds no settings to resume. Choose another --out."
            )
        if data is not None and data.fingerprint != stored.get("data_fingerprint"):
            raise FileExistsError(f"{run.folder} already exists, and was trained on other data. Choose another --out.")
        outputs = getattr(model, self.outputs_key, 1) if data is None else data.num_outputs
        stated = self.model.get(self.outputs_key) is not None
        ours = self._binding(self.model_config(1 if stated else outputs))
        theirs = _recipe({"kind": model.kind}, stored)._binding(model)
        theirs["model.pretrained"] = stored.get("pretrained")
        if changed := [key for key in ours if key in theirs and ours[key] != theirs[key]]:
            lines = [f"  {key}: {theirs[key]} in the run, {ours[key]} now" for key in changed]
            heading = f"{run.folder} already exists, with other settings. Give its own to resume it, or another --out."
            raise FileExistsError("\n".join([heading, *lines]))

    def _binding(self, model: ModelConfig) -> dict[str, Any]:
        return {
            f"{section}.{key}": value
            for section, settings in self._sections(model).items()
            for key, value in settings.items()
            if key not in _MAY_CHANGE.get(section, ())
        }

    def _sections(self, model: ModelConfig) -> dict[str, dict[str, Any]]:
        source = self.base and self.base.source
        return {"model": {"kind": model.kind, "pretrained": source, **dataclasses.asdict(model)}, **self.settings}

    def to_yaml(self, model: ModelConfig) -> str:
        """Every setting, defaults included."""
        return yaml.safe_dump(self._sections(model), sort_keys=False, allow_unicode=True)


def load_recipe(source: str, overrides: Sequence[str] = ()) -> Recipe:
    """Read a YAML file or a shipped recipe by name, and apply overrides such as "train.steps=100"."""
    sections = _read_sections(_locate(source))
    changes = dict(map(_parse_override, overrides))
    if ("optimizer", "name") in changes:  # The file's options were meant for the file's optimizer.
        for option in foreign_options(str(changes["optimizer", "name"])):
            sections.get("optimizer", {}).pop(option, None)
    for (section, name), value in changes.items():
        sections.setdefault(section, {})[name] = value
    names = ["model", "data", "optimizer", "train"]
    if unknown := [section for section in sections if section not in names]:
        raise ValueError(f"There is no section {unknown[0]!r}. {_suggest(unknown[0], names)}")
    model, base = sections.get("model", {}), None
    if (pretrained := model.pop("pretrained", None)) is not None:
        from nnjax.loading import describe

        if sections.get("data", {}).get("tokenizer") is not None:
            raise ValueError("model.pretrained brings its own tokenizer. Leave out data.tokenizer.")
        try:
            config, preprocessor = describe(str(pretrained))
        except OSError as error:
            raise type(error)(f"model.pretrained cannot be opened: {error}") from None
        inherited = {key: value for key, value in dataclasses.asdict(config).items() if key != "num_classes"}
        model, base = {"kind": config.kind, **inherited, **model}, Base(str(pretrained), preprocessor)
    model = {"kind": "gpt", **model}
    check_choice("model.kind", model["kind"], list(CONFIGS))
    recipe = _recipe(model, sections, base)
    recipe.model_config()
    return recipe


def _recipe(model: dict[str, Any], sections: dict[str, Any], base: Base | None = None) -> Recipe:
    return Recipe(
        model,
        _validate("data", DataConfig, sections.get("data", {})),
        _validate("optimizer", OptimizerConfig, sections.get("optimizer", {})),
        _validate("train", TrainConfig, sections.get("train", {})),
        base,
    )


def _pretrained_tokenizer(name: str) -> Tokenizer:
    from nnjax.loading import load_tokenizer

    try:
        return load_tokenizer(name)
    except (ValueError, OSError) as error:
        raise ValueError(f"data.tokenizer is not characters, bytes or bpe, and cannot be loaded: {error}") from error


def _parse_override(override: str) -> tuple[tuple[str, str], Any]:
    key, equals, value = override.partition("=")
    section, _, name = key.partition(".")
    if not equals or not name:
        raise ValueError(f"{override!r} is no override. Write section.key=value, as in train.steps=100.")
    # Other values stay text until their setting's type is known, so that a path such as 2024 is no number.
    is_yaml = value == "null" or (value.startswith("[") and value.endswith("]"))
    return (section, name), _parse(value, key) if is_yaml else value


def _locate(source: str) -> Path:
    shipped = {path.stem: path for path in sorted(RECIPES.glob("*.yaml"))}
    if (path := Path(source).expanduser()).is_file():
        return path
    if source in shipped:
        return shipped[source]
    raise FileNotFoundError(f"{source!r} is neither a file nor a recipe. The recipes are {', '.join(shipped)}.")


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would drop the first, and leaves numbers and dates to a setting's type.

    PyYAML would read 010 as 8, 1:30 as 90, and a folder called 2024 as no path.
    """

    yaml_constructors = yaml.SafeLoader.yaml_constructors | {
        f"tag:yaml.org,2002:{kind}": yaml.SafeLoader.construct_yaml_str for kind in ("int", "float", "timestamp")
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def _parse(text: str, source: object) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"{source} is not valid YAML at line {line}: {error.problem}.") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{source} is not valid YAML: {error}") from None


def _read_sections(path: Path) -> dict[str, dict[str, Any]]:
    sections = _parse(read_text(path), path)
    if not isinstance(sections, dict) or not all(isinstance(keys, dict | None) for keys in sections.values()):
        raise ValueError(f"{path} must have the sections model, data, optimizer and train, with keys indented below.")
    return {section: keys or {} for section, keys in sections.items()}


def _validate[T](section: str, config_type: type[T], settings: dict[str, Any]) -> T:
    rules = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)
    for field in dataclasses.fields(config_type):  # type: ignore[arg-type]
        if isinstance(settings.get(field.name), bool) and bool not in (field.type, *get_args(field.type)):
            raise ValueError(f"{section}.{field.name} reads as {settings[field.name]}, but it is no switch.")
    try:
        return pydantic.TypeAdapter(list[config_type], config=rules).validate_python([settings])[0]  # type: ignore[valid-type]
    except pydantic.ValidationError as error:
        # A misspelt key also leaves its setting missing: name the misspelling.
        problem = min(error.errors(), key=lambda problem: problem["type"] != "unexpected_keyword_argument")
    if problem["type"] == "value_error":
        raise ValueError(f"In {section}: {problem['ctx']['error']}")
    key = f"{section}.{problem['loc'][1]}"
    if problem["type"] == "unexpected_keyword_argument":
        keys = [f"{section}.{field.name}" for field in dataclasses.fields(config_type)]  # type: ignore[arg-type]
        raise ValueError(f"There is no setting {key}. {_suggest(key, keys)}")
    if problem["type"] == "missing" and len(problem["loc"]) == 2:
        raise ValueError(f"{key} is missing. Add it to the recipe.")
    raise ValueError(f"{key} is {problem['input']!r}. {problem['msg']}.")


def _suggest(name: object, names: list[str]) -> str:
    close = difflib.get_close_matches(str(name), names, n=1, cutoff=0.8)
    return f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(names)}."
