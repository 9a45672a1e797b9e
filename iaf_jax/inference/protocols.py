"""Test protocols: where in a scene the network looks."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Float64, UInt64

from iaf_jax.data.cells import CellIndex, cell_centers, cell_hash, cell_of, first_in_each_cell
from iaf_jax.data.scene import Scene
from iaf_jax.errors import UserError
from iaf_jax.settings.schema import Crop, Eval

_MIDDLE = 0.75  # The share of a crop's reach inside which a point has context on all sides.
_MARKERS_PER_SIDE = 8


class Visit(NamedTuple):
    center: Float64[np.ndarray, " d"]
    seed: UInt64[np.ndarray, ""]  # From the place alone, so that no other part of the scene changes the draw.


class Protocol(NamedTuple):
    name: str
    crop: Crop
    settings: Eval

    @property
    def fill(self) -> int:
        return self.settings.fill or (1 if self.name == "paper" else 4)

    def describe(self) -> dict[str, Any]:
        own = {"stride": self.settings.stride} if self.name == "paper" else {"votes": self.settings.votes}
        return {"name": self.name, **own, "fill": self.fill, "crop_size": self.crop.size, "crop_points": self.crop.points}

    def plan(self, scene: Scene) -> list[Visit]:
        xy = scene.points["xyz"][:, :2]
        if self.name == "coverage":
            return _cover(xy, self.crop.size, self.settings.votes)
        if self.settings.stride >= self.crop.size:
            raise UserError(f"`eval.stride` must be under `crop.size`, {self.crop.size}, or columns would leave gaps.")
        cells = cell_of(xy, self.settings.stride)
        cells = cells[first_in_each_cell(cells)]
        return list(map(Visit, cell_centers(cells, self.settings.stride), cell_hash(cells)))

    def vote_weights(self, xyz: Float[np.ndarray, "n 3"], visit: Visit) -> Float[np.ndarray, " n"]:
        """The paper counts all votes alike. Coverage has few, and trusts the middle of a crop over its cut edge."""
        if self.name == "paper":
            return np.ones(len(xyz))
        outwards = np.abs(xyz[:, :2] - visit.center).max(axis=1) / (self.crop.size / 2)
        return 1.1 - outwards**2


def _cover(points: Float[np.ndarray, "n d"], size: float, votes: int) -> list[Visit]:
    """Puts a crop wherever the scene is still short of votes, so empty space costs nothing."""
    cells = cell_of(points, size / _MARKERS_PER_SIDE)
    firsts = first_in_each_cell(cells)
    index, order = CellIndex.build(points[firsts], size / 2)
    markers, seeds = points[firsts[order]], cell_hash(cells[firsts[order]])
    covered, reach, visits = np.zeros(len(markers), int), _MIDDLE * size / 2, []
    for wanted in range(1, votes + 1):
        seeds = cell_hash(seeds[:, None])
        for marker in np.argsort(seeds):
            if covered[marker] < wanted:
                visits.append(Visit(markers[marker], seeds[marker]))
                near = index.near(markers[marker], reach)
                covered[near[np.abs(markers[near] - markers[marker]).max(axis=1) <= reach]] += 1
    return visits
