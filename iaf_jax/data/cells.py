"""Grids over a cloud: a local origin, voxels, and an index that finds a column's points without a scan."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float64, Int64, UInt64

from iaf_jax.host.cellsort import sort_cells

_POINTS_PER_CELL = 256
_HALF_RANGE = 2**30  # Cells beyond it share the outermost ones, so keys cannot overflow.
# Scans lie on lattices of round numbers. A grid shifted by this never has a point on a cell's edge, where
# rounding would decide its side.
_OFF_LATTICE = 0.0137035999


def body_bounds(
    xyz: Float[np.ndarray, "n 3"], parts: Iterable[Float[np.ndarray, "_ 3"]] | None = None
) -> Float64[np.ndarray, "2 3"]:
    """The lowest and highest corner of a cloud less its strays, so that adding one moves neither.

    For a cloud that comes in `parts`, `xyz` is a sample of it.
    """
    sample = xyz[:: len(xyz) // 100_000 + 1].T
    low, high = (
        np.partition(sample, rank)[:, rank] for rank in (round(share * (sample.shape[1] - 1)) for share in (0.02, 0.98))
    )
    bounds = np.array([low, high], np.float64)
    for part in [xyz] if parts is None else parts:
        for axis, values in enumerate(part.T):
            body = values[(values >= 2 * low[axis] - high[axis]) & (values <= 2 * high[axis] - low[axis])]
            bounds[:, axis] = body.min(initial=bounds[0, axis]), body.max(initial=bounds[1, axis])
    return bounds


def cell_of(points: Float[np.ndarray, "*rows d"], size: float) -> Int64[np.ndarray, "*rows d"]:
    return np.floor(points / size + _OFF_LATTICE).clip(-_HALF_RANGE, _HALF_RANGE - 1).astype(np.int64)


def cell_centers(cells: Int64[np.ndarray, "n d"], size: float) -> Float64[np.ndarray, "n d"]:
    return (cells + (0.5 - _OFF_LATTICE)) * size


def cell_hash(cells: Int64[np.ndarray, "n d"]) -> UInt64[np.ndarray, " n"]:
    """A random-looking number for each cell, the same whatever other cells there are."""
    mixed = np.zeros(len(cells), np.uint64)
    for axis in cells.T:
        mixed = (mixed + axis.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(29)
    return mixed


def group_cells(
    cells: Int64[np.ndarray, "n d"], rng: np.random.Generator | None = None
) -> tuple[Int64[np.ndarray, " occupied"], Int64[np.ndarray, " n"]]:
    """One row of each occupied cell, in the cells' order, and each row's cell. It is the first, or a random one."""
    order, begins = sort_cells(cells)
    starts, owners = np.flatnonzero(begins), np.empty(len(cells), np.int64)
    owners[order] = np.cumsum(begins) - 1
    return order[starts if rng is None else rng.integers(starts, np.r_[starts[1:], len(cells)])], owners


def _key(x: Int64[np.ndarray, "..."], y: Int64[np.ndarray, "..."]) -> Int64[np.ndarray, "..."]:
    return x * (4 * _HALF_RANGE) + y


def split_key(keys: Int64[np.ndarray, " n"]) -> Int64[np.ndarray, "n 2"]:
    x, y = np.divmod(keys + 2 * _HALF_RANGE, 4 * _HALF_RANGE)
    return np.stack([x, y - 2 * _HALF_RANGE], axis=1)


class CellIndex(NamedTuple):
    """Where each occupied xy cell begins, among points sorted by cell."""

    size: float
    keys: Int64[np.ndarray, " cells"]
    starts: Int64[np.ndarray, " cells+1"]

    @staticmethod
    def build(points: Float[np.ndarray, "n d"], size: float) -> tuple["CellIndex", Int64[np.ndarray, " n"]]:
        """Returns the index, and the order to put the points in."""
        cells = cell_of(np.asfortranarray(points[:, :2]), size)
        order, begins = sort_cells(cells)
        starts = np.flatnonzero(begins)
        return CellIndex(size, _key(*cells[order[starts]].T), np.r_[starts, len(order)]), order

    def near(self, center: Float[np.ndarray, " d"], reach: float) -> Int64[np.ndarray, " rows"]:
        """The rows of every cell that touches the square `center` ± `reach`, ascending."""
        return self.within(cell_of(center[:2] - reach, self.size), cell_of(center[:2] + reach, self.size))

    def within(self, low: Int64[np.ndarray, " 2"], high: Int64[np.ndarray, " 2"]) -> Int64[np.ndarray, " rows"]:
        """The rows of the cells from one corner to the other, ascending."""
        (west, south), (east, north) = low, high
        strips = np.arange(west, east + 1) if east - west < len(self.keys) else np.unique(split_key(self.keys)[:, 0])
        strips = strips[(strips >= west) & (strips <= east)]
        first = self.starts[np.searchsorted(self.keys, _key(strips, south))]
        lengths = self.starts[np.searchsorted(self.keys, _key(strips, north), side="right")] - first
        return np.arange(lengths.sum()) + np.repeat(first - (np.cumsum(lengths) - lengths), lengths)


def index_cell_size(bounds: Float[np.ndarray, "2 3"], count: int) -> float:
    """A power of two, so that a few points more or less seldom change it."""
    width, depth = (bounds[1] - bounds[0])[:2]
    area = max(width * depth, max(width, depth) ** 2 / 1000, 1e-6)
    return float(2 ** np.round(np.log2(area * _POINTS_PER_CELL / count) / 2))
