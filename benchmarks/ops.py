"""KNN and FPS, on the host and under jit, beside SciPy, pykdtree and fpsample."""

import jax
import numpy as np
from scipy.spatial import cKDTree

from benchmarks.common import load_room, parser, run_peer, show, tiled
from benchmarks.timing import best_seconds
from iaf_jax import ops


def time_searches(xyz: np.ndarray, k: int, python: str | None) -> None:
    count, valid, repeats = len(xyz), np.ones(len(xyz), bool), 3 if len(xyz) < 500_000 else 1
    peers = run_peer(python, "searches", xyz=xyz, k=k)
    trees = {"SciPy": best_seconds(lambda: cKDTree(xyz).query(xyz, k), repeats, False), "pykdtree": peers.get("knn")}
    for place, points in (("host, 1 thread", xyz), ("jit", jax.numpy.asarray(xyz))):
        seconds = best_seconds(lambda points=points: jax.block_until_ready(ops.knn(points, valid, k=k)), repeats)
        show(f"KNN, {count:,} points, k = {k}, {place}", seconds, trees)
        if count <= 100_000:
            seconds = best_seconds(
                lambda points=points: jax.block_until_ready(ops.fps(points, valid, count=count // 4)), 1
            )
            show(f"FPS of a quarter, {count:,} points, {place}", seconds, {"fpsample": peers.get("fps")})


if __name__ == "__main__":
    flags = parser(__doc__).parse_args()
    room = load_room(flags.scan)
    for count, k in ((8192, 32), (100_000, 16), (1_000_000, 16)):
        time_searches(tiled(room, count)[0].astype(np.float32), k, flags.peers)
