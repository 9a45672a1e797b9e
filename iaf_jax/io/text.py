"""XYZ, TXT, PTS and CSV scans."""

import csv
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from iaf_jax.errors import UserError
from iaf_jax.io.cloud import Cloud, Frame, checked_lengths, single_columns, unused_name
from iaf_jax.io.columns import name_columns
from iaf_jax.io.folders import companions
from iaf_jax.io.frame import METRES_PER_UNIT
from iaf_jax.io.table import Dialect, Table, read_table

_ROWS_AT_ONCE = 100_000


class TextHeader(NamedTuple):
    suffix: str
    dialect: Dialect
    counted: bool
    titles: dict[str, str]  # The file's own heading for each field, if it has a header row.


def read(path: Path, columns: str | None) -> Cloud:
    cloud = as_cloud(read_table(path), path, columns)
    if not (files := companions(path)):
        return cloud
    labels = {"label": _narrowed(read_table(files[0]).columns[0])}
    own = {unused_name(name, labels): values for name, values in cloud.fields.items()}
    return checked_lengths(replace(cloud, fields=own | labels))


def as_cloud(table: Table, path: Path, columns: str | None) -> Cloud:
    if len(table.columns) < 3:
        raise UserError(f"{path} has {len(table.columns)} column(s), but a scan needs at least x, y and z.")
    names = name_columns(table.columns, path, columns, table.header)
    fields = {
        name: values if name in ("x", "y", "z") else _narrowed(values)
        for name, values in zip(names, table.columns, strict=True)
    }
    titles = dict(zip(names, table.header, strict=True)) if table.header and not columns else {}
    units = [re.findall(r"[\[(]\s*(.*?)\s*[\])]", titles.get(axis, "").lower()) for axis in "xz"]
    across, up = (METRES_PER_UNIT.get(unit[0].replace("feet", "ft")) if unit else None for unit in units)
    header = TextHeader(path.suffix.lower(), table.dialect, table.counted, titles)
    return Cloud(fields, str(path), header, Frame((across, up or across) if across else None))


def _narrowed(values: np.ndarray) -> np.ndarray:
    """Whole numbers become integers."""
    if values.dtype.kind == "f":
        for dtype in (np.uint8, np.int32):
            with np.errstate(invalid="ignore"):
                whole = values.astype(dtype)
            if (whole == values).all():
                return whole
    return values


def write(path: Path, cloud: Cloud) -> None:
    """Numbers are written with just the digits that read back to the same value."""
    suffix, own = path.suffix.lower(), cloud.header if isinstance(cloud.header, TextHeader) else None
    usual = Dialect({".csv": ",", ".tsv": "\t"}.get(suffix))
    dialect, counted = (own.dialect, own.counted) if own and own.suffix == suffix else (usual, suffix == ".pts")
    fields = single_columns(cloud.fields)
    if cloud.rgb is not None and (packed := cloud.find("rgb", "rgba")):  # Printed as one float, it would be lost.
        fields = {name: values for name, values in fields.items() if name != packed}
        fields |= dict(zip(("red", "green", "blue"), cloud.rgb.T, strict=True))
    fields = {cloud.require(axis): fields[cloud.require(axis)] for axis in "xyz" if not own} | fields
    titles = [own.titles.get(name) or name if own else name for name in fields]
    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        writer = csv.writer(file, delimiter=dialect.delimiter or " ", lineterminator="\n")
        file.write(f"{len(cloud)}\n" * counted)
        # Tools that expect bare numbers pass over a comment.
        file.write("# " * (dialect.delimiter is None and not (own and own.titles)))
        writer.writerow(f"'{title}" if not own and title.startswith(tuple("=+-@")) else title for title in titles)
        for start in range(0, len(cloud), _ROWS_AT_ONCE):
            cells = [_spelled(values[start : start + _ROWS_AT_ONCE], name, dialect) for name, values in fields.items()]
            writer.writerows(zip(*cells, strict=True))


def _spelled(values: np.ndarray, name: str, dialect: Dialect) -> list:
    if values.dtype.kind == "f" and name == "confidence":
        values = values.astype(np.float64).round(4)
    cells = (values.astype(np.uint8) if values.dtype == bool else values).tolist()
    return (
        [repr(cell).replace(".", ",") for cell in cells]
        if dialect.decimal_comma and values.dtype.kind == "f"
        else cells
    )
