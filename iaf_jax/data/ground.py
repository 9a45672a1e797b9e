"""Where the floor or the ground is, whatever stray returns lie below it. Lengths are in the network's units."""

import numpy as np
from jaxtyping import Bool, Float, Int

from iaf_jax.data.cells import cell_centers, cell_of, group_cells
from iaf_jax.data.surfaces import Planes
from iaf_jax.host import kdtree

_CELL = 0.5
_CELLS_ASKED = 37  # A disc 3.5 units wide, in which some floor nearly always shows between the furniture.
_RANK = 0.15  # Not the lowest of them, which may be a pit or a patch of reflections.
_COMPANY = 10  # A point is alone if this many points, itself included, ...
_ALONE = 3  # ... spread over this many times the usual distance.
_CLEARANCE = 0.1  # A stray is at least this far below the ground.
_DEPTH = 64  # The lowest points of a cell that may be strays.


def floor_height(xyz: Float[np.ndarray, "n 3"], scale: float = 1.0) -> float:
    """The first percentile of the heights, without strays. `scale` is metres per unit, and the rest are in metres."""
    z = xyz[:, 2]
    first, fifth, tenth = np.quantile(z, [0.01, 0.05, 0.1])
    if fifth - first < _CLEARANCE * scale:  # It lies in a level surface.
        return float(first)
    low = np.flatnonzero(z <= tenth)
    strays = low[_strays(xyz[low] / scale)]
    return float(np.quantile(np.delete(z, strays), 0.01) if len(strays) else first)


def elevation(xyz: Float[np.ndarray, "n 3"]) -> Float[np.ndarray, " n"]:
    """Height above the ground nearby, which is one level: on an upper storey it is still the lowest floor's."""
    owners, around = _cells(xyz)
    lows = np.full(len(around), np.inf, xyz.dtype)
    np.minimum.at(lows, owners, np.where(_strays(xyz, (owners, around)), np.inf, xyz[:, 2]))
    return xyz[:, 2] - _ground(lows, around)[owners]


def _cells(xyz: Float[np.ndarray, "n 3"]) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, "cells asked"]]:
    """Each point's cell, and each cell's nearest occupied ones."""
    cells = cell_of(xyz[:, :2], _CELL)
    firsts, owners = group_cells(cells)
    tree = kdtree.build(np.pad(cell_centers(cells[firsts], _CELL), ((0, 0), (0, 1))))
    return owners, kdtree.nearest(tree, None, min(_CELLS_ASKED, len(firsts)))


def _ground(lows: Float[np.ndarray, " cells"], around: Int[np.ndarray, "cells asked"]) -> Float[np.ndarray, " cells"]:
    """A cell of strays alone has an infinite low, and no say."""
    nearby = np.sort(lows[around], axis=1)
    return nearby[np.arange(len(nearby)), (_RANK * np.isfinite(nearby).sum(axis=1)).astype(int)]


def _strays(
    xyz: Float[np.ndarray, "n 3"], cells: tuple[np.ndarray, np.ndarray] | None = None
) -> Bool[np.ndarray, " n"]:
    """The points that lie alone below a solid surface. Under foliage, a lone point is the ground itself."""
    strays = np.zeros(len(xyz), bool)
    if len(xyz) < 4 * _COMPANY:
        return strays
    (owners, around), tree, z = cells or _cells(xyz), kdtree.build(xyz), xyz[:, 2]

    def company(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points = xyz[kdtree.nearest(tree, xyz[rows], _COMPANY)]
        return points, np.linalg.norm(points[:, -1] - xyz[rows], axis=1)

    reach = max(_ALONE * np.median(company(np.arange(0, len(xyz), len(xyz) // 200 + 1))[1]), 2 * _CLEARANCE)
    lows, solid = np.full(len(around), np.inf), np.zeros(len(around), bool)
    rows = np.arange(len(xyz))
    for _ in range(_DEPTH):  # Each round tries the lowest point left in each cell that has no low yet.
        lowest = np.full(len(around), np.inf)
        np.minimum.at(lowest, owners[rows], z[rows])
        tried = rows[z[rows] == lowest[owners[rows]]]
        points, spread = company(tried)
        strays[tried[spread > reach]] = True
        if not strays.any():
            return strays
        settled = tried[spread <= reach]
        lows[owners[settled]], solid[owners[settled]] = z[settled], Planes.fit(points[spread <= reach]).flat
        if not len(rows := rows[np.isinf(lows[owners[rows]]) & ~strays[rows]]):
            break
    is_solid = 4 * solid[around].sum(axis=1) > np.isfinite(lows)[around].sum(axis=1)
    return strays & is_solid[owners] & (z < _ground(lows, around)[owners] - _CLEARANCE)
