"""`score` as a whole process, with all nine IPBM figures, beside SciPy's kd-tree queries alone."""

import tempfile
from pathlib import Path

import numpy as np
from scipy.spatial import cKDTree

from benchmarks.common import load_room, parser, run_command, show, tiled
from benchmarks.timing import best_seconds
from iaf_jax import io


def scipy_queries(xyz: np.ndarray) -> None:
    tree = cKDTree(xyz)
    for start in range(0, len(xyz), 10_000):
        tree.query(xyz[start : start + 10_000], 500, workers=-1)


def main() -> None:
    room = load_room(parser(__doc__).parse_args().scan)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "room.ply")
        for count in (1000, 1_000_000, 10_000_000):  # The first only fills Numba's cache.
            xyz, rows = tiled(room, count)
            truth = room.labels()[rows].astype(np.uint8)
            wrong = np.sin(3 * xyz).sum(axis=1) > 1.2  # Blobs over about a sixth of the scene.
            columns = (*xyz.astype(np.float32).T, *room.rgb[rows].T, truth, truth + wrong)
            io.write(path, io.Cloud(dict(zip("x y z red green blue label prediction".split(), columns, strict=True))))
            seconds, peak, _ = run_command("score", f"--truth={path}", f"--prediction={path}")
            peer = best_seconds(lambda xyz=xyz: scipy_queries(xyz), 1, False) if count == 1_000_000 else None
            if count > 1000:
                show(
                    f"score, {count:,} points",
                    seconds,
                    {"SciPy's queries": peer},
                    [f"{1e6 * seconds / count:.2f} µs a point", f"{peak:.2f} GB"],
                )


if __name__ == "__main__":
    main()
