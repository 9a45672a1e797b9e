"""PCD, through pypcd4. Any encoding in, binary out. An organised cloud stays organised."""

import re
import struct
import warnings
from pathlib import Path
from typing import BinaryIO

import lzf
import numpy as np
import pypcd4

from iaf_jax.errors import UserError
from iaf_jax.io.cloud import Cloud, as_table, renamed

_HEADER = re.compile(rb".*?^[ \t]*DATA[^\n]*(?:\n|\Z)", re.DOTALL | re.MULTILINE)
_BEST_COMPRESSION = 100  # LZF cannot reach this ratio.


def read(path: Path) -> Cloud:
    try:
        stated, fields = _read_fields(path)
    except (ValueError, RuntimeError, struct.error, TypeError, KeyError, IndexError) as error:
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise UserError(f"{path} is not a readable PCD file: {cause}. Copy or export it again.") from None
    cloud = Cloud({name: values for name, values in fields.items() if not name.startswith("#")}, str(path), stated)
    for axis in "xyz":
        cloud.require(axis)
    return cloud


def _read_fields(path: Path) -> tuple[pypcd4.MetaData, dict[str, np.ndarray]]:
    """pypcd4's own readers mistake the layout of compressed arrays, and refuse extra white space."""
    with path.open("rb") as file:
        if not (found := _HEADER.match(file.read(1 << 16))):
            raise ValueError("it does not begin with a header that ends in a DATA line")
        file.seek(found.end())
        stated = _parse_header(found[0].decode("utf-8-sig", "replace"))
        kinds = zip(stated.fields, stated.type, stated.size, stated.count, strict=True)
        row = np.dtype([(name, f"<{kind.lower()}{size}", (count,) * (count > 1)) for name, kind, size, count in kinds])
        cut_short = f"it ends before the {stated.points:,} points that its header promises"
        packing = _BEST_COMPRESSION if "compressed" in stated.data.value else 1
        if stated.points * len(stated.fields) > path.stat().st_size * packing:
            raise ValueError(cut_short)
        if packing > 1 and stated.points:
            return stated, _read_compressed(file, row, stated.points)
        table = _read_ascii(file, row) if stated.data.value == "ascii" else np.fromfile(file, row, stated.points)
    if len(table) != stated.points:
        raise ValueError(cut_short if len(table) < stated.points else "it has more points than its header states")
    return stated, {name: table[name] for name in stated.fields}


def _parse_header(text: str) -> pypcd4.MetaData:
    """Leaves out fields of no bytes, and names padding with a leading #."""
    lines = {words[0]: words[1:] for words in map(str.split, text.splitlines()) if words}
    counts = lines.setdefault("COUNT", ["1"] * len(lines["FIELDS"]))
    for key in ("FIELDS", "SIZE", "TYPE", "COUNT"):
        if len(lines[key]) != len(counts):
            raise ValueError(f"its header has {len(lines[key])} words after {key}, but {len(counts)} after COUNT")
        lines[key] = [word for word, count in zip(lines[key], counts, strict=True) if int(count)]
    names = tuple(f"#{place}" if name == "_" else name for place, name in enumerate(lines["FIELDS"]))
    lines["FIELDS"] = ["_"] * len(names)  # pypcd4's parser stops at a name with punctuation.
    stated = pypcd4.MetaData.parse_header([" ".join([key, *words]) for key, words in lines.items()])
    return stated.model_copy(update={"fields": names})


def _read_compressed(file: BinaryIO, row: np.dtype, points: int) -> dict[str, np.ndarray]:
    """Field after field, in each of which a point's numbers lie together."""
    packed, size = struct.unpack("<II", file.read(8))
    if size != points * row.itemsize or len(data := lzf.decompress(file.read(packed), size) or b"") != size:
        raise ValueError(f"its data is not that of the {points:,} points that its header promises")
    places = (row.fields or {}).items()
    return {name: np.frombuffer(data, kind, points, points * offset).copy() for name, (kind, offset, *_) in places}


def _read_ascii(file: BinaryIO, row: np.dtype) -> np.ndarray:
    names = row.names or ()
    with warnings.catch_warnings(action="ignore"):  # Of a file with no points.
        parsed = np.loadtxt(file, [(n, "f8" if n == "rgb" else row[n]) for n in names], ndmin=1, encoding="latin-1")
    # PCL prints a packed colour as the integer with its bits, whatever type the header gives it.
    packed = "rgb" in names and (parsed["rgb"] == np.round(parsed["rgb"])).all()
    return parsed.astype([(name, "u4" if name == "rgb" and packed else row[name]) for name in names])


def write(path: Path, cloud: Cloud) -> None:
    fields = renamed(cloud.numeric_fields("PCD"), r"[^A-Za-z0-9_]+|^_$")
    fields = {name: x.astype({"b1": "u1", "f2": "f4"}.get(x.dtype.str[1:], x.dtype)) for name, x in fields.items()}
    layout = {"width": len(cloud)}
    if isinstance(cloud.header, pypcd4.MetaData):
        layout = {key: getattr(cloud.header, key) for key in ("width", "height", "viewpoint")}
    elif cloud.rgb is not None and not cloud.find("rgb", "rgba"):  # PCL's tools look for colour only here.
        fields["rgb"] = (
            (cloud.rgb.astype(np.uint32) << np.array([16, 8, 0], np.uint32))
            .sum(axis=1, dtype=np.uint32)
            .view(np.float32)
        )
    metadata = pypcd4.MetaData(
        fields=tuple(fields),
        size=tuple(values.dtype.itemsize for values in fields.values()),
        type=tuple(values.dtype.kind.upper() for values in fields.values()),  # type: ignore[misc]
        count=tuple(int(np.prod(values.shape[1:])) for values in fields.values()),
        points=len(cloud),
        **layout,  # type: ignore[arg-type]
    )
    pypcd4.PointCloud(metadata, as_table(fields).view(metadata.build_dtype())).save(path, pypcd4.Encoding.BINARY)
