"""Planes through neighbourhoods, and what a scan's planes say of the kind of place that it shows."""

from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from iaf_jax.data.scene import Scene
from iaf_jax.host import kdtree

Kind = Literal["indoor", "aerial", "other"]

_NEIGHBORS = 12
_FLAT = 0.1  # A flat neighbourhood's variance across its plane, over that of its narrower side.
_PLACES = 250
_ROOM_HEIGHT = 1.8  # Metres, at least.
_WIDE = 20.0  # Metres. An aerial tile is wider, and a room with no ceiling is narrower.


def principal_axes(
    neighborhoods: Float[np.ndarray, "n k 3"],
) -> tuple[Float[np.ndarray, "n 3"], Float[np.ndarray, "n 3 3"]]:
    """The summed squares along each one's axes, ascending, and those axes as columns."""
    offsets = neighborhoods - neighborhoods.mean(axis=1, keepdims=True)
    return np.linalg.eigh(offsets.transpose(0, 2, 1) @ offsets)


class Planes(NamedTuple):
    flat: Bool[np.ndarray, " n"]
    normals: Float[np.ndarray, "n 3"]

    @staticmethod
    def fit(neighborhoods: Float[np.ndarray, "n k 3"]) -> "Planes":
        variances, axes = principal_axes(neighborhoods)
        return Planes(variances[:, 0] < _FLAT * variances[:, 1], axes[:, :, 0])

    @property
    def level(self) -> Bool[np.ndarray, " n"]:
        return self.flat & (np.abs(self.normals[:, 2]) > 0.7)

    @property
    def upright(self) -> Bool[np.ndarray, " n"]:
        return self.flat & (np.abs(self.normals[:, 2]) < 0.25)


def kind_of(scene: Scene, sample: int = 30_000) -> Kind:
    """Interiors have walls, or floors under ceilings. A survey from above is wide, and has hardly any of either."""
    xyz = np.array(scene.points["xyz"][:: len(scene) // sample + 1])
    if len(xyz) < 10 * _NEIGHBORS:
        return "other"
    asking, plan = np.arange(0, len(xyz), len(xyz) // _PLACES + 1), xyz * [1, 1, 0]
    beside = kdtree.nearest(kdtree.build(plan), plan[asking], 2)
    partners = np.where(beside[:, 0] == asking, beside[:, 1], beside[:, 0])
    tree = kdtree.build(xyz)
    own, theirs = (Planes.fit(xyz[kdtree.nearest(tree, xyz[rows], _NEIGHBORS)]) for rows in (asking, partners))
    # Under a ceiling, the next point in plan is on the other surface half of the time.
    offsets = xyz[asking] - xyz[partners]
    apart = np.abs(offsets[:, 2]) > np.maximum(_ROOM_HEIGHT, 2 * np.linalg.norm(offsets[:, :2], axis=1))
    roofed = (own.level & theirs.level & apart).sum() / max(own.level.sum(), _PLACES / 8)
    walls = own.upright.sum() / max(own.flat.sum(), _PLACES / 8)
    wide = scene.extent[:2].max() > _WIDE
    if roofed > 0.22 or (walls > 0.15 and not wide):
        return "indoor"
    return "aerial" if wide and walls < 0.12 and roofed < 0.12 else "other"


def storey_height(scene: Scene) -> float:
    """The widest gap between the levels at which points gather, as they do on floors and ceilings."""
    return float(np.diff(np.r_[0, _levels(scene, 1 / 2), scene.extent[2]]).max())


def floor_levels(scene: Scene, least_gap: float = 0) -> Float[np.ndarray, " storeys"]:
    """Those levels of an interior that have a room's height clear above them, in the scan's own coordinates."""
    levels = _levels(scene, 1 / 3)
    return scene.origin[2] + levels[np.diff(np.r_[levels, scene.extent[2]]) > max(_ROOM_HEIGHT, least_gap)]


def _levels(scene: Scene, share: float) -> Float[np.ndarray, " levels"]:
    """The heights that have this share of the points of the fullest."""
    counts, edges = np.histogram(scene.points["xyz"][:: len(scene) // 100_000 + 1, 2], 256, (0, scene.extent[2]))
    pairs = counts[:-1] + counts[1:]  # A floor may lie on a bin's edge.
    return edges[1:-1][pairs > share * pairs.max()]
