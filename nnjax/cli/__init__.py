"""The `nnjax` command. Each subcommand imports what it needs, so that `--help` loads no JAX."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from nnjax.cli.display import printable

app = typer.Typer(
    help="Train and run GPT, ViT and MLP models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Config = Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped recipe such as demo.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="Settings such as train.steps=100.", show_default=False)]
Model = Annotated[Path, typer.Argument(help="The folder of a run.")]


@contextmanager
def _errors_as_messages() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, FloatingPointError, MemoryError) as error:
        typer.echo(printable(f"Error: {error}"), err=True)
        raise typer.Exit(1) from None


@app.command()
def train(
    config: Config,
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="A new folder for the run.", show_default="runs/NAME-TIME")] = None,
) -> None:
    """Train a model, and save it with its metrics."""
    from nnjax.cli.training import run_training

    with _errors_as_messages():
        run_training(config, overrides or [], out)


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The text to continue.")],
    max_new_tokens: Annotated[int, typer.Option(help="How many tokens to add.")] = 400,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int | None, typer.Option(help="Draw among this many likeliest tokens only.")] = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same text.", min=0, max=2**32 - 1)] = 0,
) -> None:
    """Print a prompt and its continuation."""
    from nnjax.loading import load

    with _errors_as_messages():
        [text] = load(model).generate([prompt], max_new_tokens, temperature=temperature, top_k=top_k, seed=seed)
    typer.echo(printable(prompt + text))


@app.command()
def classify(
    model: Model,
    images: Annotated[list[Path], typer.Argument(help="Image files.")],
    top_k: Annotated[int, typer.Option(help="How many classes to print for each image.")] = 5,
) -> None:
    """Print the likeliest classes of each image."""
    from nnjax.loading import load

    with _errors_as_messages():
        results = load(model).classify(images, top_k)
    for image, predictions in zip(images, results, strict=True):
        lines = [f"  {probability:6.1%}  {label}" for label, probability in predictions]
        typer.echo(printable("\n".join([str(image), *lines])))


@app.command()
def info(config: Config, overrides: Overrides = None) -> None:
    """Print the parameters and FLOPs of each component of a recipe's model."""
    from nnjax.cli.costs import print_costs

    with _errors_as_messages():
        print_costs(config, overrides or [])
