"""Nested grids, whose neighbours come from sorting cells and need no search."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

from iaf_jax import ops
from iaf_jax.host.compiling import kernel
from iaf_jax.models.contract import Geometry, Level
from iaf_jax.ops.arrays import AnyArray, namespace, segment_mean

_STEPS_AWAY = np.abs(np.indices((3, 3, 3)) - 1).sum(axis=0).ravel()
# Nearest first, and each tap beside its opposite, so that a list cut short stays balanced.
_TAPS = np.lexsort([np.abs(np.arange(27) - 13), _STEPS_AWAY])


def adjacent_voxels(voxels: ops.Voxels, k: int) -> ops.Indices:
    """Each voxel itself, then up to `k` - 1 of the 26 around it: those that share a face, an edge, a corner."""
    found = ops.kernel_map(voxels.cells, voxels.valid, size=3)
    return _first_found(found, len(found), _TAPS, k)


def _first_found(found: Int[AnyArray, "n taps"], absent: int, taps: Int[np.ndarray, " taps"], k: int) -> ops.Indices:
    """Each row's first `k` entries that are not `absent`, reading its columns in the order of `taps`."""
    if isinstance(found, np.ndarray):
        return ops.Indices(*_compact(found, absent, taps, k))
    found = found[:, taps]
    in_slot = (found < absent)[:, None] & (
        jnp.cumsum(found < absent, axis=1)[:, None] == np.arange(1, k + 1)[None, :, None]
    )
    return ops.Indices(jnp.where(in_slot, found[:, None], 0).sum(axis=-1), in_slot.any(axis=-1))


@kernel
def _compact(found: np.ndarray, absent: int, taps: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    index, valid, line = (
        np.empty((len(found), k), np.int32),
        np.empty((len(found), k), np.bool_),
        np.zeros(28, np.int32),
    )
    for row in range(len(found)):
        count = 0
        for tap in taps:
            line[count] = found[row, tap]
            count += found[row, tap] < absent
        for slot in range(k):
            index[row, slot], valid[row, slot] = line[slot] * (slot < count), slot < count
    return index, valid


def grid_geometry(
    xyz: Float[AnyArray, "points 3"],
    valid: Bool[AnyArray, " points"],
    key: UInt32[AnyArray, " 2"],
    voxel: float,
    capacities: tuple[int, ...],
    neighbors: tuple[int, ...],
) -> Geometry:
    """A level's points are the barycentres of the finer level's. `down` has each voxel's children, `up` its parent."""
    xp, pyramid = namespace(xyz), list(ops.nested_voxels(xyz, valid, voxel, capacities))
    levels: list[Level] = []
    for (voxels, nesting), k in zip(pyramid, neighbors, strict=True):
        source, down = voxels.first, None
        if nesting is None:
            points = xp.where(voxels.valid[:, None], ops.gather(xyz, source), 0)
        else:
            finer, capacity = levels[-1], len(source)
            points, source = segment_mean(finer.xyz, voxels.rows, capacity)[0], ops.gather(finer.source, source)
            down = _first_found(nesting.children.reshape(-1, 8), len(finer.xyz), np.arange(8), 8)
            parents = xp.minimum(voxels.rows, capacity - 1)[:, None]
            levels[-1] = finer._replace(up=ops.Interpolation(parents, finer.valid[:, None].astype(xyz.dtype)))
        levels.append(Level(points, voxels.valid, source, adjacent_voxels(voxels, k), down))
    overflow = (xp.stack([voxels.needed for voxels, _ in pyramid]) > xp.asarray(capacities)).any()
    return Geometry(tuple(levels), xp.minimum(pyramid[0][0].rows, capacities[0] - 1), overflow, key)
