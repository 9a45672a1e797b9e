"""Placing crops until every part of a scene has been near the middle of enough of them."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float64, UInt64

from iaf_jax.data.cells import CellIndex, cell_centers, cell_hash, cell_of, group_cells
from iaf_jax.inputs.crops import Cropper

MIDDLE = {"column": 0.75, "sphere": 0.7}  # The share of a crop's reach inside which a point has context on all sides.
_MARKERS_PER_SIDE = 12


class Visit(NamedTuple):
    center: Float64[np.ndarray, " 3"]
    seed: UInt64[np.ndarray, ""]  # From the place alone, so that no other part of the scene changes the draw.
    size: float


def cover(xyz: Float[np.ndarray, "n 3"], cropper: Cropper, votes: int) -> list[Visit]:
    """Works on one marker per small cell, so empty space costs nothing."""
    cropping = cropper.metric
    if cropping.voxel:
        xyz = xyz[group_cells(cell_of(xyz, cropping.voxel))[0]]
    limited = cropping.keep == "nearest"  # Then a crop reaches only as far as its points last.
    span = min(cropping.size, cropping.voxel * cropping.points**0.5) if limited and cropping.voxel else cropping.size
    cells = cell_of(xyz[:, : 2 if cropping.shape == "column" else 3], span / _MARKERS_PER_SIDE)
    firsts, owners = group_cells(cells)
    index, order = CellIndex.build(xyz[firsts], span / 2)
    markers, seeds, loads = xyz[firsts[order]], cell_hash(cells[firsts[order]]), np.bincount(owners)[order]

    covered, visits = np.zeros(len(markers), int), []
    for wanted in range(1, votes + 1):
        seeds = cell_hash(seeds[:, None])
        for marker in np.argsort(seeds):
            if covered[marker] >= wanted:
                continue
            near, reach = index.near(markers[marker], cropping.size / 2), cropping.size / 2
            distance = cropper.distance(markers[near], markers[marker])
            if limited:
                outwards = np.argsort(distance)
                beyond = outwards[np.cumsum(loads[near[outwards]]) > cropping.points]
                reach = min(reach, distance[beyond[0]]) if len(beyond) else reach
            covered[near[distance <= MIDDLE[cropping.shape] * reach]] += 1
            visits.append(
                Visit(markers[marker], seeds[marker], min(cropping.size, 2.4 * reach + span / _MARKERS_PER_SIDE))
            )
    return visits


def window_centers(xyz: Float[np.ndarray, "n 3"], side: float) -> Float64[np.ndarray, "windows 3"]:
    """The occupied squares of a grid from the scene's origin, so that a room smaller than one is read whole."""
    cells = cell_of(np.asfortranarray(xyz[:, :2]), side)
    changes = np.r_[True, (cells[1:] != cells[:-1]).any(axis=1)]  # A scene's points are sorted by place.
    return np.pad(cell_centers(np.unique(cells[changes], axis=0), side), ((0, 0), (0, 1)))
