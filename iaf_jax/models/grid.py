"""Networks on nested voxel grids, whose neighbours come from sorting cells and need no search."""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

from iaf_jax import ops
from iaf_jax.host.compiling import kernel
from iaf_jax.models.contract import Geometry, Level, Network, Survey
from iaf_jax.ops.arrays import AnyArray, namespace, segment_mean
from iaf_jax.ops.voxels import Pyramid, padded_pyramid, sorted_kernel_map

_STEPS_AWAY = np.abs(np.indices((3, 3, 3)) - 1).sum(axis=0).ravel()
# Nearest first, and each tap beside its opposite, so that a list cut short stays balanced.
_TAPS = np.lexsort([np.abs(np.arange(27) - 13), _STEPS_AWAY])


def adjacent_voxels(voxels: ops.Voxels, k: int) -> ops.Indices:
    """Each voxel itself, then up to `k` - 1 of the 26 around it: those that share a face, an edge, a corner."""
    found = sorted_kernel_map(voxels.cells, voxels.valid, size=3)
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


def linked_levels(xyz: Float[AnyArray, "points 3"], pyramid: Pyramid, neighbors: Sequence[int]) -> list[Level]:
    """A level's points are the barycentres of the finer level's. `down` has each voxel's children, `up` its parent."""
    xp = namespace(xyz)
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
    return levels


class GridNetwork(Network):
    """Brings the geometry. Its options have a `voxel` size, which doubles at each level, and `neighbors` for each."""

    @property
    def depth(self) -> int:
        return len(self.options.neighbors)

    @nn.nowrap
    def link(self, xyz: Float[AnyArray, "points 3"], pyramid: Pyramid) -> list[Level]:
        return linked_levels(xyz, pyramid, self.options.neighbors)

    @nn.nowrap
    def level_sizes(self, xyz: Float[np.ndarray, "points 3"], key: UInt32[np.ndarray, " 2"]) -> tuple[int, ...]:
        return ops.nested_counts(xyz, self.options.voxel, self.depth)

    @nn.nowrap
    def geometry(
        self,
        xyz: Float[AnyArray, "points 3"],
        valid: Bool[AnyArray, " points"],
        key: UInt32[AnyArray, " 2"],
        capacities: tuple[int, ...],
    ) -> Geometry:
        return self._geometry_of(xyz, list(ops.nested_voxels(xyz, valid, self.options.voxel, capacities)), key)

    @nn.nowrap
    def survey(self, xyz: Float[np.ndarray, "points 3"], key: UInt32[np.ndarray, " 2"]) -> Survey:
        """The voxels that give the sizes are only padded later, and not found again."""
        if type(self).geometry is not GridNetwork.geometry:  # A subclass has a geometry of its own.
            return super().survey(xyz, key)
        exact = list(ops.nested_voxels(xyz, np.ones(len(xyz), bool), self.options.voxel, (None,) * self.depth))

        def geometry(xyz: np.ndarray, _: np.ndarray, key: np.ndarray, capacities: tuple[int, ...]) -> Geometry:
            return self._geometry_of(xyz, padded_pyramid(exact, len(xyz), capacities), key)

        return Survey(tuple(len(voxels.valid) for voxels, _ in exact), geometry)

    @nn.nowrap
    def _geometry_of(self, xyz: AnyArray, pyramid: Pyramid, key: AnyArray) -> Geometry:
        xp, finest = namespace(xyz), pyramid[0][0]
        overflow = xp.stack([voxels.needed > len(voxels.valid) for voxels, _ in pyramid]).any()
        return Geometry(tuple(self.link(xyz, pyramid)), xp.minimum(finest.rows, len(finest.valid) - 1), overflow, key)
