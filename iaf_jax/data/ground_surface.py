"""The surface through the points that are labelled as ground, and each point's height above it."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Float32

from iaf_jax.data.cells import cell_centers, cell_of, group_cells
from iaf_jax.host import kdtree
from iaf_jax.host.compiling import kernel
from iaf_jax.runtime.threads import in_parts

_CELLS = (1.0, 3.0, 9.0, 27.0)  # In metres. Each size serves the places that are too far from ground for the last.
_NEAR = 2  # Cells.
_SEEDS = 9


class Heights(NamedTuple):
    above: Float32[np.ndarray, " n"]  # NaN if there is no ground at all.
    doubt: Float32[np.ndarray, " n"]  # How far out the surface may be there, being rough or far from any ground.


def heights_above_ground(
    xyz: Float[np.ndarray, "n 3"], is_ground: Bool[np.ndarray, " n"], origin: Float[np.ndarray, " 3"]
) -> Heights:
    """Each cell gets a plane through the lowest ground points of the cells around it. `origin` places the grid."""
    if not is_ground.any():
        return Heights(*np.full((2, len(xyz)), np.nan, np.float32))
    shift = origin[:2] % _CELLS[-1]
    firsts, owners = group_cells(cells := cell_of(np.asfortranarray(xyz[:, :2]) + shift, _CELLS[0]))
    centers = np.pad(cell_centers(cells[firsts], _CELLS[0]) - shift, ((0, 0), (0, 1)))
    seeds = xyz[lowest_rows(xyz[:, 2], owners, is_ground, len(firsts))]
    planes, gaps = _planes(seeds, centers, _SEEDS)
    for finer, cell in pairwise(_CELLS):  # Thinned, the nearest seeds lie all around a building, not along one wall.
        if (far := gaps > _NEAR * finer).any():
            seeds = seeds[group_cells(cell_of(seeds[:, :2] + shift, cell))[0]]
            planes[far] = _planes(seeds, centers[far], 3 * _SEEDS)[0]
    planes[:, 3] += 0.03 * (gaps - 1).clip(0)
    return Heights(*_above_planes(xyz, owners, centers, planes))


def _planes(
    seeds: Float[np.ndarray, "seeds 3"], centers: Float[np.ndarray, "n 3"], count: int
) -> tuple[Float[np.ndarray, "n 4"], Float[np.ndarray, " n"]]:
    """At each centre: the height, two slopes and the misfit. Then the distance to the nearest seed."""
    nearest = kdtree.nearest(kdtree.build(seeds * [1, 1, 0]), centers, min(count, len(seeds)))
    fits = np.empty((len(centers), 5))
    in_parts(lambda part: _fit_planes(seeds, nearest[part], centers[part], fits[part]), len(centers), 50_000)
    return fits[:, :4], fits[:, 4]


@kernel
def lowest_rows(z: np.ndarray, owners: np.ndarray, eligible: np.ndarray, cells: int) -> np.ndarray:
    """The lowest eligible row of each cell that has one."""
    rows = np.full(cells, -1)
    for row, cell in enumerate(owners):
        if eligible[row] and (rows[cell] < 0 or z[row] < z[rows[cell]]):
            rows[cell] = row
    return rows[rows >= 0]


@kernel
def _fit_planes(seeds: np.ndarray, nearest: np.ndarray, centers: np.ndarray, fits: np.ndarray) -> None:
    for cell in range(len(centers)):
        base, closest = seeds[nearest[cell, 0], 2], np.inf
        total = x = y = z = xx = xy = yy = xz = yz = zz = 0.0
        for seed in nearest[cell]:
            a, b, c = seeds[seed, 0] - centers[cell, 0], seeds[seed, 1] - centers[cell, 1], seeds[seed, 2] - base
            weight, closest = 1 / (a * a + b * b + 0.25), min(closest, a * a + b * b)
            total, x, y, z = total + weight, x + weight * a, y + weight * b, z + weight * c
            xx, xy, yy = xx + weight * a * a, xy + weight * a * b, yy + weight * b * b
            xz, yz, zz = xz + weight * a * c, yz + weight * b * c, zz + weight * c * c
        x, y, z = x / total, y / total, z / total
        damping = 0.001 + 0.005 * (x * x + y * y)  # A slope is not carried far beyond the seeds that show it.
        xx, xy, yy = xx / total - x * x + damping, xy / total - x * y, yy / total - y * y + damping
        xz, yz, zz = xz / total - x * z, yz / total - y * z, zz / total - z * z
        east, north = (xz * yy - yz * xy) / (xx * yy - xy * xy), (yz * xx - xz * xy) / (xx * yy - xy * xy)
        misfit = max(zz - east * xz - north * yz - damping * (east**2 + north**2), 0.0)
        fits[cell] = base + z - east * x - north * y, east, north, np.sqrt(misfit), np.sqrt(closest)


@kernel
def _above_planes(xyz: np.ndarray, owners: np.ndarray, centers: np.ndarray, planes: np.ndarray) -> tuple:
    above, doubt = np.empty(len(xyz), np.float32), np.empty(len(xyz), np.float32)
    for row, cell in enumerate(owners):
        x, y = xyz[row, 0] - centers[cell, 0], xyz[row, 1] - centers[cell, 1]
        above[row] = xyz[row, 2] - planes[cell, 0] - planes[cell, 1] * x - planes[cell, 2] * y
        doubt[row] = planes[cell, 3]
    return above, doubt
