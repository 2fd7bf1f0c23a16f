"""The families that nnjax reads and writes."""

from nnjax.models import GPTConfig, ViTConfig
from nnjax.pretrained.family import Family, require
from nnjax.pretrained.files import Files
from nnjax.pretrained.gpt2 import GPT2
from nnjax.pretrained.llama import LLAMA
from nnjax.pretrained.vit import VIT

_FAMILIES = {"gpt2": GPT2, "llama": LLAMA, "mistral": LLAMA, "qwen2": LLAMA, "vit": VIT}


def family_of(config: GPTConfig | ViTConfig) -> Family:
    return VIT if isinstance(config, ViTConfig) else LLAMA if config.positions == "rope" else GPT2


def read_config(files: Files) -> GPTConfig | ViTConfig:
    if files.path("config.json") is None:
        raise FileNotFoundError(f"{files.name} is not a run or a model: it has neither run.json nor config.json.")
    settings = files.json("config.json")
    try:
        require(settings, model_type=tuple(_FAMILIES), quantization_config=(), is_causal=(True,))
        return _FAMILIES[settings["model_type"]].read(settings)
    except KeyError as error:
        raise ValueError(f"config.json of {files.name} lacks {error}.") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"In config.json of {files.name}: {error}") from None
