"""A site while it is being built."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float32

from iaf_jax.data.survey.bodies import along_path, bodies, changed
from iaf_jax.data.survey.terrain import Terrain


@dataclass
class Site:
    rng: np.random.Generator
    terrain: Terrain
    parts: list[np.ndarray] = field(default_factory=lambda: [bodies(0)])
    roads: list[np.ndarray] = field(default_factory=list)  # Each is a chain of bodies. So are the next.
    railways: list[np.ndarray] = field(default_factory=list)
    gardens: list[np.ndarray] = field(default_factory=list)  # The outlines of each parcel's lots.
    sward: Float32[np.ndarray, "cells cells"] = field(init=False)  # The height of grass and crops.

    def __post_init__(self) -> None:
        self.sward = np.zeros_like(self.terrain.heights)

    def add(self, new: np.ndarray, **values: Any) -> None:
        self.parts.append(changed(new, **values))

    def stand(self, new: np.ndarray, height: Any, clearance: Any = -1.0, **values: Any) -> None:
        """Adds bodies whose top and bottom are measured from the ground."""
        ground = self.terrain.height(new)
        self.add(new, top=ground + height, bottom=ground + clearance, **values)

    def draped(self, lines: np.ndarray) -> np.ndarray:
        """The same bodies, sloping as the ground does along them."""
        east, north = lines["length"] * np.cos(lines["heading"]), lines["length"] * np.sin(lines["heading"])
        ends = [self.terrain.height({"x": lines["x"] + end * east, "y": lines["y"] + end * north}) for end in (-1, 1)]
        return changed(lines, grade=((ends[1] - ends[0]) / (2 * lines["length"])).clip(-0.8, 0.8))

    def route(self, step: float, winding: float, through: tuple[float, float, float] | None = None) -> np.ndarray:
        """A chain of bodies right across the site, on the smoothed ground. Its middle is at an x, y and heading."""
        rng, side = self.rng, self.terrain.side
        x, y, heading = through or (*rng.uniform(0.15 * side, 0.85 * side, 2), rng.uniform(0, 2 * np.pi))
        half = int(side / step) + 3
        along = step * np.arange(-half, half + 1)
        headings = heading + winding * np.sin(along / rng.uniform(25, 90))
        path = np.cumsum(step * np.stack([np.cos(headings), np.sin(headings)], axis=1), axis=0)
        path += np.array([x, y]) - path[half]
        ground = np.pad(self.terrain.height({"x": path[:, 0], "y": path[:, 1]}), 2, "edge")
        return along_path(np.c_[path, np.convolve(ground, np.ones(5) / 5, "valid")])
