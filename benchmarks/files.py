"""Each reader and writer, beside the library that it builds on."""

import csv
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import laspy
import numpy as np

from benchmarks.inputs import Inputs
from benchmarks.measure import cost_of
from benchmarks.table import Case, Result
from benchmarks.timing import best_seconds
from iaf_jax import io

_POINTS = {"laz": 2_000_000, "las": 2_000_000, "ply": 2_000_000, "pcd": 2_000_000, "npy": 2_000_000, "xyz": 300_000}
_POINTS |= {"bin": 2_000_000, "e57": 2_000_000}


def cases(inputs: Inputs) -> Iterator[Case]:
    for extension, most in _POINTS.items():
        for work in ("Reading",) if extension == "e57" else ("Reading", "Writing"):
            for count in (most // inputs.shrink // 10, most // inputs.shrink):
                measure = partial(_measure, inputs, work, extension, count)
                yield Case(f"{work} {extension.upper()}", f"{count:,}", measure, f"{count // 10:,}")


def _measure(inputs: Inputs, work: str, extension: str, count: int) -> Result:
    """Each side reads a file into arrays of positions, or writes it again with two more fields."""
    source, target = inputs.scratch / f"{count}.{extension}", inputs.scratch / f"out.{extension}"
    if not source.exists():
        create = _write_e57 if extension == "e57" else io.write
        create(source, io.Cloud(dict(list(inputs.labelled(count).fields.items())[:6])))
    cloud, added = io.read(source), {"prediction": np.zeros(count, np.int32), "confidence": np.ones(count, np.float32)}
    name, read, write = _library(source, target, cloud, added)
    if work == "Reading":
        return Result(cost_of(lambda: io.read(source).xyz), {name: best_seconds(read)})
    return Result(cost_of(partial(io.write, target, cloud.with_fields(added))), {name: best_seconds(write)})


def _write_e57(path: Path, cloud: io.Cloud) -> None:
    import pye57

    names = "cartesianX cartesianY cartesianZ colorRed colorGreen colorBlue".split()
    with pye57.E57(str(path), mode="w") as file:
        file.write_scan_raw({name: values.copy() for name, values in zip(names, cloud.fields.values(), strict=True)})


def _library(source: Path, target: Path, cloud: io.Cloud, added: dict[str, np.ndarray]) -> tuple:
    """Each writer ends by syncing the file to disk, as ours does."""
    if source.suffix in (".las", ".laz"):
        las = laspy.read(source)

        def write_las() -> None:
            copy = laspy.LasData(las.header.copy(), las.points.copy())
            copy.add_extra_dims([laspy.ExtraBytesParams(name, values.dtype) for name, values in added.items()])
            for name, values in added.items():
                copy[name] = values
            copy.write(target)
            _sync(target)

        return "laspy", lambda: laspy.read(source).xyz, write_las
    fields = cloud.with_fields(added).fields
    if source.suffix == ".e57":
        import pye57

        return "pye57", lambda: pye57.E57(str(source)).read_scan(0, colors=True, ignore_missing_fields=True), None
    if source.suffix == ".bin":

        def write_kitti() -> None:
            points = np.stack([fields[name] for name in ("x", "y", "z", "intensity")], axis=1, dtype="<f4")
            for path, values in ((target, points), (target.with_suffix(".label"), fields["prediction"])):
                values.tofile(path)
                _sync(path)

        return "NumPy", lambda: np.fromfile(source, "<f4").reshape(-1, 4)[:, :3].astype(float), write_kitti
    if source.suffix == ".npy":

        def write_npy() -> None:
            np.save(target, np.rec.fromarrays(list(fields.values())))
            _sync(target)

        return "NumPy", lambda: np.load(source).copy(), write_npy
    if source.suffix == ".pcd":
        import pypcd4

        def write_pcd() -> None:
            pypcd4.PointCloud.from_points(list(fields.values()), list(fields), [v.dtype for v in fields.values()]).save(
                target
            )
            _sync(target)

        return "pypcd4", lambda: pypcd4.PointCloud.from_path(source).numpy(("x", "y", "z")), write_pcd
    if source.suffix == ".ply":
        row, start = (
            [(name, values.dtype) for name, values in cloud.fields.items()],
            source.read_bytes().index(b"end_header") + 11,
        )

        def read_records() -> np.ndarray:
            table = np.fromfile(source, row, offset=start)
            return np.stack([table[axis] for axis in "xyz"], axis=1)

        return "NumPy", read_records, lambda: (np.rec.fromarrays(list(fields.values())).tofile(target), _sync(target))

    def write_rows() -> None:
        with target.open("w") as file:
            csv.writer(file, delimiter=" ").writerows(
                zip(*(values.tolist() for values in fields.values()), strict=True)
            )
        _sync(target)

    return "NumPy and csv", lambda: np.loadtxt(source), write_rows


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
