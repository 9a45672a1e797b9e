"""NPY: a table of numbers, or records with names. Records are written, so that the fields keep their names."""

from pathlib import Path
from tokenize import TokenError

import numpy as np

from iaf_jax.errors import UserError
from iaf_jax.io.cloud import Cloud, as_table, checked_lengths
from iaf_jax.io.columns import name_columns
from iaf_jax.io.folders import ARRAYS, companions


def load(path: Path) -> np.ndarray:
    try:
        return np.array(np.lib.format.open_memmap(path, "r"))  # Mapping checks the stated size, and never unpickles.
    except (ValueError, EOFError, SyntaxError, TokenError, OverflowError) as error:
        raise UserError(f"{path} is not a readable array of numbers: {error}. Save it again, without pickle.") from None


def read(path: Path, columns: str | None) -> Cloud:
    if not companions(path):
        return as_cloud(load(path), path, columns)
    fields = dict(as_cloud(load(path), path, "x,y,z").fields)
    for file in companions(path):
        if (table := load(file)).ndim not in (1, 2) or table.size != len(table) * len(names := ARRAYS[file.stem]):
            raise UserError(
                f"{file} has the shape {list(table.shape)}, but should hold {', '.join(ARRAYS[file.stem])}."
            )
        fields |= dict(zip(names, table.reshape(len(table), len(names)).T, strict=True))
    return checked_lengths(Cloud(fields, str(path)))


def as_cloud(array: np.ndarray, path: Path, columns: str | None) -> Cloud:
    if array.dtype.names and array.ndim == 1:
        cloud = Cloud({name: array[name] for name in array.dtype.names}, str(path))
        for axis in "xyz":
            cloud.require(axis)
        return cloud
    if array.ndim != 2 or array.dtype.kind not in "iuf" or not 3 <= array.shape[1] <= 256:
        raise UserError(
            f"{path} has the shape {list(array.shape)}, but a scan has a row per point that begins with x, y and z."
        )
    return Cloud(dict(zip(name_columns(list(array.T), path, columns), array.T, strict=True)), str(path))


def write(path: Path, cloud: Cloud) -> None:
    with path.open("wb") as file:
        np.save(file, as_table(cloud.fields))
