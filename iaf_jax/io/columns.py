"""Working out what the columns of a text or NPY scan are."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from iaf_jax.errors import UserError

_AXES: dict[str, tuple[str, ...]] = {"x": ("x", "easting", "east", "e"), "y": ("y", "northing", "north", "n")}
_AXES |= {"z": ("z", "elevation", "elev", "height", "altitude", "alt", "h", "rl")}
_AROUND_AXIS = re.compile(r"[\[(].*[\])]|position|coordinates?|coords?|points?|pos|[\W_]")
_MOST_CLASSES = 100
_SAMPLE = 200_000


def split_names(columns: str) -> list[str]:
    return re.split(r"[,\s]+", columns.strip())


def name_columns(
    values: Sequence[np.ndarray], path: Path, columns: str | None, header: Sequence[str] | None = None
) -> list[str]:
    """By `columns` if it is given, then by the header row, and otherwise by what the values look like."""
    if columns:
        names = split_names(columns)
        if len(names) != len(values):
            raise UserError(
                f"--columns names {len(names)} columns, but {path} has {len(values)}. Write _ for one to pass over."
            )
    else:
        names = list(header) if header else _guess([column[:: len(column) // _SAMPLE + 1] for column in values], path)
    unique: list[str] = []
    for number, name in enumerate(names, 1):
        name = f"column{number}" if name in ("", "_") else name
        unique.append(f"{name}_{number}" if name in unique else name)
    for axis, spellings in _AXES.items():
        bare = [_AROUND_AXIS.sub("", name.lower()) for name in unique]
        place = next((bare.index(spelling) for spelling in spellings if spelling in bare), None)
        if place is None or values[place].dtype.kind not in "iuf":
            degrees = " Longitude and latitude must first be reprojected to lengths." * any(
                n.startswith("lat") for n in bare
            )
            raise _ambiguous(
                path, f"none of {', '.join(unique)} is a column of {axis} coordinates.{degrees}", len(values)
            )
        unique[place] = axis
    return unique


def _ambiguous(path: Path, problem: str, count: int) -> UserError:
    example = ",".join((["x", "y", "z"] + ["red", "green", "blue"] * (count >= 6) + ["label"] + ["_"] * count)[:count])
    return UserError(f"{path}: {problem} Name its {count} columns, as in --columns={example}.")


def _guess(values: Sequence[np.ndarray], path: Path) -> list[str]:
    count, first = len(values), values[0]
    if any(column.dtype.kind not in "iuf" for column in values[:3]):
        raise _ambiguous(path, "it has no header row, and its first three columns are not all numbers.", count)
    if count > 3 and len(first) > 2 and _is_whole(first) and (np.diff(first) > 0).all() and not _is_whole(values[3]):
        raise _ambiguous(path, "its first column looks like point numbers, so the order of its axes is unknown.", count)
    names = ["x", "y", "z"] + [""] * (count - 3)
    if path.suffix.lower() == ".pts" and count in (4, 7) and all(map(_is_byte, values[4:])):  # Leica's layout.
        return [*names[:3], "intensity", "red", "green", "blue"][:count]

    def free() -> list[int]:
        return [place for place, name in enumerate(names) if not name and values[place].dtype.kind in "iuf"]

    def triples() -> list[int]:
        return [place for place in free() if {place + 1, place + 2} <= set(free())]

    for start in triples():
        if (
            np.mean(np.abs(sum(np.square(column, dtype=float) for column in values[start : start + 3]) - 1) < 0.02)
            > 0.9
        ):
            names[start : start + 3] = "nx", "ny", "nz"
            break
    colors = [start for start in triples() if _is_color(values[start : start + 3])]
    if len(colors) > 1:  # Such as r g b label, or intensity r g b. Labels take far fewer values than colours.
        variety = [len(np.unique(column)) for column in values[colors[0] : colors[-1] + 3]]
        if not (_is_label(values[colors[0] + 3]) and (2 * variety[3] <= min(variety[:3]) or max(variety[:3]) == 1)):
            raise _ambiguous(path, f"its colour could begin at column {colors[0] + 1} or {colors[1] + 1}.", count)
    if colors:
        names[colors[0] : colors[0] + 3] = "red", "green", "blue"
    if len(rest := free()) in (1, 2):
        labels = [place for place in rest if _is_label(values[place]) and place > max(colors, default=0)]
        if len(labels) == 1:
            names[labels[0]] = "label"
        if len(free()) == 1 and not (labels and _numbers_objects(values[free()[0]], values[labels[0]])):
            names[free()[0]] = "intensity"
    return names


def _numbers_objects(column: np.ndarray, labels: np.ndarray) -> bool:
    """Whether nearly each of its values is of one class alone. As an input, it would give the labels away."""
    pairs = np.unique(np.c_[column, labels], axis=0)
    classes_of_each = np.unique(pairs[:, 0], return_counts=True)[1]
    return (
        _is_whole(column)
        and len(np.unique(labels)) > 1
        and 2 * len(pairs) < len(column)
        and np.mean(classes_of_each == 1) > 0.9
    )


def _is_whole(column: np.ndarray) -> bool:
    return column.dtype.kind in "iu" or (
        column.dtype.kind == "f" and bool(((column == np.round(column)) | np.isnan(column)).all())
    )


def _is_byte(column: np.ndarray) -> bool:
    return _is_whole(column) and not ((column < 0) | (column > 65535)).any()


def _is_color(triple: Sequence[np.ndarray]) -> bool:
    if all(map(_is_byte, triple)):  # All three at one depth.
        return len({bool(np.nanmax(column, initial=0) > 255) for column in triple}) == 1
    return all(not ((column < 0) | (column > 1)).any() for column in triple)


def _is_label(column: np.ndarray) -> bool:
    return _is_whole(column) and len(np.unique(column)) <= _MOST_CLASSES and not (np.abs(column) > 999).any()
