"""Thinning a scan to the nodes on which its dabs are spread: all of a small scan, and a large one around its dabs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Float64, Int, Int32, Int64
from scipy import sparse

from iaf_jax.data.cells import cell_of, group_cells
from iaf_jax.host import kdtree
from iaf_jax.io import CHUNK_POINTS

VOXEL = 0.03  # Like every length in this package, in units of the scan's scale, which is 1 m in a room.
NO_NODE = -1
_MOST_NODES = 1_000_000  # These fill about 1.5 GB ...
_POINTS_PER_NODE = 40  # ... of which this many of a scan's points take one's share ...
_FEWEST_NODES = 500_000  # ... but no scan gets fewer than this.
_ANCHORS = 200  # Of each class's painted points. The nodes are those nearest to one.


class Nodes(NamedTuple):
    rows: Int64[np.ndarray, " nodes"]  # The point of the scan that stands for each.
    owners: Int32[np.ndarray, " n"]  # Each point's node, or `NO_NODE`.

    @staticmethod
    def of(xyz: Float[np.ndarray, "n 3"], order: Int64[np.ndarray, " m"], scale: float, most: int) -> "Nodes":
        """Takes points in this order until there are `most` nodes."""
        origin, rows, reached = xyz[order[0]], order[:0], 0
        while reached < len(order) and len(rows) <= most:
            rows = np.r_[rows, order[reached : (reached := reached + CHUNK_POINTS)]]
            rows = rows[np.sort(group_cells(cell_of(xyz[rows] - origin, VOXEL * scale))[0])]
        if len(rows) > most:
            order, rows = order[: np.argmax(order == rows[most])], rows[:most]
        rows = rows[group_cells(cell_of(xyz[rows] - origin, VOXEL * scale))[0]]  # Neighbours are then near in memory.
        owners, tree = np.full(len(xyz), NO_NODE, np.int32), kdtree.build(xyz[rows] - origin)
        for part in np.split(order, range(CHUNK_POINTS, len(order), CHUNK_POINTS)):
            owners[part] = kdtree.nearest(tree, xyz[part] - origin, 1)[:, 0]
        owners[rows] = np.arange(len(rows))
        return Nodes(rows, owners)

    def means(self, values: np.ndarray) -> Float64[np.ndarray, "nodes *width"]:
        """Of the points' values."""
        return self._means(lambda rows: np.nan_to_num(values[rows].astype(np.float64), posinf=0, neginf=0))

    def shares(self, numbers: Int[np.ndarray, " n"], classes: int) -> Float[np.ndarray, "nodes classes"]:
        """Of each node's points, those with each class number."""
        return self._means(lambda rows: (numbers[rows, None] == np.arange(classes)).astype(np.float32))

    def _means(self, values_of: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """A part at a time, as a copy of a large scan's values would not fit."""
        sums: Any = 0
        counts = np.zeros(len(self.rows), np.float32)
        for start in range(0, len(self.owners), CHUNK_POINTS):
            rows = start + np.flatnonzero(self.owners[start : start + CHUNK_POINTS] != NO_NODE)
            members = _membership(self.owners[rows], len(self.rows))
            sums += members @ values_of(rows)
            counts += members.sum(axis=1)
        return (sums.T / counts).T


def most_nodes(points: int) -> int:
    return max(_FEWEST_NODES, _MOST_NODES - points // _POINTS_PER_NODE)


def _membership(groups: Int[np.ndarray, " n"], count: int) -> sparse.csc_array:
    return sparse.csc_array(
        (np.ones(len(groups), np.float32), groups, np.arange(len(groups) + 1)), (count, len(groups))
    )


def group_means(groups: Int[np.ndarray, " n"], values: Float[np.ndarray, "n width"]) -> Float[np.ndarray, "_ width"]:
    """Groups are numbered from 0, and none is empty."""
    sizes = np.bincount(groups).astype(np.float32)
    return _membership(groups, len(sizes)) @ values / sizes[:, None]


def outwards(xyz: Float[np.ndarray, "n 3"], painted: Int[np.ndarray, " n"]) -> Int64[np.ndarray, " finite"]:
    """The points that have a position, from the nearest to a dab to the farthest. Unpainted ones are negative."""
    rows = np.flatnonzero(painted >= 0)
    by_class = (rows[painted[rows] == each] for each in np.unique(painted[rows]))
    anchors = xyz[np.sort(np.concatenate([own[:: len(own) // _ANCHORS + 1] for own in by_class]))]
    origin, distance = anchors[0], np.full(len(xyz), np.inf, np.float32)
    tree = kdtree.build(anchors - origin)
    for start in range(0, len(xyz), CHUNK_POINTS):
        part = start + np.flatnonzero(np.isfinite(xyz[start : start + CHUNK_POINTS]).all(axis=1))
        if len(part):
            distance[part] = np.linalg.norm(
                xyz[part] - anchors[kdtree.nearest(tree, xyz[part] - origin, 1)[:, 0]], axis=1
            )
    return np.argsort(distance, kind="stable")[: np.isfinite(distance).sum()]
