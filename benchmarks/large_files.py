"""`predict` from file to file, on copies of a LAS or LAZ tile laid side by side. Unknown flags go to `predict`."""

import argparse
import tempfile
from pathlib import Path

import laspy
import numpy as np

from benchmarks.aerial import smrf
from benchmarks.measure import cost_of_command
from benchmarks.timing import best_seconds


def write_copies(las: laspy.LasData, copies: int, path: Path) -> None:
    step = [np.ptp(las.X) + 1, np.ptp(las.Y) + 1]
    with laspy.open(path, "w", header=las.header) as writer:
        for copy in range(copies):
            points = las.points.copy()
            across, along = divmod(copy, int(np.ceil(copies**0.5)))
            points.X, points.Y = points.X + across * step[0], points.Y + along * step[1]
            writer.write_points(points)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="aerial", help="or a run trained on such tiles")
    parser.add_argument("--pdal", help="the program, to time its SMRF filter too")
    parser.add_argument("--tile", type=Path, required=True)
    parser.add_argument("--points", type=int, nargs="+", default=[5_000_000, 50_000_000])
    flags, for_predict = parser.parse_known_args()
    las = laspy.read(flags.tile)
    with tempfile.TemporaryDirectory() as scratch:
        source, target = Path(scratch, "large.laz"), Path(scratch, "labelled.laz")
        for count in (len(las), *flags.points):  # Give a size twice to time it with its programs compiled.
            write_copies(las, copies := -(-count // len(las)), source)
            cost = cost_of_command("predict", f"--model={flags.model}", f"--output={target}", source, *for_predict)
            each = 1e6 * cost.seconds / (copies * len(las))
            print(f"{copies * len(las):,} points: {cost.seconds:.0f} s, {each:.2f} µs a point, {cost.megabytes:.0f} MB")
            if flags.pdal:
                seconds = best_seconds(lambda: smrf(flags.pdal, source, source.with_stem("smrf")), 1, warm_up=False)
                print(f"PDAL's SMRF: {seconds:.0f} s")


if __name__ == "__main__":
    main()
