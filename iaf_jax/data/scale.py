"""A scan's length scale: fitting a model's crops to it, and noticing a scan in the wrong unit."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from iaf_jax import kdtree
from iaf_jax.data.cells import body_bounds, cell_of, group_cells
from iaf_jax.data.scene import Scene
from iaf_jax.errors import UserError
from iaf_jax.settings.schema import Crop

_NEIGHBORS = 16
_PLACES = 12
_TOO_SPARSE = 12  # A spacing of this many times the network's resolution leaves it nothing to read.
_ENOUGH_POINTS = 2000  # To tell a wrong unit from a small sample.


class Dimensions(NamedTuple):
    spacing: float  # Between neighbouring points on a surface.
    extent: float  # The longest side.


def measure(scene: Scene, places: int = _PLACES, sample: int = 100_000) -> Dimensions:
    """Reads a few runs of neighbouring cells, so that it costs the same for any size of scene."""
    xyz, gaps = scene.points["xyz"], []
    run = min(len(xyz), 4000)
    for start in np.unique(np.linspace(0, len(xyz) - run, places).astype(int)):
        center = xyz[start + run // 2]
        rows = scene.index.near(center, scene.index.size) if len(xyz) > run else np.arange(run)
        points = xyz[rows[:200_000]]
        gaps.append(_neighbor_gaps(points[group_cells(cell_of(points - center, 2**-17))[0]]))  # Without repeats.
    extent = np.ptp(body_bounds(xyz[:: len(xyz) // sample + 1]), axis=0).max()
    return Dimensions(float(np.median(np.concatenate(gaps))), float(extent))


def _neighbor_gaps(points: Float[np.ndarray, "n 3"]) -> Float[np.ndarray, " asked"]:
    asking, k = points[:: len(points) // 100 + 1], min(_NEIGHBORS, len(points))
    farthest = points[kdtree.nearest(kdtree.build(points), asking, k)[:, -1]]
    return np.linalg.norm(farthest - asking, axis=1) * np.sqrt(np.pi / k)


def resolution(crop: Crop) -> float:
    """The spacing of the points that the network reads. A room has about 3 m² of surface over each m² of floor."""
    return crop.voxel or crop.size * (3 / crop.points) ** 0.5


def choose_scale(dimensions: Sequence[Dimensions], crop: Crop) -> float:
    """The power of two by which to stretch a recipe made for rooms.

    It grows until the scans are dense enough to fill the network's resolution, and shrinks only for things much
    smaller than a crop.
    """
    spacing, extent = np.median(dimensions, axis=0)
    finest, span = crop.spacings * spacing / resolution(crop), resolution(crop) * (crop.points / 3) ** 0.5
    wanted = max(finest, min(1.0, 2 * extent / min(span, 2.0)))
    return float(2 ** np.round(np.log2(wanted))) if wanted > 0 else 1.0


def check_plausible(scene: Scene, crop: Crop, name: str) -> None:
    """`crop` is the model's, in metres."""
    # A glance clears most scans, and only the full measure can refuse one.
    if len(scene) < _ENOUGH_POINTS or not _problem(measure(scene, 1, _ENOUGH_POINTS), crop):
        return
    if not (problem := _problem(measure(scene), crop)):
        return
    raise UserError(
        f"{name}: {problem}, but the model reads detail of {resolution(crop):.3g} m. If the file is in another unit, "
        "pass it, as in --unit=mm. Otherwise use a model trained on such scans, or pass --unit=m to label it anyway."
    )


def _problem(dimensions: Dimensions, crop: Crop) -> str | None:
    if dimensions.spacing > _TOO_SPARSE * resolution(crop):
        return f"its points lie {dimensions.spacing:.3g} m apart"
    return f"it is only {dimensions.extent:.3g} m across" if 0 < dimensions.extent < resolution(crop) else None
