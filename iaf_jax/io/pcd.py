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
        with path.open("rb") as file:
            lines = [line.strip() for line in file.read(1 << 16).decode("utf-8-sig", "replace").splitlines()]
        stated = pypcd4.MetaData.parse_header(lines[: 1 + [line[:4] for line in lines].index("DATA")])
        cut_short = f"it ends before the {stated.points:,} points that its header promises"
        if stated.points * len(stated.fields) > path.stat().st_size * (
            _BEST_COMPRESSION if "compressed" in stated.data.value else 1
        ):
            raise ValueError(cut_short)
        with warnings.catch_warnings(action="ignore"):
            content = pypcd4.PointCloud.from_path(path)
        table = np.atleast_1d(content.pc_data)
        if len(table) != stated.points:
            raise ValueError(cut_short if len(table) < stated.points else "it has more points than its header states")
    except (ValueError, RuntimeError, struct.error, TypeError, KeyError, IndexError) as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"{path} is not a readable PCD file: {cause}. Copy or export it again.") from None
    # pypcd4 spreads a field of several numbers over as many columns, and gives padding random names.
    fields, columns = {}, iter(table.dtype.names or ())
    for name, declared, count in zip(content.metadata.fields, stated.fields, stated.count, strict=True):
        parts = [table[next(columns)] for _ in range(count)]
        if name == declared:
            fields[name] = parts[0] if count == 1 else np.stack(parts, axis=1)
    if (
        "rgb" in fields
        and stated.data.value == "ascii"
        and fields["rgb"].dtype.kind == "f"
        and (fields["rgb"] == np.round(fields["rgb"])).all()
    ):
        fields["rgb"] = fields["rgb"].astype(np.uint32)  # PCL prints the packed colour as an integer.
    cloud = Cloud(fields, str(path), content.metadata)
    for axis in "xyz":
        cloud.require(axis)
    return cloud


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
