"""Reading and writing beside the libraries alone and, given a run, labelling large LAZ files from file to file."""

import csv
import os
import tempfile
from pathlib import Path

import laspy
import numpy as np
import pypcd4

from benchmarks.common import load_room, parser, run_command, show, tiled
from benchmarks.timing import best_seconds
from iaf_jax import io


def time_formats(room: io.Cloud, scratch: Path) -> None:
    """Each side reads a file into arrays of positions, or writes it again with two more fields."""
    for extension, count in (
        ("laz", 2_000_000),
        ("las", 2_000_000),
        ("ply", 2_000_000),
        ("pcd", 2_000_000),
        ("xyz", 300_000),
    ):
        xyz, rows = tiled(room, count)
        source, target = scratch / f"in.{extension}", scratch / f"out.{extension}"
        columns = (*np.round(xyz, 3).T, *room.rgb[rows].T)
        io.write(source, io.Cloud(dict(zip("x y z red green blue".split(), columns, strict=True))))
        added = {"prediction": np.zeros(count, np.int32), "confidence": np.ones(count, np.float32)}
        name, read, write = _library(source, target, io.read(source), added)
        seconds = best_seconds(lambda source=source: io.read(source).xyz)
        show(f"Reading {count:,} points of {extension}", seconds, {name: best_seconds(read)})
        labelled = io.read(source).with_fields(added)
        seconds = best_seconds(lambda target=target, labelled=labelled: io.write(target, labelled))
        show(f"Writing {count:,} points of {extension}", seconds, {name: best_seconds(write)})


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
    if source.suffix == ".pcd":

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


def time_large_files(workdir: Path, tile: Path, counts: list[int], scratch: Path, options: list[str]) -> None:
    """Lays copies of a LAS or LAZ tile side by side."""
    las = laspy.read(tile)
    step = [np.ptp(las.X) + 1, np.ptp(las.Y) + 1]
    for count in (len(las), *counts):  # The first only fills the compilation cache.
        copies = -(-count // len(las))
        with laspy.open(scratch / "large.laz", "w", header=las.header) as writer:
            for copy in range(copies):
                points = las.points.copy()
                across, along = divmod(copy, int(np.ceil(copies**0.5)))
                points.X, points.Y = points.X + across * step[0], points.Y + along * step[1]
                writer.write_points(points)
        seconds, peak, _ = run_command(
            "predict", f"--workdir={workdir}", f"--output={scratch / 'out.laz'}", scratch / "large.laz", *options
        )
        total = copies * len(las)
        show(
            f"predict, {total:,} points of LAZ",
            seconds,
            remarks=[f"{1e6 * seconds / total:.2f} µs a point", f"{peak:.2f} GB"],
        )


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--workdir", type=Path, help="a run trained on aerial tiles")
    arguments.add_argument("--tile", type=Path, help="one such tile")
    arguments.add_argument("--points", type=int, nargs="+", default=[5_000_000, 50_000_000])
    flags, for_predict = arguments.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        if flags.workdir:
            time_large_files(flags.workdir, flags.tile, flags.points, Path(folder), for_predict)
        else:
            time_formats(load_room(flags.scan), Path(folder))
