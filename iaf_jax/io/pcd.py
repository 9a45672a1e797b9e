"""PCD, through pypcd4. Any encoding in, binary out. An organised cloud stays organised."""

import struct
import warnings
from pathlib import Path

import numpy as np
import pypcd4

from iaf_jax.errors import UserError
from iaf_jax.io.cloud import Cloud, as_table, single_columns

_BEST_COMPRESSION = 100  # LZF cannot reach this ratio.


def read(path: Path) -> Cloud:
    try:
        stated, table = _read_table(path)
    except (ValueError, RuntimeError, struct.error, TypeError, KeyError, IndexError) as error:
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise UserError(f"{path} is not a readable PCD file: {cause}. Copy or export it again.") from None
    # pypcd4 spreads a field of several numbers over as many columns, and gives padding names that begin with #.
    fields, columns = {}, iter(table.dtype.names or ())
    for name, count in zip(stated.fields, stated.count, strict=True):
        parts = [table[next(columns)] for _ in range(count)]
        if not name.startswith("#"):
            fields[name] = parts[0] if count == 1 else np.stack(parts, axis=1)
    cloud = Cloud(fields, str(path), stated)
    for axis in "xyz":
        cloud.require(axis)
    return cloud


def _read_table(path: Path) -> tuple[pypcd4.MetaData, np.ndarray]:
    with path.open("rb") as file:
        lines = [line.strip() for line in file.read(1 << 16).decode("utf-8-sig", "replace").splitlines()]
    if (last := next((number for number, line in enumerate(lines) if line.startswith("DATA")), None)) is None:
        raise ValueError("it does not begin with a header that ends in a DATA line")
    stated = pypcd4.MetaData.parse_header(lines[: last + 1])
    cut_short = f"it ends before the {stated.points:,} points that its header promises"
    packing = _BEST_COMPRESSION if "compressed" in stated.data.value else 1
    if stated.points * len(stated.fields) > path.stat().st_size * packing:
        raise ValueError(cut_short)
    with warnings.catch_warnings(action="ignore"):  # Of a file with no points.
        table = (
            _read_ascii(path, stated, last + 1)
            if stated.data.value == "ascii"
            else pypcd4.PointCloud.from_path(path).pc_data
        )
    if len(table) != stated.points:
        raise ValueError(cut_short if len(table) < stated.points else "it has more points than its header states")
    return stated, table


def _read_ascii(path: Path, stated: pypcd4.MetaData, header_lines: int) -> np.ndarray:
    """pypcd4's own refuses any extra white space, and rounds packed colours."""
    row = stated.build_dtype()
    wide = [(name, "f8" if name == "rgb" else row[name]) for name in row.names or ()]
    parsed = np.loadtxt(path, wide, skiprows=header_lines, ndmin=1, encoding="latin-1")
    # PCL prints a packed colour as the integer with its bits, whatever type the header gives it.
    packed = "rgb" in stated.fields and (parsed["rgb"] == np.round(parsed["rgb"])).all()
    return parsed.astype([(name, "u4" if name == "rgb" and packed else row[name]) for name in row.names or ()])


def write(path: Path, cloud: Cloud) -> None:
    fields = {
        "_".join(name.split()): v.astype("u1") if v.dtype == bool else v
        for name, v in cloud.numeric_fields("PCD").items()
    }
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
    pypcd4.PointCloud(metadata, as_table(single_columns(fields))).save(path, pypcd4.Encoding.BINARY)
