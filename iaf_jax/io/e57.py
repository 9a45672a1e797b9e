"""E57 input, through pye57: every scan in its pose, less the returns that are flagged as invalid."""

from pathlib import Path
from typing import Any

import numpy as np
import pye57
from jaxtyping import Float
from pye57 import libe57
from scipy.spatial.transform import Rotation

from iaf_jax.errors import UserError
from iaf_jax.io.cloud import Cloud, Frame

_RENAMED = {"colorRed": "red", "colorGreen": "green", "colorBlue": "blue"}
_RENAMED |= {"nor:normalX": "nx", "nor:normalY": "ny", "nor:normalZ": "nz"}
_RENAMED |= {"returnCount": "number_of_returns", "intensity": "source_intensity"}
_LIMITED = {"intensity": "intensity", **dict.fromkeys(("colorRed", "colorGreen", "colorBlue"), "color")}
_RETURNS = ("return_number", "number_of_returns")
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
        name: np.concatenate([scan.get(name, np.full(len(scan["x"]), name in _RETURNS, np.uint8)) for scan in scans])
        for name in names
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
    turn, shift = _pose(header.node)
    fields = dict(zip("xyz", (local[kept] @ turn.T + shift).T, strict=True))
    for name, values in raw.items():
        is_whole = kinds[name] == libe57.NodeType.E57_INTEGER
        smallest = (
            np.result_type(*(np.min_scalar_type(int(end(values, initial=0))) for end in (np.min, np.max)))
            if is_whole
            else values.dtype
        )
        fields[_RENAMED.get(name, name.replace(":", "_"))] = values[kept].astype(smallest)
    if "nz" in fields:
        normals = np.stack([fields[name] for name in ("nx", "ny", "nz")], axis=1) @ turn.T
        fields |= dict(zip(("nx", "ny", "nz"), normals.T, strict=True))
    for name, kind in _LIMITED.items():
        if name in raw:
            low, high = _limits(header.node, prototype[name], name, kind, raw[name])
            share = ((raw[name] - low) / (high - low or 1)).clip(0, 1) * (raw.get(f"is{kind.title()}Invalid", 0) == 0)
            fields[_RENAMED[name].removeprefix("source_")] = np.rint(65535 * np.nan_to_num(share[kept])).astype(
                np.uint16
            )
    if "returnIndex" in fields:
        fields["return_number"] = fields.pop("returnIndex") + np.uint8(1)
    return fields | {"scan_index": np.full(kept.sum(), number, np.uint16)}


def _number(node: Any, path: str, default: float) -> float:
    """By name, as a file may store a structure's parts in any order."""
    for name in path.split("/"):
        if not node.isDefined(name):
            return default
        node = node[name]
    return node.scaledValue() if isinstance(node, libe57.ScaledIntegerNode) else node.value()


def _pose(scan: Any) -> tuple[Float[np.ndarray, "3 3"], list[float]]:
    quaternion = [_number(scan, f"pose/rotation/{part}", part == "w") for part in "xyzw"]
    turn = Rotation.from_quat(quaternion).as_matrix() if any(quaternion) else np.eye(3)
    return turn, [_number(scan, f"pose/translation/{axis}", 0) for axis in "xyz"]


def _limits(scan: Any, declared: Any, name: str, kind: str, values: np.ndarray) -> tuple[float, float]:
    """Those that the scan states, or else the usual range that holds its values."""
    peak = np.nanmax(values, initial=0)
    usual = next((top for top in (1, 255, 65535) if peak <= top), peak)
    if isinstance(declared, libe57.IntegerNode) and declared.maximum() <= 65535:
        usual = declared.maximum()
    low = _number(scan, f"{kind}Limits/{name}Minimum", np.nanmin(values, initial=0))
    high = _number(scan, f"{kind}Limits/{name}Maximum", usual)
    return (low, high) if high > low else (0, usual)
