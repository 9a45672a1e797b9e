"""Each op, on the host and under jit, and the searches as exported programs have them."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from benchmarks.inputs import Inputs
from benchmarks.measure import cost_of
from benchmarks.table import Case, Result
from iaf_jax import io, ops
from iaf_jax.ops.arrays import on_cpu

_SEARCHES = ("knn", "fps")
_ON_HOST_TOO = (*_SEARCHES, "three_nearest", "neighborhood_eigenvalues", "voxelize", "kernel_map")
_OPS = (*_ON_HOST_TOO, "top_k", "extract_regions", "neighbor_max", "attention", "strided_conv", "transposed_conv")
_CONVOLUTIONS = ((15_300, 32), (153_000, 32), (153_000, 96), (36_000, 128), (8000, 256))
_WIDTH, _KEYS, _VOXEL = 32, 512, 0.05


def cases(inputs: Inputs) -> Iterator[Case]:
    small, medium, large = (count // inputs.shrink for count in (8192, 100_000, 1_000_000))
    clouds = [
        (f"{small:,}, k = 32", lambda: inputs.thinned(0.02, small)[0], 32, _SEARCHES),
        (f"{medium:,}", lambda: inputs.tiled(medium)[0], 16, _OPS),
        (f"{large:,}", lambda: inputs.tiled(large)[0], 16, _OPS),
        (f"{medium:,}, uneven", lambda: inputs.uneven(medium), 16, _SEARCHES),
        *((scan.stem, lambda scan=scan: io.read(scan).xyz[:large], 16, _SEARCHES) for scan in inputs.scans),
    ]
    for given, make, k, names in clouds:
        cloud = cache(lambda make=make: ((xyz := make()) - xyz.min(axis=0)).astype(np.float32))
        peers = cache(lambda name, cloud=cloud, k=k: inputs.run_peers("op", name=name, xyz=cloud(), k=k).get(name, {}))
        for name in names:
            exported = name in _SEARCHES and on_cpu()
            for place in ("host",) * (name in _ON_HOST_TOO) + ("jit",) + ("exported",) * exported:
                measure = partial(_measure, name, place, cloud, k, peers)
                yield Case(f"`{name}`, {place}", given, measure, f"{medium:,}" if given == f"{large:,}" else "")
    for count, width in ((count // inputs.shrink, width) for count, width in _CONVOLUTIONS):
        measure = partial(_convolution, inputs, count, width)
        yield Case("`submanifold_conv`", f"{count:,} × {width}", measure, f"{count // 10:,} × {width}")


def _measure(name: str, place: str, cloud: Callable[[], np.ndarray], k: int, peers: Callable[[str], dict]) -> Result:
    call, arrays, flops = _call(name, cloud(), k)
    if place == "exported":  # Plain XLA, with no kernel.
        call = jax.export.export(jax.jit(lambda *given, search=call: search(*given).index))(*arrays).call
    cost = cost_of(call, *arrays) if place == "host" else cost_of(jax.jit(call), *jax.device_put(arrays))
    return Result(cost, peers(name), flops)


def _call(name: str, xyz: np.ndarray, k: int) -> tuple[Callable[..., Any], tuple, float]:
    """The op with its options, its arrays, and the operations in its matrix products."""
    op, count, valid = getattr(ops, name), len(xyz), np.ones(len(xyz), bool)
    random = partial(np.random.default_rng(0).random, dtype=np.float32)
    match name:
        case "knn":
            return partial(op, k=k), (xyz, valid), 0
        case "fps":
            return partial(op, count=count // 4), (xyz, valid), 0
        case "three_nearest":
            return op, (xyz[::4], valid[::4], xyz, valid), 0
        case "neighborhood_eigenvalues":
            return op, (xyz, ops.knn(xyz, valid, k=k)), 0
        case "top_k":
            return partial(op, k=count // 4), (random(count), valid), 0
        case "extract_regions":
            return partial(op, size=200, groups=13), (xyz, (4 * xyz[:, 2]).astype(np.int32) % 13, valid), 0
        case "neighbor_max":
            return op, (random((count, _WIDTH)), ops.knn(xyz, valid, k=k).index), 0
        case "attention":
            arrays = (random((count, _WIDTH)), *random((2, _KEYS, _WIDTH)), np.ones(_KEYS, bool))
            return op, arrays, 4 * count * _KEYS * _WIDTH
        case "voxelize":
            return partial(op, capacity=count), (ops.cells_at(xyz, valid, _VOXEL), valid), 0
    (fine, _), (coarse, nesting) = ops.nested_voxels(xyz, valid, _VOXEL, ops.nested_counts(xyz, _VOXEL, 2))
    if name == "kernel_map":
        return partial(op, size=3), (fine.cells, fine.valid), 0
    x = random((len((fine if name == "strided_conv" else coarse).cells), _WIDTH))
    return op, (x, random((8 * _WIDTH, _WIDTH)), nesting), 2 * len(fine.cells) * _WIDTH**2


def _convolution(inputs: Inputs, count: int, width: int) -> Result:
    """With its kernel map already built."""
    cells = np.floor(inputs.thinned(0.08, count)[0] / 0.08).astype(np.int32)
    taps, rng = ops.kernel_map(cells, np.ones(count, bool), size=3), np.random.default_rng(0)
    x, weight = rng.random((count, width), np.float32).astype(inputs.dtype), rng.random((27 * width, width), np.float32)
    cost = cost_of(jax.jit(ops.submanifold_conv), *jax.device_put((x, weight, taps)))
    peers = inputs.run_peers("sparse_convolution", cells=cells - cells.min(axis=0), width=width).get("forward", {})
    return Result(cost, peers, 2 * (taps < count).sum() * width**2, f"{np.mean(taps < count):.0%} of taps occupied")
