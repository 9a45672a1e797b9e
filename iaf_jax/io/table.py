"""Reading a text table of numbers, however it was delimited, titled and padded."""

import csv
import re
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from iaf_jax.errors import UserError

_COMMENT = re.compile(r"//|#(?!N/A|#+[,;\t]|[A-Z/0]+[!?])")  # A spreadsheet's #N/A or #DIV/0! is a cell.
_PADDING = ' \t\r,;"\x1a'  # All that a blank row of a spreadsheet holds.
_DELIMITERS = (";", "\t", ",", "|", None)  # None is any run of white space.
_MISSING = ("", "na", "n/a", "#n/a", "null", "none")
_GROUPED = re.compile(r"[-+]?\d{1,3}(?:([,.' \xa0\u202f])\d{3})(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_HEAD, _SAMPLE = 5000, 60


class Dialect(NamedTuple):
    delimiter: str | None
    decimal_comma: bool = False


class Table(NamedTuple):
    columns: list[np.ndarray]  # float64, or text.
    header: list[str] | None
    dialect: Dialect
    counted: bool  # A line gave the number of rows.


def read_table(path: Path) -> Table:
    lines = _read_lines(path, _HEAD)  # Enough to tell the layout. The rest must then keep to it.
    picks = dict.fromkeys([*range(min(len(lines), 8)), *np.linspace(0, len(lines) - 1, _SAMPLE).astype(int)])
    sample = [lines[number] for number in picks if _has_content(lines[number])]
    delimiter = max(_DELIMITERS, key=lambda delimiter: _fit(sample, delimiter))
    shapes = Counter(shape for line in sample if any(shape := _shape(_cells(line, delimiter))))
    if not shapes:
        raise UserError(f"{path} has no rows of numbers. It must be UTF-8 or ASCII text with one point per line.")
    shape = max(shapes, key=lambda shape: shapes[shape] * sum(shape))

    def begins_data(line: str) -> bool:
        own = _shape(_cells(line, delimiter)) if _has_content(line) else ()
        return 2 * sum(a and b for a, b in zip(own, shape, strict=False)) > sum(shape) or sum(own) >= 3

    start = next(number for number, line in enumerate(lines) if begins_data(line))
    counts = [int(line.strip(_PADDING)) for line in lines[:start] if line.strip(_PADDING).isdecimal()][-1:]
    cells = [cell for line in sample if begins_data(line) for cell in _cells(line, delimiter)]
    dialect = Dialect(delimiter, _uses_decimal_comma(cells, path))
    columns = _parse_quickly(path, start, dialect, len(shape)) or _parse_carefully(path, start, dialect, shape, counts)
    if counts and sum(counts) != len(columns[0]):
        raise UserError(
            f"{path} promises {sum(counts):,} points but holds {len(columns[0]):,}. Copy or export it again."
        )
    return Table(columns, _find_header(lines[:start], delimiter, len(columns)), dialect, bool(counts))


def _read_lines(path: Path, most: int | None = None) -> list[str]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        return [line.rstrip("\n") for line in islice(file, most)] or [""]


def _has_content(line: str) -> bool:
    return bool(line.strip(_PADDING)) and not _COMMENT.match(line.lstrip(_PADDING))


def _cells(line: str, delimiter: str | None) -> list[str]:
    if '"' in line:
        line = line if delimiter else " ".join(line.split())
        cells = next(csv.reader([line[:100_000]], delimiter=delimiter or " ", skipinitialspace=True))
    else:
        cells = line.split(delimiter)
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _number(cell: str, decimal_comma: bool) -> float:
    mark, cell = "," if decimal_comma else ".", cell.replace("\u2212", "-")
    if (grouped := _GROUPED.fullmatch(cell)) and grouped[1] != mark:
        cell = cell.replace(grouped[1], "")
    elif "_" in cell or (decimal_comma and "." in cell):
        raise ValueError(cell)
    return np.nan if cell.lower() in _MISSING else float(cell.replace(mark, "."))


def _is_number(cell: str) -> bool:
    for decimal_comma in (False, True):
        try:
            _number(cell, decimal_comma)
        except ValueError:
            continue
        return bool(cell)
    return False


def _shape(cells: list[str]) -> tuple[bool, ...]:
    """Which cells are numbers."""
    return tuple(map(_is_number, cells))


def _fit(sample: list[str], delimiter: str | None) -> tuple[int, int]:
    """A delimiter fits better the fewer cells it leaves that have digits but are no number, then the more numbers."""
    rows = [_cells(line, delimiter) for line in sample]
    spaced = sum(bool(re.search(r"\d\s+[-+]?\d", cell)) and not _is_number(cell) for row in rows for cell in row)
    numbers = sum(sum(_shape(row)) for row in rows if len(row) > 1)
    return numbers - 2 * spaced, -len(_DELIMITERS) if delimiter == "," else 0


def _uses_decimal_comma(cells: list[str], path: Path) -> bool:
    marked = [cell for cell in cells if _is_number(cell) and re.search("[.,]", cell)]
    # In 1,234 the mark could be either. In 1,2345 and 0,123 and 1.234,5 it cannot.
    sure = {
        re.findall("[.,]", cell)[-1]
        for cell in marked
        if not re.fullmatch(r"[-+]?[1-9]\d{0,2}([.,]\d{3})+", cell) or {",", "."} <= set(cell)
    }
    if len(sure) > 1:
        raise UserError(f"{path} mixes decimal points and decimal commas. Save it again with one of them.")
    return "," in (sure or {mark for cell in marked for mark in cell if mark in ",."})


def _parse_quickly(path: Path, start: int, dialect: Dialect, width: int) -> list[np.ndarray] | None:
    source: Path | list[str] = path
    if dialect.decimal_comma:
        if dialect.delimiter == ",":
            return None
        source = [line.replace(".", "!").replace(",", ".") for line in _read_lines(path)]  # A point must not parse.
    try:
        table = np.loadtxt(
            source, delimiter=dialect.delimiter, comments=None, skiprows=start, ndmin=2, encoding="utf-8-sig"
        )
    except ValueError:
        return None
    return list(table.T) if table.shape[1] == width else None


def _parse_carefully(
    path: Path, start: int, dialect: Dialect, shape: tuple[bool, ...], counts: list[int]
) -> list[np.ndarray]:
    """Handles quotes, text columns, empty cells and further count lines, or names the line that is wrong."""
    lines = _read_lines(path)
    rows, numbers, preamble = [], [], set(lines[:start])
    for number, line in enumerate(lines[start:], start + 1):
        if not _has_content(line) or (line in preamble and not line.strip(_PADDING).isdecimal()):
            continue
        cells = _cells(line, dialect.delimiter)
        if counts and len(cells) == 1 and cells[0].isdecimal():  # PTS begins each scan with its count.
            counts.append(int(cells[0]))
            continue
        stated = (
            len(cells)
            if dialect.delimiter is None
            else max(len(cells), min(line.count(dialect.delimiter) + 1, len(shape)))
        )
        if stated < len(shape) or (stated > len(shape) and dialect.delimiter is None and shape[-1]):
            raise UserError(
                f"{path}, line {number}: it has {stated} values where other lines have {len(shape)}: {line[:80]!r}."
            )
        rows.append(cells if dialect.delimiter else [*cells[: len(shape) - 1], " ".join(cells[len(shape) - 1 :])])
        numbers.append(number)
    columns = []
    for place in range(max(map(len, rows))):
        cells = [row[place] if place < len(row) else "" for row in rows]
        filled = [cell for cell in cells[:: len(cells) // 1000 + 1] if cell]
        if 2 * sum(map(_is_number, filled)) <= len(filled):
            columns.append(np.array(cells))
            continue
        values = np.empty(len(cells))
        for row, cell in enumerate(cells):
            try:
                values[row] = _number(cell, dialect.decimal_comma)
            except ValueError:
                raise UserError(
                    f"{path}, line {numbers[row]}: {cell[:40]!r} in column {place + 1} is not a number."
                ) from None
        columns.append(values)
    return columns


def _find_header(preamble: list[str], delimiter: str | None, width: int) -> list[str] | None:
    """The nearest line above the data with a name for each column."""
    for line in reversed(preamble):
        bare = line.strip().lstrip("#/%").strip() if line.lstrip().startswith(("#", "/", "%")) else line
        for split in dict.fromkeys([delimiter, ",", None]):
            names = _cells(re.sub(r"\s+([\[(])", r"\1", bare), split)
            is_comment = bare != line and not {"x", "easting"} & {
                name.lower().split("(")[0].split("[")[0] for name in names
            }
            is_units = all(re.fullmatch(r"[\[(].*[\])]|c?m|mm|ft|-?", name) for name in names)
            if len(names) == width and not (any(_shape(names)) or is_comment or is_units):
                return names
    return None
