"""CSV files with a label and then the pixels in each row."""

import csv
import gzip
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from pathlib import Path

import numpy as np

_LABEL_HEADINGS = {"label", "labels", "class", "target", "y", "digit", "category"}
_LINES_TO_INSPECT = 20
_FEWEST_PIXELS = 4


def read_table(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The rows of pixels and their labels. Titles and empty rows are passed over, and a header may place the label."""
    labels: list[str] = []
    rows: list[np.ndarray] = []
    label_column = None
    for line, cells in _rows(path):
        if not rows and len(cells) <= _FEWEST_PIXELS:  # A title.
            continue
        if label_column is None:
            named = [column for column, cell in enumerate(cells) if cell.strip().lower() in _LABEL_HEADINGS]
            is_header = _is_header(cells[1:])
            label_column = named[0] if named else _odd_one_out(cells) if is_header else 0
            if is_header:
                _check_column_order(cells, path)
                continue
        place = f"{path}, line {line},"
        if rows and len(cells) != len(rows[0]) + 1:
            raise ValueError(f"{place} has {len(cells)} cells, but the first image has {len(rows[0]) + 1}.")
        if label_column >= len(cells) or not (label := cells.pop(label_column).strip()):
            raise ValueError(f"{place} has no label in column {label_column + 1}.")
        labels.append(unicodedata.normalize("NFKC", label))
        rows.append(_pixels(cells, place))
    if not rows:
        raise ValueError(f"{path} has no images. Give a label and then the pixels in each row.")
    _check_spelling(labels, path)
    return np.stack(rows), np.array(labels)


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells of each row that is not empty."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
            head = list(islice(file, _LINES_TO_INSPECT))
            # Commas beside another separator are decimal ones, and spaces beside any are padding.
            marks = (mark for mark in ";\t|," if any(line.count(mark) >= _FEWEST_PIXELS for line in head))
            reader = csv.reader(chain(head, file), delimiter=next(marks, " "), skipinitialspace=True)
            for cells in reader:
                while cells and not cells[-1].strip():
                    cells.pop()
                if cells:
                    yield reader.line_num, cells
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (csv.Error, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is damaged, or no CSV file ({error}).") from None


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True


def _is_header(cells: list[str]) -> bool:
    """Whether the cells are names, or number the columns."""
    numbers = [cell.strip() for cell in cells if _is_number(cell)]
    return any(numbers == [str(start + index) for index in range(len(numbers))] for start in (0, 1))


def _odd_one_out(headings: list[str]) -> int:
    """The one column that is not headed like the pixels, or else the first."""
    stems = [re.sub(r"\d+", "", heading.strip()) for heading in headings]
    [(usual, _)] = Counter(stems).most_common(1)
    others = [column for column, stem in enumerate(stems) if stem != usual]
    return others[0] if len(others) == 1 else 0


def _check_column_order(headings: list[str], path: Path) -> None:
    matches = (re.fullmatch(r"(\D*)(\d+)", heading.strip()) for heading in headings)
    for before, after in pairwise(filter(None, matches)):
        if before[1] == after[1] and int(before[2]) > int(after[2]):
            raise ValueError(f"{path} has the column {before[0]} before {after[0]}. Put the pixels in order.")


def _pixels(cells: list[str], place: str) -> np.ndarray:
    try:
        return np.loadtxt([";".join(cells).replace(",", ".")], np.float32, delimiter=";", comments=None)
    except ValueError:
        odd = next((cell for cell in cells if not (cell.isascii() and _is_number(cell))), "text")
        raise ValueError(f"{place} has a pixel that is no number: {odd!r}. Give a label, then pixels.") from None


def _check_spelling(labels: list[str], path: Path) -> None:
    """Refuse names that are likelier a slip, a gap or a row of totals than a class. Single letters keep their case."""
    counts = Counter(labels)
    spellings: dict[str, str] = {}
    for name in (name for name in counts if len(name) > 1 and not _is_number(name)):
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise ValueError(f"{path} has the labels {other!r} and {name!r}. Spell them alike.")
        if counts[name] == 1 and len(labels) >= 2 * len(counts):
            raise ValueError(f"{path} has the label {name!r} in one row only. Mend that row, or remove it.")
