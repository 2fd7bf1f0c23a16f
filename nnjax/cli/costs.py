"""`nnjax info`."""

from rich.table import Column, Table

from nnjax.cli.display import console, track_reading
from nnjax.config import Recipe, load_recipe
from nnjax.data.datasets import DATASETS
from nnjax.models.costs import costs, total


def print_costs(source: str, overrides: list[str]) -> None:
    recipe = load_recipe(source, overrides)
    config = recipe.model_config(_num_outputs(recipe))
    rows = costs(config)
    headings = (Column(heading, justify="right") for heading in ("parameters", "forward FLOPs", "backward FLOPs"))
    table = Table("component", *headings, box=None, pad_edge=False)
    for component, *counts in [*rows, total(rows)]:
        table.add_row(component, *(f"{count:,}" for count in counts))
    terminal = console()
    terminal.print(table)
    terminal.print(f"FLOPs are for one {'sequence of full length' if config.kind == 'gpt' else 'image'}.")


def _num_outputs(recipe: Recipe) -> int:
    """The number of characters or classes, for which the data is read only if nothing else tells it."""
    if recipe.model.get(recipe.outputs_key) is not None:
        return 1
    if recipe.data.path is None and recipe.data.dataset is None:
        raise ValueError(f"The model's size depends on its data. Give data.path or model.{recipe.outputs_key}.")
    known = DATASETS[recipe.data.dataset].num_outputs if recipe.data.dataset and recipe.data.path is None else None
    return known or recipe.load_data(track_reading).num_outputs
