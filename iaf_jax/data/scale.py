"""A scan's length scale, and fitting a model's crops to it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from iaf_jax.data.cells import cell_of, group_cells
from iaf_jax.data.scene import Scene
from iaf_jax.host import kdtree
from iaf_jax.settings.schema import Cropping

_NEIGHBORS = 16
_PLACES = 12


class Dimensions(NamedTuple):
    spacing: float  # Between neighbouring points on a surface.
    extent: float  # The longest side.
    height: float


def measure(scene: Scene, places: int = _PLACES) -> Dimensions:
    """Reads a few runs of neighbouring cells, so that it costs the same for any size of scene."""
    xyz, gaps = scene.points["xyz"], []
    run = min(len(xyz), 4000)
    for start in np.unique(np.linspace(0, len(xyz) - run, places).astype(int)):
        center = xyz[start + run // 2]
        for reach in scene.index.size * 4.0 ** np.arange(8):  # A slice of a wall must be wider than its gaps.
            rows = scene.index.near(center, reach) if len(xyz) > run else np.arange(run)
            points = xyz[rows[:200_000]]
            found = _neighbor_gaps(points[group_cells(cell_of(points - center, 2**-17))[0]])  # Without repeats.
            if reach > 3 * np.median(found) or len(rows) == len(xyz):
                break
        gaps.append(found)
    return Dimensions(float(np.median(np.concatenate(gaps))), float(scene.extent.max()), float(scene.extent[2]))


def _neighbor_gaps(points: Float[np.ndarray, "n 3"]) -> Float[np.ndarray, " asked"]:
    asking, k = points[:: len(points) // 100 + 1], min(_NEIGHBORS, len(points))
    farthest = points[kdtree.nearest(kdtree.build(points), asking, k)[:, -1]]
    return np.linalg.norm(farthest - asking, axis=1) * np.sqrt(np.pi / k)


def resolution(crop: Cropping) -> float:
    """The spacing of the points that the network reads. A room has about 3 m² of surface over each m² of floor."""
    return crop.voxel or crop.size * (3 / crop.points) ** 0.5


def choose_scale(dimensions: Sequence[Dimensions], crop: Cropping) -> float:
    """The power of two by which to stretch a recipe made for rooms.

    It grows until the scans are dense enough to fill the network's resolution, and shrinks only for things much
    smaller than a crop.
    """
    spacing, extent, _ = np.median(dimensions, axis=0)
    finest, span = crop.spacings * spacing / resolution(crop), resolution(crop) * (crop.points / 3) ** 0.5
    wanted = max(finest, min(1.0, 2 * extent / min(span, 2.0)))
    return float(2 ** np.round(np.log2(wanted))) if wanted > 0 else 1.0
