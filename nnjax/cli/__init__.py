"""The `nnjax` command. Each subcommand imports what it needs, so that `--help` loads no JAX."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal

import typer

from nnjax.cli.display import printable, track_reading
from nnjax.data.cache import cache_location

app = typer.Typer(
    help="Train, fine-tune and run GPT, ViT and MLP models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_SHORT_TEXT = 4096  # characters of prompt and new tokens, on which kernels would save about a second at most

Config = Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped recipe such as demo.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="Settings such as train.steps=100.", show_default=False)]
Model = Annotated[str, typer.Argument(help="A run, a model's folder, or a hub name such as openai-community/gpt2.")]
Dtype = Annotated[str | None, typer.Option(help="float32, or bfloat16 for half the memory.", show_default=False)]
Best = Annotated[bool, typer.Option("--best", help="Take a run's best checkpoint in place of its latest.")]


@contextmanager
def _errors_as_messages() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # The reader has had enough, and typer ends quietly.
        raise
    except (ValueError, OSError, FloatingPointError, MemoryError) as error:
        typer.echo(printable(f"Error: {error}"), err=True)
        raise typer.Exit(1) from None


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(", ".join(f"{package} {version(package)}" for package in ("nnjax", "jax", "flax", "optax")))
        raise typer.Exit


@app.callback()
def _before_each_command(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the versions and exit.")] = False,
) -> None:
    # Importing and tracing make many long-lived objects, which the collector would scan again and again.
    gc.set_threshold(100_000)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:  # JAX reads these when a command first imports it.
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache_location() / "compiled")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**30))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


@app.command()
def train(
    config: Config,
    overrides: Overrides = None,
    out: Annotated[
        Path | None,
        typer.Option(help="The folder of the run: a new one, or one to resume.", show_default="runs/NAME-HASH"),
    ] = None,
) -> None:
    """Train a model, and save it with its metrics."""
    from nnjax.cli.training import run_training

    with _errors_as_messages():
        run_training(config, overrides or [], out)


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The text to continue.")],
    chat: Annotated[bool, typer.Option("--chat", help="Answer the prompt, by the model's chat template.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message to come first. Implies --chat.")] = None,
    max_new_tokens: Annotated[int, typer.Option(help="How many tokens to add at most.")] = 400,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int | None, typer.Option(help="Draw among this many likeliest tokens only.")] = None,
    top_p: Annotated[float, typer.Option(help="Draw among the fewest tokens that hold this probability.")] = 1.0,
    repetition_penalty: Annotated[float, typer.Option(help="Above 1, makes earlier tokens less likely.")] = 1.0,
    end_token: Annotated[list[str] | None, typer.Option(help="A token to stop at, besides the model's own.")] = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same text.", min=0, max=2**32 - 1)] = 0,
    dtype: Dtype = None,
    best: Best = False,
) -> None:
    """Print a prompt and its continuation, or the answer to it, as it is made."""
    from nnjax.loading import load
    from pallas_kernels.compiling import kernels_unless

    messages = [{"role": "system", "content": system or ""}, {"role": "user", "content": prompt}]
    with _errors_as_messages(), kernels_unless(len(system or "") + len(prompt) + max_new_tokens <= _SHORT_TEXT):
        loaded = load(model, dtype, best=best)
        pieces = loaded.stream(
            prompt if system is None else messages,
            max_new_tokens,
            chat=chat,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            repetition_penalty=repetition_penalty,
            end_tokens=[*loaded.end_tokens, *(end_token or [])],
            seed=seed,
        )
        opening = (prompt if system is None and not chat else "") + next(pieces, "")
        for piece in chain([opening], pieces, ["\n"]):
            typer.echo(printable(piece), nl=False)


@app.command()
def classify(
    model: Model,
    images: Annotated[list[Path], typer.Argument(help="Image files.")],
    top_k: Annotated[int, typer.Option(help="How many classes to print for each image.")] = 5,
    dtype: Dtype = None,
    best: Best = False,
) -> None:
    """Print the likeliest classes of each image."""
    from nnjax.loading import load

    with _errors_as_messages():
        results = load(model, dtype, best=best).classify(images, top_k)
    for image, predictions in zip(images, results, strict=True):
        lines = [f"  {probability:6.1%}  {label}" for label, probability in predictions]
        typer.echo(printable("\n".join([str(image), *lines])))


@app.command()
def evaluate(
    model: Model,
    data: Annotated[str, typer.Argument(help="Text or labelled images, in any form that data.path takes.")],
    seq_len: Annotated[
        int | None, typer.Option(help="Tokens in a window.", show_default="the model's, up to 1024")
    ] = None,
    text_key: Annotated[str, typer.Option(help="The key or column that holds the text.")] = "text",
    channels_first: Annotated[bool | None, typer.Option(help="The order of colours in arrays and tables.")] = None,
    dtype: Dtype = None,
    best: Best = False,
) -> None:
    """Print the loss, and the perplexity of text or the accuracy on images."""
    from nnjax import evaluation
    from nnjax.loading import load

    with _errors_as_messages():
        loaded = load(model, dtype, best=best)
        results = evaluation.evaluate(
            loaded, data, seq_len=seq_len, text_key=text_key, channels_first=channels_first, track=track_reading
        )
    typer.echo("\n".join(f"{name} {value:.4f}" for name, value in results.items()))


@app.command()
def export(
    model: Model, folder: Annotated[Path, typer.Argument(help="A new folder.")], dtype: Dtype = None, best: Best = False
) -> None:
    """Write a model as a folder that transformers loads."""
    from nnjax.loading import load

    with _errors_as_messages():
        load(model, dtype, best=best).export(folder)
    typer.echo(printable(f"Saved to {folder}."))


@app.command()
def plot(
    runs: Annotated[list[Path], typer.Argument(help="The folders of runs.")],
    out: Annotated[Path, typer.Option(help="The picture to write: PNG, SVG or PDF.")] = Path("curves.png"),
    x: Annotated[Literal["step", "seconds"], typer.Option(help="The horizontal axis.")] = "step",
) -> None:
    """Draw the curves of runs in one picture."""
    from nnjax.cli.plot import plot_runs

    with _errors_as_messages():
        plot_runs(runs, out, x)


@app.command()
def info(config: Config, overrides: Overrides = None) -> None:
    """Print the parameters and FLOPs of each component of a recipe's model."""
    from nnjax.cli.costs import print_costs

    with _errors_as_messages():
        print_costs(config, overrides or [])
