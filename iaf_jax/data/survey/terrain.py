"""The bare earth, from plains to mountains, as a grid of heights."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from jaxtyping import Float, Float32, UInt8

from iaf_jax.data.survey.chance import log_uniform, smooth_field
from iaf_jax.host.compiling import kernel

_REACH = 25.0  # Of the banks around a levelled area.


class Surface(IntEnum):
    SOIL = 0
    PAVED = 1
    BUILT = 2
    WATER = 3
    ROCK = 4


@dataclass
class Terrain:
    side: float  # It spans the square from (0, 0) to (side, side).
    heights: Float32[np.ndarray, "cells cells"]
    surface: UInt8[np.ndarray, "cells cells"]

    @property
    def cell(self) -> float:
        return self.side / (len(self.heights) - 1)

    def field(self, rng: np.random.Generator, shortest: float, longest: float) -> Float32[np.ndarray, "cells cells"]:
        """Noise of unit spread on the grid, with a wavelength in this range."""
        return smooth_field(rng, len(self.heights), log_uniform(rng, shortest, longest) / self.cell)

    def height(self, places: Any) -> Float[np.ndarray, " n"]:
        """Of anything that has an "x" and a "y"."""
        return _interpolated(self.heights, places["x"] / self.cell, places["y"] / self.cell)

    def read(self, grid: np.ndarray, places: Any) -> np.ndarray:
        """The nearest cell's value."""
        return grid[tuple((places[axis] / self.cell + 0.5).astype(int).clip(0, len(grid) - 1) for axis in "xy")]

    def is_free(self, places: Any) -> np.ndarray:
        return self.read(self.surface, places) == Surface.SOIL

    def level(self, areas: np.ndarray, bank: float) -> None:
        """Cuts and fills until the ground meets the bodies' tops, with banks of this slope around them."""
        _level(self.heights, self.cell, areas, float(bank))

    def paint(self, grid: np.ndarray, areas: np.ndarray, values: Any) -> None:
        """Sets the cells in the bodies' outlines."""
        _paint(grid, self.cell, areas, np.full(len(areas), values, grid.dtype))


def draw_terrain(rng: np.random.Generator, side: float) -> Terrain:
    cells = 192 if side < 110 else 256 if side < 180 else 320
    terrain = Terrain(side, np.zeros((cells, cells), np.float32), np.zeros((cells, cells), np.uint8))
    steepness = log_uniform(rng, *((0.003, 0.03), (0.03, 0.2), (0.2, 0.8))[rng.choice(3, p=[0.35, 0.38, 0.27])])
    _raise_hills(terrain, rng, steepness)
    if rng.random() < 0.1 + 0.3 * (steepness > 0.08):
        _cut_terraces(terrain, rng)
    for _ in range(rng.poisson(0.15 + 1.2 * steepness)):
        _add_scarp(terrain, rng)
    if rng.random() < 0.1:
        _dig_quarry(terrain, rng)
    if rng.random() < 0.05 + 0.3 * steepness:
        _raise_crags(terrain, rng)
    _roughen(terrain, rng, steepness)
    return terrain


def _raise_hills(terrain: Terrain, rng: np.random.Generator, steepness: float) -> None:
    axis = np.linspace(-0.5, 0.5, len(terrain.heights), dtype=np.float32) * terrain.side
    east, north = steepness * rng.normal(0, 0.5, 2)
    terrain.heights += east * axis[:, None] + north * axis
    for wavelengths, share in (((120, 500), 0.9), ((40, 120), 0.5), ((12, 40), 0.25)):
        hills = terrain.field(rng, *wavelengths)
        hills = np.abs(hills) * rng.choice([-1, 1]) if rng.random() < 0.25 else hills  # Sharp ridges or gullies.
        terrain.heights += hills * (rng.uniform(0.1, 1) * share * steepness / _slope(terrain, hills))


def _slope(terrain: Terrain, field: Float32[np.ndarray, "cells cells"]) -> float:
    """The typical one, for each metre."""
    return (
        float(np.hypot(*(np.diff(part, axis=axis).std() for axis, part in enumerate((field[:, ::8], field[::8])))))
        / terrain.cell
    )


def _stepped(heights: np.ndarray, step: float, riser: float) -> np.ndarray:
    """`riser` is the share of each step's width that is not level."""
    whole, part = np.divmod(heights / step, 1)
    return step * (whole + ((part - 0.5) / riser + 0.5).clip(0, 1))


def _cut_terraces(terrain: Terrain, rng: np.random.Generator) -> None:
    where = (3 * (terrain.field(rng, 60, 300) + rng.uniform(-0.5, 1.5))).clip(0, 1)
    stepped = _stepped(terrain.heights, log_uniform(rng, 0.7, 6), rng.uniform(0.03, 0.4))
    terrain.heights += rng.uniform(0.7, 1) * where * (stepped - terrain.heights)


