"""E57 input, through pye57: every scan in its pose, less the returns that are flagged as invalid."""

from pathlib import Path

import numpy as np
import pye57
from pye57 import libe57

from iaf_jax.errors import UserError
from iaf_jax.io.cloud import Cloud, Frame

_RENAMED = {"colorRed": "red", "colorGreen": "green", "colorBlue": "blue"}
_RENAMED |= {"nor:normalX": "nx", "nor:normalY": "ny", "nor:normalZ": "nz"}
_MOST_POINTS_PER_BYTE = 8


def read(path: Path) -> Cloud:
    try:
        with pye57.E57(str(path)) as file:
            if (
                sum(file.get_header(n).point_count for n in range(file.scan_count))
                > _MOST_POINTS_PER_BYTE * path.stat().st_size
            ):
                raise ValueError("it promises more points than it could hold")
            scans = [_read_scan(file, number) for number in range(file.scan_count)]
            crs = file.root["coordinateMetadata"].value() if file.root.isDefined("coordinateMetadata") else ""
    except (libe57.E57Exception, ValueError, KeyError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UserError(f"{path} is not a readable E57 file: {cause}. Copy or export it again.") from None
    if not scans:
        raise UserError(f"{path} holds no scan.")
    names = dict.fromkeys(name for scan in scans for name in scan)
    fields = {
        name: np.concatenate([scan.get(name, np.zeros(len(scan["x"]), np.uint8)) for scan in scans]) for name in names
    }
    # The standard has lengths in metres.
    return Cloud(fields, str(path), frame=Frame((1.0, 1.0), crs=crs if crs.rstrip().endswith("]") else None))


def _read_scan(file: pye57.E57, number: int) -> dict[str, np.ndarray]:
    header = file.get_header(number)
    prototype = libe57.StructureNode(header.points.prototype())
    kinds = {name: prototype.get(name).type() for name in header.point_fields}
    numeric = (libe57.NodeType.E57_INTEGER, libe57.NodeType.E57_SCALED_INTEGER, libe57.NodeType.E57_FLOAT)
    # As doubles, since pye57's own reader has no room for 16-bit colour and skips the fields that it does not know.
    raw, buffers = (
        {name: np.empty(header.point_count) for name, kind in kinds.items() if kind in numeric},
        libe57.VectorSourceDestBuffer(),
    )
    if header.point_count:
        for name, values in raw.items():
            buffers.append(libe57.SourceDestBuffer(file.image_file, name, values, len(values), True, True))
        reader = header.points.reader(buffers)
        found = reader.read()
        reader.close()
        if found != header.point_count:
            raise ValueError(f"scan {number} ends before the {header.point_count:,} points that it promises")
    system = "cartesian" if "cartesianX" in raw else "spherical"
    if system == "cartesian":
        local = np.stack([raw.pop(f"cartesian{axis}") for axis in "XYZ"], axis=1)
    else:
        reach, azimuth, elevation = (raw.pop(f"spherical{part}") for part in ("Range", "Azimuth", "Elevation"))
        local = reach[:, None] * np.stack(
            [np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth), np.sin(elevation)], axis=1
        )
    kept = raw.pop(f"{system}InvalidState", np.zeros(len(local))) == 0
    fields = dict(zip("xyz", (local[kept] @ header.rotation_matrix.T + header.translation).T, strict=True))
    for name, values in raw.items():
        is_whole = kinds[name] == libe57.NodeType.E57_INTEGER
        smallest = (
            np.result_type(*(np.min_scalar_type(int(end(values, initial=0))) for end in (np.min, np.max)))
            if is_whole
            else values.dtype
        )
        fields[_RENAMED.get(name, name.replace(":", "_"))] = values[kept].astype(smallest)
    if "nz" in fields:
        normals = np.stack([fields[name] for name in ("nx", "ny", "nz")], axis=1) @ header.rotation_matrix.T
        fields |= dict(zip(("nx", "ny", "nz"), normals.T, strict=True))
    return fields | {"scan_index": np.full(kept.sum(), number, np.uint16)}
