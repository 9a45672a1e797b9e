"""Point Transformer beside Open3D-ML, sparse convolution beside spconv, and the region module's overhead."""

import jax
import numpy as np

from benchmarks.common import load_room, parser, run_peer, show, tiled
from benchmarks.networks import Bench
from benchmarks.timing import best_seconds
from iaf_jax import io, ops
from iaf_jax.data.cells import cell_of, group_cells
from iaf_jax.models.contract import Level
from iaf_jax.models.norm import Mode
from iaf_jax.models.regions.network import RegionModule
from iaf_jax.settings.presets import preset


def thinned(room: io.Cloud, voxel: float, count: int) -> tuple[np.ndarray, np.ndarray]:
    """`count` points, one per voxel, from as many copies of the room as that takes. Also the rows they copy."""
    per_copy = len(group_cells(cell_of(room.xyz, voxel))[0])
    xyz, rows = tiled(room, len(room) * (2 + count // per_copy))
    kept = group_cells(np.floor(xyz / voxel).astype(np.int64))[0][:count]
    return xyz[kept], rows[kept]


def point_transformer(room: io.Cloud, python: str | None) -> None:
    xyz, rows = thinned(room, 0.04, 37_501)
    xyz, rgb = xyz.astype(np.float32), room.rgb[rows] / np.float32(255)
    peer, bench = (
        run_peer(python, "point_transformer", xyz=xyz, rgb=rgb),
        Bench(preset("point_transformer"), xyz[None], rgb[None]),
    )
    for work, measure in (("inference", bench.inference_seconds), ("training", bench.training_seconds)):
        show(f"Point Transformer {work}, 37,501 points", measure(), {"Open3D-ML": peer.get(work)})


def sparse_convolution(room: io.Cloud, python: str | None) -> None:
    rng, convolve = np.random.default_rng(0), jax.jit(ops.submanifold_conv)
    for count, width in ((153_000, 32), (153_000, 96), (36_000, 128), (8000, 256)):
        cells = np.floor(thinned(room, 0.08, count)[0] / 0.08).astype(np.int32)
        taps = ops.kernel_map(cells, np.ones(count, bool), size=3)
        x, weight = rng.random((count, width), np.float32), rng.random((27 * width, width), np.float32)
        arrays = jax.device_put((x, weight, taps, ops.kernel_pairs(taps)))
        seconds = best_seconds(lambda arrays=arrays: convolve(*arrays).block_until_ready())
        peer = run_peer(python, "sparse_convolution", cells=cells - cells.min(axis=0), width=width)
        show(
            f"3³ convolution, {count:,} x {width}",
            seconds,
            {"spconv": peer.get("forward")},
            [f"{np.mean(taps < count):.0%} of taps occupied"],
        )


def region_module(room: io.Cloud, python: str | None) -> None:
    """The module runs on the true labels, so that it meets as many groups as after training."""
    settings, count = preset("minkunet34c", "scannet"), 150_000
    xyz, rows = thinned(room, 0.02, count)
    backbone = Bench(settings, xyz[None], room.rgb[rows][None] / 255, 20).inference_seconds(1)
    module = RegionModule(preset("refl_minkunet34c", "scannet").model, Mode(False, "float32", None))
    level = Level(xyz[None].astype(np.float32), np.ones((1, count), bool), None, None)
    inputs = jax.device_put(
        (np.ones((1, count, 96), np.float32), np.eye(20, dtype=np.float32)[room.labels()[rows] % 20][None], level)
    )
    variables, apply = jax.jit(module.init)(jax.random.key(0), *inputs), jax.jit(lambda *a: module.apply(*a)[0])
    seconds = best_seconds(lambda: apply(variables, *inputs).block_until_ready())
    show(f"MinkUNet34C inference, {count:,} voxels", backbone)
    show("The region module on top", seconds, remarks=[f"{seconds / backbone:.1%}"])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (point_transformer, sparse_convolution, region_module)}
    arguments = parser(__doc__)
    arguments.add_argument("--only", choices=parts)
    flags = arguments.parse_args()
    for name in [flags.only] if flags.only else parts:
        parts[name](load_room(flags.scan), flags.peers)
