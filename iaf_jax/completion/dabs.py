"""The painted nodes, grouped into dabs. A dab, not a point, is one piece of evidence."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from iaf_jax.completion.nodes import group_means
from iaf_jax.data.cells import cell_of, group_cells
from iaf_jax.host import kdtree

RADIUS = 0.15  # Of a usual dab.
_CELL = 0.07
_WIDEST = 8 * RADIUS  # A larger painted area counts as several dabs.
_MOST_PER_CLASS = 3000  # Nodes to learn from.


class Dabs(NamedTuple):
    nodes: Int[np.ndarray, " m"]
    owners: Int[np.ndarray, " m"]  # Each of those nodes' dab.
    classes: Int[np.ndarray, " dabs"]

    @staticmethod
    def of(xyz: Float[np.ndarray, "n 3"], painted: Int[np.ndarray, " n"]) -> "Dabs":
        rng, nodes, owners, classes = np.random.default_rng(0), [], [], list[int]()
        for number in np.unique(painted[painted >= 0]):
            rows = np.flatnonzero(painted == number)
            patches = _patches(xyz[rows])
            kept = np.sort(rng.permutation(len(rows))[:_MOST_PER_CLASS])
            found, patches = np.unique(patches[kept], return_inverse=True)
            nodes.append(rows[kept])
            owners.append(len(classes) + patches)
            classes += [number] * len(found)
        return Dabs(np.concatenate(nodes), np.concatenate(owners), np.array(classes))

    def means(self, values: Float[np.ndarray, "m width"]) -> Float[np.ndarray, "dabs width"]:
        return group_means(self.owners, values)

    def select(self, kept: Bool[np.ndarray, " dabs"]) -> "Dabs":
        rows = kept[self.owners]
        return Dabs(self.nodes[rows], (np.cumsum(kept) - 1)[self.owners[rows]], self.classes[kept])

    def middle(self, xyz: Float[np.ndarray, "n 3"], dab: int) -> int:
        nodes = self.nodes[self.owners == dab]
        return nodes[np.linalg.norm(xyz[nodes] - xyz[nodes].mean(axis=0), axis=1).argmin()]


def _patches(xyz: Float[np.ndarray, "n 3"]) -> Int[np.ndarray, " n"]:
    firsts, cells = group_cells(cell_of(xyz, _CELL))
    spots = xyz[firsts]
    near = kdtree.nearest(kdtree.build(spots), None, min(12, len(spots)))
    here, slots = np.nonzero(np.linalg.norm(spots[near] - spots[:, None], axis=-1) < RADIUS)
    touching = sparse.coo_array((np.ones(len(here)), (here, near[here, slots])), (len(spots), len(spots)))
    parts = connected_components(touching, directed=False)[1][cells]
    blocks = cell_of(xyz - group_means(parts, xyz)[parts] + _WIDEST / 2, _WIDEST)
    return group_cells(np.c_[parts, group_cells(blocks)[1]])[1]
