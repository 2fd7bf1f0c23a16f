"""CSV files with a label and then the pixels in each row."""

import csv
import gzip
import zlib
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

_LABEL_HEADINGS = {"label", "labels", "class", "target", "y", "digit", "category"}
_LINES_TO_INSPECT = 20
_FEWEST_PIXELS = 4


def read_table(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The rows of pixels and their labels. Titles, a header and empty rows are passed over."""
    labels: list[str] = []
    rows: list[np.ndarray] = []
    seen_header = False
    for line, label, cells in _rows(path):
        place = f"{path}, line {line},"
        if not rows and len(cells) < _FEWEST_PIXELS:  # A title.
            continue
        if not rows and not seen_header and _is_header(label, cells, place):
            seen_header = True
            continue
        if rows and len(cells) != len(rows[0]):
            raise ValueError(f"{place} has {len(cells)} pixel values, but the first image has {len(rows[0])}.")
        if not label:
            raise ValueError(f"{place} has no label in its first column.")
        try:
            rows.append(np.array(cells, np.float32))
        except ValueError as error:
            raise ValueError(f"{place} has a pixel that is no number ({error}). Give a label, then pixels.") from None
        labels.append(label)
    if not rows:
        raise ValueError(f"{path} has no images. Give a label and then the pixels in each row.")
    return np.stack(rows), np.array(labels)


def _is_header(label: str, cells: list[str], place: str) -> bool:
    if misplaced := _LABEL_HEADINGS.intersection(cell.strip().lower() for cell in cells):
        raise ValueError(f"{place} has the column {misplaced.pop()!r} among the pixels. Move it to the front.")
    try:
        counts_columns = (np.diff(np.array(cells, float)) == 1).all()
    except ValueError:
        return not any(cell.strip().replace(".", "", 1).isdigit() for cell in cells)
    return bool(counts_columns) or label.lower() in _LABEL_HEADINGS


def _rows(path: Path) -> Iterator[tuple[int, str, list[str]]]:
    """The line number, the first cell and the other cells of each row that is not empty."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
            head = list(islice(file, _LINES_TO_INSPECT))
            # Commas beside another separator are decimal ones, and spaces beside any are padding.
            separator = next(
                (mark for mark in ";\t|," if any(line.count(mark) >= _FEWEST_PIXELS for line in head)), " "
            )
            reader = csv.reader(chain(head, file), delimiter=separator, skipinitialspace=True)
            for cells in reader:
                while cells and not cells[-1].strip():
                    cells.pop()
                if cells:
                    pixels = cells[1:] if separator == "," else [cell.replace(",", ".") for cell in cells[1:]]
                    yield reader.line_num, cells[0].strip(), pixels
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (csv.Error, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is damaged, or no CSV file ({error}).") from None
