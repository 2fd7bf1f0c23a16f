"""`nnjax plot`."""

from pathlib import Path

from matplotlib.figure import Figure

from nnjax.cli.display import console, printable
from nnjax.metrics import METRICS_FILE, read_metrics


def plot_runs(runs: list[Path], out: Path, x: str) -> None:
    out = out if out.suffix else out.with_suffix(".png")
    draw_curves(runs, x).savefig(out, dpi=150)
    console().print(printable(f"Wrote {out}"))


def draw_curves(runs: list[Path], x: str) -> Figure:
    """A panel for each measure, with a curve for each run that has it."""
    histories = {}
    for folder in runs:
        path = folder.expanduser() / METRICS_FILE
        if not (path.is_file() and (history := read_metrics(path))):
            raise ValueError(f"{folder} has no metrics: {path} is missing or empty.")
        histories[printable(str(folder))] = history
    names = {name for history in histories.values() for line in history for name in line if name.startswith("val_")}
    figure = Figure(figsize=(5 * (1 + len(names)), 4), layout="constrained")
    for panel, name in zip(figure.subplots(1, 1 + len(names), squeeze=False)[0], ["loss", *sorted(names)], strict=True):
        for index, history in enumerate(histories.values()):
            lines = [line for line in history if name in line and x in line]
            marker = "o" if len(lines) <= 50 else None
            panel.plot([line[x] for line in lines], [line[name] for line in lines], f"C{index}", marker=marker, ms=3)
        panel.set(xlabel=x, ylabel=name)
        panel.grid(alpha=0.3)
    for label in figure.axes[0].legend(figure.axes[0].lines, list(histories)).get_texts():
        label.set_parse_math(False)
    return figure