def _add_scarp(terrain: Terrain, rng: np.random.Generator) -> None:
    """A winding bank or cliff, whose height changes along it."""
    course = terrain.field(rng, 80, 400) + rng.uniform(0, 0.08) * terrain.field(rng, 8, 30)
    distance, rise = (course - rng.normal(0, 0.6)) / _slope(terrain, course), log_uniform(rng, 0.8, 18)
    profile = (distance * log_uniform(rng, 0.6, 6) / rise).clip(-0.5, 0.5)
    terrain.heights += rise * profile * (1 + 0.4 * terrain.field(rng, 50, 200)).clip(0)


def _dig_quarry(terrain: Terrain, rng: np.random.Generator) -> None:
    """A pit with benches, or a heap of spoil."""
    outline = terrain.field(rng, 70, 250) + 0.1 * terrain.field(rng, 12, 40)
    inside = ((outline - rng.uniform(0, 1)) / _slope(terrain, outline)).clip(0)
    if rng.random() < 0.3:
        terrain.heights += np.minimum(inside * rng.uniform(0.4, 0.9), log_uniform(rng, 2, 20))
        return
    depth = np.minimum(inside * rng.uniform(0.4, 1.5), rng.uniform(8, 50))
    terrain.heights -= _stepped(depth, rng.uniform(3, 15), rng.uniform(0.1, 0.5))


def _raise_crags(terrain: Terrain, rng: np.random.Generator) -> None:
    """Bare rock with sheer, broken sides and a rounded top."""
    size = log_uniform(rng, 15, 120)
    outline = terrain.field(rng, size, size) + rng.uniform(0.05, 0.25) * terrain.field(rng, size / 8, size / 3)
    inside = (outline - rng.uniform(0.4, 1.3)).clip(0) ** rng.uniform(0.35, 1)
    terrain.heights += size * rng.uniform(0.08, 0.5) * inside * (1 + 0.04 * terrain.field(rng, 2, 10))
    terrain.surface[inside > 0.05] = Surface.ROCK


def _roughen(terrain: Terrain, rng: np.random.Generator, steepness: float) -> None:
    """Furrows and hummocks everywhere, and rocks or heaps in places."""
    terrain.heights += log_uniform(rng, 0.005, 0.05 + 0.15 * steepness) * terrain.field(rng, 2, 8)
    if rng.random() < 0.12 + 0.5 * steepness:
        where, size = (terrain.field(rng, 20, 120) - rng.uniform(0, 1.2)).clip(0, 1), log_uniform(rng, 4, 16)
        terrain.heights += where * size * rng.uniform(0.02, 0.11) * np.abs(terrain.field(rng, size, size))


@kernel
def _interpolated(grid: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    values, last = np.empty(len(rows)), len(grid) - 1.0001
    for number in range(len(rows)):
        row, column = min(max(rows[number], 0.0), last), min(max(columns[number], 0.0), last)
        i, j = int(row), int(column)
        near = grid[i, j] + (column - j) * (grid[i, j + 1] - grid[i, j])
        far = grid[i + 1, j] + (column - j) * (grid[i + 1, j + 1] - grid[i + 1, j])
        values[number] = near + (row - i) * (far - near)
    return values


@kernel
def _cells_near(area: Any, margin: float, cell: float, cells: int) -> Any:
    """Each cell within a margin of an outline, how far outside it that is, and the height of the body's top there."""
    cos, sin = np.cos(area.heading), np.sin(area.heading)
    east = abs(cos) * area.length + abs(sin) * area.width + margin
    north = abs(sin) * area.length + abs(cos) * area.width + margin
    found = []
    for i in range(max(0, int((area.x - east) / cell)), min(cells, int((area.x + east) / cell) + 1)):
        for j in range(max(0, int((area.y - north) / cell)), min(cells, int((area.y + north) / cell) + 1)):
            x, y = i * cell - area.x, j * cell - area.y
            along, across = x * cos + y * sin, y * cos - x * sin
            outside = max(abs(along) - area.length, 0.0) ** 2 + max(abs(across) - area.width, 0.0) ** 2
            if outside <= margin**2:
                found.append((i, j, np.sqrt(outside), area.top + area.grade * along))
    return found


@kernel
def _level(heights: np.ndarray, cell: float, areas: np.ndarray, bank: float) -> None:
    reach = min(_REACH, 2 + _REACH / (2 * bank))
    for area in areas:
        for i, j, outside, top in _cells_near(area, reach, cell, len(heights)):
            wanted = min(max(heights[i, j], top - bank * outside), top + bank * outside)
            heights[i, j] += (wanted - heights[i, j]) * min(1.0, 2 - 2 * outside / reach)


@kernel
def _paint(grid: np.ndarray, cell: float, areas: np.ndarray, values: np.ndarray) -> None:
    for number, area in enumerate(areas):
        for i, j, _, _ in _cells_near(area, 0.0, cell, len(grid)):
            grid[i, j] = values[number]
