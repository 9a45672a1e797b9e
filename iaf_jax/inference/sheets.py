"""Telling roofs from ground by their edges, which may lie further off than the network sees.

A sheet is a connected stretch of the scan's lowest surface that has one label. A roof has walls around it, so a
"roof" that runs smoothly into the ground is ground, and "ground" that runs smoothly into a high roof is a roof.
"""

import numpy as np
from jaxtyping import Bool, Float, Int

from iaf_jax.data.cells import cell_of, group_cells
from iaf_jax.data.ground_surface import lowest_rows
from iaf_jax.host import kdtree
from iaf_jax.host.compiling import kernel

_CELL = 2.0  # In metres, as are the next few.
_SMOOTH = 0.3  # Neighbours are on one surface if they differ in height by less than this ...
_GRADE = 0.2  # ... and this much for each metre between them.
_ALOFT = 1.5  # False ground stands this far above all the true ground around its roof.
_NEIGHBORS = 9
_OPEN_GROUND = 25  # Cells. A smaller sheet may be a speck on a roof.
_FEWEST_WALLS = 0.35  # The share of a roof's edge that drops to the ground.
_LEAST_CONTACT = 0.08  # The share of false ground's edge that runs smoothly into a roof.


def mistaken(
    xyz: Float[np.ndarray, "n 3"],
    is_ground: Bool[np.ndarray, " n"],
    is_roof: Bool[np.ndarray, " n"],
    origin: Float[np.ndarray, " 3"],
) -> Bool[np.ndarray, " n"]:
    """The points that have one of these two labels and should have the other. `origin` places the grid."""
    firsts, owners = group_cells(cell_of(np.asfortranarray(xyz[:, :2]) + origin[:2] % _CELL, _CELL))
    rows = lowest_rows(xyz[:, 2], owners, is_ground | is_roof, len(firsts))
    if (roof := is_roof[rows]).all() or not roof.any():
        return np.zeros(len(xyz), bool)
    plan = xyz[rows] * [1, 1, 0]
    near = kdtree.nearest(kdtree.build(plan), plan, min(_NEIGHBORS, len(rows)))
    z, gaps = xyz[rows, 2], np.hypot(*(plan[near, axis] - plan[:, [axis]] for axis in range(2)))
    smooth = abs(z[:, None] - z[near]) < _SMOOTH + _GRADE * gaps
    sheets = _components(near, (roof[:, None] == roof[near]) & (smooth | roof[:, None]))
    wrong = _wrong_sheets(sheets, roof, near, z, smooth)[sheets]
    # A sheet's ragged edge reaches into the cells beside it.
    becomes = np.zeros((2, len(firsts)), bool)
    for label, cells in zip((True, False), becomes, strict=True):
        cells[owners[rows[near[smooth & (wrong & (roof == label))[:, None]]]]] = True
    return (is_roof & becomes[0][owners]) | (is_ground & becomes[1][owners])


def _wrong_sheets(
    sheets: Int[np.ndarray, " cells"],
    roof: Bool[np.ndarray, " cells"],
    near: Int[np.ndarray, "cells k"],
    z: Float[np.ndarray, " cells"],
    smooth: Bool[np.ndarray, "cells k"],
) -> Bool[np.ndarray, " cells"]:
    """By the number of each, which is that of one of its cells."""
    cell, slot = np.nonzero(sheets[:, None] != sheets[near])
    other, level = near[cell, slot], smooth[cell, slot]
    own, theirs = sheets[cell], sheets[other]

    def total(values: np.ndarray) -> Float[np.ndarray, " cells"]:
        return np.bincount(own, values, len(sheets))

    edges, sizes = total(np.ones(len(own))), np.bincount(sheets, minlength=len(sheets))
    no_roof = roof & (total(~level & (z[cell] > z[other])) < _FEWEST_WALLS * edges)
    contact = level & (roof & ~no_roof)[theirs] & (sizes[theirs] > sizes[own] / 2)
    suspect = ~roof & (total(contact) > _LEAST_CONTACT * edges)
    # A terrace may meet a roof too, but the hillside then reaches as high.
    hillside, is_open = np.full(len(sheets), -np.inf), (~roof & ~suspect & (sizes >= _OPEN_GROUND))[theirs]
    np.maximum.at(hillside, own[is_open], z[other[is_open]])
    is_aloft = np.isfinite(hillside[theirs]) & (z[cell] > hillside[theirs] + _ALOFT)
    return no_roof | (suspect & (total(contact & is_aloft) > _LEAST_CONTACT * edges))


@kernel
def _components(near: np.ndarray, linked: np.ndarray) -> np.ndarray:
    """For each row, the least one that a chain of links joins it to."""
    parents = np.arange(len(near))
    for row in range(len(near)):
        for slot in range(near.shape[1]):
            first, second = row, near[row, slot] if linked[row, slot] else row
            while parents[first] != parents[second]:  # Rem's union, in which a parent is never the greater.
                if parents[first] < parents[second]:
                    first, second = second, first
                above, parents[first] = parents[first], parents[second]
                first = above
    for row in range(len(near)):
        parents[row] = parents[parents[row]]
    return parents
