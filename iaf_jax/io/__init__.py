"""Point files to `Cloud` and back, one module per format. Nothing here imports JAX."""

import importlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from types import ModuleType

from iaf_jax.errors import UserError
from iaf_jax.io.cloud import Cloud, concatenate
from iaf_jax.io.folders import TEXT_EXTENSIONS
from iaf_jax.runtime.atomic import replacing

__all__ = ["EXTENSIONS", "Cloud", "check_writable", "read", "read_chunks", "write", "write_chunks"]

CHUNK_POINTS = 1_000_000
_MODULES = {".ply": "ply", ".las": "las", ".laz": "las", ".pcd": "pcd", ".e57": "e57", ".npy": "npy", ".bin": "kitti"}
_MODULES |= dict.fromkeys(TEXT_EXTENSIONS, "text")
EXTENSIONS = tuple(_MODULES)
_STREAMED = ("ply", "las")


def _format_of(path: Path) -> tuple[str, ModuleType]:
    if (name := _MODULES.get(path.suffix.lower())) is None:
        raise UserError(f"{path}: the extension is not one of {', '.join(EXTENSIONS)}. Use one of those formats.")
    try:
        return name, importlib.import_module(f"iaf_jax.io.{name}")  # Only now, as some libraries are slow to load.
    except ModuleNotFoundError as error:
        raise UserError(f"{path} needs {error.name}. In a clone of iaf_jax, run: pip install '.[{name}]'") from None


def check_writable(path: Path) -> None:
    if path.suffix.lower() == ".e57":
        raise UserError(f"{path}: E57 can be read but not written. Use .laz.")
    if path.suffix.lower() != ".label":
        _format_of(path)


def read(path: str | Path, columns: str | None = None) -> Cloud:
    """Reads a whole file. `columns`, such as "x,y,z,red,green,blue,label", names those of a text, NPY or BIN file."""
    return next(read_chunks(path, columns, None))


def read_chunks(path: str | Path, columns: str | None = None, size: int | None = CHUNK_POINTS) -> Iterator[Cloud]:
    """One or more consecutive parts of a file. LAS, LAZ and binary PLY are never in memory whole."""
    path = Path(path)
    name, module = _format_of(path)
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    if name in _STREAMED:
        yield from module.read_chunks(path, size)
    else:
        yield module.read(path, columns) if name in ("text", "npy", "kitti") else module.read(path)


def write(path: str | Path, cloud: Cloud) -> None:
    """Writes all of a cloud's fields, atomically. The extension picks the format."""
    write_chunks(path, [cloud if cloud.total in (None, len(cloud)) else cloud.detached()])


def write_chunks(path: str | Path, chunks: Iterable[Cloud]) -> None:
    path = Path(path)
    check_writable(path)
    name, module = _format_of(path.with_suffix(".bin") if path.suffix.lower() == ".label" else path)
    if name == "kitti":  # Up to two files.
        module.write(path, concatenate(chunks))
        return
    rest = iter(chunks)
    first = next(rest)
    with replacing(path) as temporary:
        if name in _STREAMED:
            module.write_chunks(temporary, first, chain([first], rest))
        else:
            module.write(temporary, concatenate(chain([first], rest)))
