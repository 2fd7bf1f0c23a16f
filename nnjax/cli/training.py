"""`nnjax train`: check everything, say what will run, then train."""

import re
import shlex
import time
from functools import partial
from pathlib import Path

import jax
import psutil
from flax import nnx

from nnjax import ops, optim
from nnjax.checkpoint import Preprocessor, Run
from nnjax.cli.display import console, printable, track_reading, training_progress
from nnjax.config import Recipe, load_recipe
from nnjax.data.images import ImageData
from nnjax.data.text import TextData
from nnjax.models import GPTConfig, MLPConfig, Model, ModelConfig, build_model
from nnjax.models.costs import costs, total
from nnjax.training import Metrics, classification, fit, next_token


def run_training(source: str, overrides: list[str], out: Path | None) -> None:
    recipe = load_recipe(source, overrides)
    run = Run(out or Path("runs", f"{Path(source).stem}-{time.strftime('%Y%m%d-%H%M%S')}"))
    run.check_unused()
    _check_memory(recipe.model_config(), recipe.train.batch_size)
    data = recipe.load_data(track_reading)
    config, train = recipe.model_config(data.num_outputs), recipe.train
    preprocessor: Preprocessor
    if isinstance(data, TextData):
        preprocessor, per_example, unit = data.tokenizer, data.seq_len, "tokens"
        objective = next_token(train.label_smoothing)
    else:
        preprocessor, per_example, unit = data.preprocessing, 1, "images"
        objective = classification(data.preprocessing.normalize, train.label_smoothing)
    run.create(config, preprocessor, recipe.to_yaml(config))

    model = build_model(config, train.seed)
    for heading, text in _summary(recipe, model, data):
        console().print(f"{heading:<11}{text}")
    with training_progress(train.steps, train.batch_size * per_example, unit) as show:

        def report(metrics: Metrics) -> None:
            run.log(metrics)
            if "val_loss" in metrics:
                run.save(model, int(metrics["step"]))
            show(metrics)

        fit(
            model,
            recipe.optimizer.build(train.steps),
            objective,
            partial(data.training_batch, train.batch_size, train.seed),
            steps=train.steps,
            validation=partial(data.validation_batches, train.batch_size),
            eval_every=train.eval_every,
            log_every=train.log_every,
            seed=train.seed,
            report=report,
        )
    usage = "generate {} PROMPT" if isinstance(data, TextData) else "classify {} IMAGE"
    console().print(printable(f"Saved. Try: nnjax {usage.format(shlex.quote(str(run.folder)))}"))


def _check_memory(config: ModelConfig, batch_size: int) -> None:
    """Refuse sizes for which even the weights, their gradients and the products' outputs exceed the device."""
    device = jax.local_devices()[0]
    available = (device.memory_stats() or {}).get("bytes_limit") or psutil.virtual_memory().total
    parameters = total(costs(config)).parameters
    if isinstance(config, MLPConfig):
        activations = sum(config.widths)
    else:
        activations = config.seq_len * config.num_layers * (4 * config.d_model + config.d_ff)
    needed = 8 * parameters + batch_size * activations * config.compute_dtype().itemsize
    if needed > available:
        raise MemoryError(
            f"{parameters:,} parameters with train.batch_size={batch_size} need over {needed // 2**30:,} GiB, but the "
            f"{device.platform.upper()} has {available // 2**30:,} GiB. Choose a smaller model or batch."
        )


def _summary(recipe: Recipe, model: Model, data: TextData | ImageData) -> list[tuple[str, str]]:
    config, device = model.config, jax.local_devices()[0]
    dtype = config.compute_dtype()
    lines = [
        ("device", f"{device.device_kind}, computing in {dtype}"),
        ("data", str(data)),
        ("model", f"{type(model).__name__} with {total(costs(config)).parameters:,} parameters"),
    ]
    if not isinstance(config, MLPConfig):
        q, k = (
            jax.ShapeDtypeStruct((recipe.train.batch_size, config.seq_len, heads, config.head_width), dtype)
            for heads in (config.num_heads, config.num_kv_heads or config.num_heads)
        )
        slopes = ops.alibi_slopes(config.num_heads) if config.positions == "alibi" else None
        backend = ops.attention_backend(q, k, k, causal=isinstance(config, GPTConfig), alibi_slopes=slopes)
        lines.append(("attention", backend))
    groups = optim.parameter_groups(nnx.state(model, nnx.Param), recipe.optimizer.name)
    return lines + [(rule, _abbreviate(names)) for rule, names in groups.items()]


def _abbreviate(names: list[str]) -> str:
    """Parameter names with one line for those that repeat in every block."""
    return ", ".join(dict.fromkeys(re.sub(r"/\d+/", "/*/", name) for name in names)) or "nothing"
