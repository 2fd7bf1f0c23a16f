"""Draw docs/speed.svg and rewrite the README's table, from the figures in docs/benchmarks.md.

python -m benchmarks.chart
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
HEADING = "| Task | nnjax | Best peer | Speed-up |\n| --- | --- | --- | --- |\n"


class Headline(NamedTuple):
    """Where a figure stands. Contenders are a table's columns, or its rows if it has a column "Contender"."""

    task: str
    section: str
    row: tuple[str, ...]
    ours: str
    peers: str
    """A pattern for their names."""
    unit: str = "ms"


_ATTENTION, _TRAINING = ("nnjax", "cuDNN|tokamax|Flex"), "Flax|torch"
HEADLINES = [
    Headline("Training step, GPT-2 124M", "Training", ("gpt2-124m",), "nnjax, Muon", _TRAINING),
    Headline("Training step, GPT-2 124M, FP8", "Training", ("gpt2-124m",), "nnjax, Muon, FP8", _TRAINING),
    Headline("Training step, ViT-B/16", "Training", ("vit-b16",), "nnjax, Muon", _TRAINING),
    Headline("Attention, length 1,024, causal", "Attention", ("32×1024×12/12×64", "causal"), *_ATTENTION),
    Headline("Attention, length 1,024, documents", "Attention", ("32×1024×12/12×64", "documents"), *_ATTENTION),
    Headline("Attention, length 4,096, causal", "Attention", ("4×4096×32/8×128", "causal"), *_ATTENTION),
    Headline("Attention, length 4,096, ALiBi", "Attention", ("4×4096×32/8×128", "alibi"), *_ATTENTION),
    Headline("Muon step, GPT-2 124M", "Optimizers", ("GPT-2 124M",), "optim.muon", "hand|optax.*muon"),
    Headline("Muon step, Llama 1B", "Optimizers", ("Llama 1B",), "optim.muon", "hand|optax.*muon"),
    Headline("Decoding GPT-2, batch 1", "Generation", ("1",), "nnjax", "JAX|transformers", "tokens/s"),
    Headline("Decoding GPT-2, batch 32", "Generation", ("32",), "nnjax", "JAX|transformers", "tokens/s"),
]


class Result(NamedTuple):
    task: str
    ours: str
    peer: str
    speedup: float


def results() -> Iterator[Result]:
    page = (ROOT / "docs/benchmarks.md").read_text("utf-8")
    for headline in HEADLINES:
        figures = _figures(page, headline)
        peers = [name for name in figures if re.search(headline.peers, name)]
        if headline.ours not in figures or not peers:
            print(f"Left out, for lack of figures: {headline}")
            continue
        power = 1 if headline.unit == "ms" else -1
        time = {name: float(figure.replace(",", "")) ** power for name, figure in figures.items()}
        best = min(peers, key=time.__getitem__)
        ours, peer = f"{figures[headline.ours]} {headline.unit}", f"{figures[best]} ({best})"
        yield Result(headline.task, ours, peer, time[best] / time[headline.ours])


def _figures(page: str, headline: Headline) -> dict[str, str]:
    """Each contender's last number in the section's first table, unless that is introduced as a CPU's."""
    table = re.search(rf"^## {headline.section}.*\n((?:(?!## |\|).*\n)*)((?:\|.*\n)+)", page, re.MULTILINE)
    if not table or ("CPU" in table[1] and "H100" not in table[1]):
        return {}
    header, _, *rows = ([cell.strip(" `*") for cell in line.split("|")[1:-1]] for line in table[2].splitlines())
    named = [dict(zip(header, row, strict=True)) for row in rows if tuple(row[: len(headline.row)]) == headline.row]
    cells = {row["Contender"]: row["ms"] for row in named} if "Contender" in header else next(iter(named), {})
    return {name: last[1] for name, cell in cells.items() if (last := re.search(r"(?:^|/ )(\d[\d,.]*)$", cell))}


def table(found: list[Result]) -> str:
    return HEADING + "".join(f"| {each.task} | {each.ours} | {each.peer} | {each.speedup:.2f} |\n" for each in found)


def draw(found: list[Result], path: Path) -> None:
    figure = Figure(figsize=(7.5, 0.8 + 0.28 * len(found)), layout="constrained")
    axes, kinds = figure.subplots(), [each.task.split()[0] for each in found]
    colours = [f"C{list(dict.fromkeys(kinds)).index(kind)}" for kind in kinds]
    bars = axes.barh([each.task for each in found], [each.speedup for each in found], 0.7, color=colours)
    axes.bar_label(bars, fmt="{:.2f}×", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(
        xlabel="Speed over the best peer on an H100",
        xlim=(0, 1.12 * max(each.speedup for each in found)),
        ylim=(len(found) - 0.4, -0.6),
    )
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.hashsalt": "nnjax"}):  # The same figures then give the same file.
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    found, readme = list(results()), ROOT / "README.md"
    draw(found, ROOT / "docs/speed.svg")
    text = re.sub(re.escape(HEADING) + r"(\|.*\n)*", lambda _: table(found), readme.read_text("utf-8"))
    readme.write_text(text, "utf-8")
    print(table(found))


if __name__ == "__main__":
    main()
