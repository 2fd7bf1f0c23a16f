"""`nnjax train`: check everything, say what will run, then train or resume."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import jax
import psutil

from nnjax import sharding
from nnjax.checkpoint import Run, describe
from nnjax.cli.display import console, plain_messages, printable, track_reading, training_progress
from nnjax.cli.peaks import peak_flops
from nnjax.cli.summary import summary
from nnjax.config import Recipe, load_recipe
from nnjax.data.images import ImageData
from nnjax.data.text import TextData
from nnjax.metrics import Metrics
from nnjax.models import MLPConfig, Model, abstract_model, build_model
from nnjax.models.costs import costs, total
from nnjax.training import classification, fit, next_token
from nnjax.training.guards import MEMORY_ADVICE, advising_on_memory


@plain_messages()
def run_training(source: str, overrides: list[str], out: Path | None) -> None:
    sharding.join_hosts()
    recipe = load_recipe(source, overrides)
    run = Run(out.expanduser() if out else Path("runs", f"{Path(source).stem}-{recipe.digest[:8]}"))
    if run.exists():
        with run.locked():
            recipe.check_fits(run)
    if recipe.train.tensorboard and not find_spec("tensorboardX"):
        raise ValueError("train.tensorboard needs a package that is missing: pip install tensorboardX")
    layout = sharding.Layout.for_rows(recipe.train.batch_size // recipe.train.accumulate, fsdp=recipe.train.fsdp)
    _check_memory(recipe, layout)
    data = recipe.load_data(track_reading, run.description()[1] if run.exists() else None)
    model = _initial_model(recipe, data, run, layout)

    with run.locked():
        sharding.on_first_process(partial(_claim, run, recipe, data))
        console().print(summary(recipe, model, data, layout))
        try:
            _train(recipe, model, data, run, layout)
        except (KeyboardInterrupt, SystemExit):
            saved = max(run.checkpoints.steps(), default=0)
            console().print(printable(f"Stopped. The same command resumes {run.folder} after step {saved}."))
            raise
    usage = "generate {} PROMPT" if isinstance(data, TextData) else "classify {} IMAGE"
    console().print(printable(f"Saved. Try: nnjax {usage.format(shlex.quote(str(run.folder)))}"))


def _claim(run: Run, recipe: Recipe, data: TextData | ImageData) -> None:
    config = recipe.model_config(data.num_outputs)
    if run.exists():
        recipe.check_fits(run, data)
    else:
        origin = {"pretrained": recipe.base and recipe.base.source, "data_fingerprint": data.fingerprint}
        run.create(**recipe.settings, **origin, **describe(config, data.preprocessor))
    if not (run.folder / "config.yaml").exists():
        run.write("config.yaml", recipe.to_yaml(config))


@advising_on_memory()
def _initial_model(recipe: Recipe, data: TextData | ImageData, run: Run, layout: sharding.Layout) -> Model:
    config, seed = recipe.model_config(data.num_outputs), recipe.train.seed
    if run.checkpoints.steps():
        return abstract_model(config)
    if recipe.base is not None:
        from nnjax.finetuning import start_from

        return layout.place(start_from(recipe.base.source, config, data.preprocessor, seed))
    return layout.create(partial(build_model, config, seed))


def _train(recipe: Recipe, model: Model, data: TextData | ImageData, run: Run, layout: sharding.Layout) -> None:
    train = recipe.train
    if isinstance(data, TextData):
        objective, per_example, unit = next_token(train.label_smoothing), data.seq_len, "tokens"
    else:
        objective, per_example, unit = classification(data.preprocessing.normalize, train.label_smoothing), 1, "images"
    part, cost = train.batch_size // train.accumulate, total(costs(model.config))
    peak = peak_flops(layout.devices[0].device_kind)
    seconds_at_peak = peak and train.batch_size * (cost.forward + cost.backward) / (peak * len(layout.devices))
    with (
        training_progress(train.steps, train.batch_size * per_example, unit, seconds_at_peak) as show,
        _tensorboard(run, train.tensorboard and jax.process_index() == 0) as record,
    ):

        def report(metrics: Metrics) -> None:
            show(metrics)
            record(metrics)

        fit(
            model,
            recipe.optimizer.build(train.steps),
            objective,
            partial(data.training_batch, train.batch_size, train.seed, share=sharding.own_rows(train.batch_size)),
            steps=train.steps,
            validation=partial(data.validation_batches, part, sharding.own_rows(part)),
            eval_every=train.eval_every,
            log_every=train.log_every,
            save_every=train.save_every,
            accumulate=train.accumulate,
            seed=train.seed,
            layout=layout,
            out=run,
            report=report,
        )


@contextmanager
def _tensorboard(run: Run, wanted: bool) -> Iterator[Callable[[Metrics], None]]:
    if not wanted:
        yield lambda metrics: None
        return
    from tensorboardX import SummaryWriter

    # TensorBoard then hides what a killed run logged after its last checkpoint.
    purge_step = max(run.checkpoints.steps(), default=0) + 1
    with SummaryWriter(str(run.folder / "tensorboard"), purge_step=purge_step) as writer:

        def record(metrics: Metrics) -> None:
            for name in metrics.keys() - {"step", "seconds"}:
                writer.add_scalar(name, metrics[name], int(metrics["step"]))

        yield record


def _check_memory(recipe: Recipe, layout: sharding.Layout) -> None:
    """Refuse sizes for which even the weights, their gradients and the saved activations exceed a device."""
    config, train, device, count = recipe.model_config(), recipe.train, jax.local_devices()[0], len(layout.devices)
    available = (device.memory_stats() or {}).get("bytes_limit") or psutil.virtual_memory().total
    parameters = total(costs(config)).parameters
    if isinstance(config, MLPConfig):
        activations = sum(config.widths)
    else:
        per_block = config.d_model if config.remat else 4 * config.d_model + config.d_ff
        activations = config.seq_len * config.num_layers * per_block
    activations *= train.batch_size // train.accumulate // count
    needed = 8 * parameters // (count if train.fsdp else 1) + activations * config.compute_dtype().itemsize
    if needed > available:
        raise MemoryError(
            f"{parameters:,} parameters with train.batch_size={train.batch_size} need over {needed // 2**30:,} GiB, "
            f"but the {device.platform.upper()} has {available // 2**30:,} GiB. {MEMORY_ADVICE}"
        )
