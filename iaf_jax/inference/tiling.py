"""Labelling a scan of any size in bounded memory: spill it to disk, then work through overlapping tiles."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Int64

from iaf_jax.data.cells import CellIndex, body_bounds, cell_of, split_key
from iaf_jax.data.scans import informative_channels, with_rgb8
from iaf_jax.data.scene import RawScene
from iaf_jax.io.cloud import as_table, color_peak

# A crop that touches a tile reaches two cells past it, and the third decides where such crops are placed.
_MARGIN_CELLS = 3


class Tile(NamedTuple):
    scan: RawScene  # With a margin of context.
    rows: Int64[np.ndarray, " n"]  # In the whole scan.
    owned: Bool[np.ndarray, " n"]  # Every finite point is owned by one tile.
    whole: tuple[Float[np.ndarray, "2 3"], int] | None = None  # For `Scene.of`.


class SpilledScan:
    """Each chunk is a file of records sorted by cell, so a tile reads only its own."""

    def __init__(self, chunks: Iterable[RawScene], reach: float, scratch: Path) -> None:
        """`reach` is half a crop's width."""
        self._samples = list[np.ndarray]()
        self._reach, self._files, self._peak = reach, dict[Path, CellIndex](), 0.0
        self.count, self.channels, self.informative = 0, tuple[str, ...](), set[str]()
        for chunk in chunks:
            rows = np.flatnonzero(np.isfinite(chunk.xyz).all(axis=1))
            self.channels = tuple(chunk.channels)
            self.informative.update(informative_channels(chunk))
            self._peak = max(self._peak, color_peak(chunk.channels["rgb"]) if "rgb" in chunk.channels else 0)
            if len(rows):
                path = scratch / f"{len(self._files)}.npy"
                self._files[path], order = CellIndex.build(chunk.xyz[rows], reach)
                self._samples.append(chunk.xyz[rows[:: 1 + len(rows) // 10_000]])
                chosen = chunk.select(rows[order])
                np.save(path, as_table({"xyz": chosen.xyz, "row": self.count + rows[order], **chosen.channels}))
            self.count += len(chunk.xyz)

    def tiles(self, most_points: int, ideal_margin: float = 0) -> Iterator[Tile]:
        """A tile gets the `ideal_margin`, in metres, if that is wider than usual and keeps it under twice the limit."""
        if not self._files:
            return
        keys, owners = np.unique(np.concatenate([index.keys for index in self._files.values()]), return_inverse=True)
        loads = np.bincount(owners, np.concatenate([np.diff(index.starts) for index in self._files.values()]))
        bounds = body_bounds(
            np.concatenate(self._samples), (np.load(path, mmap_mode="r")["xyz"] for path in self._files)
        )
        occupied, wide = split_key(keys), max(_MARGIN_CELLS, int(np.ceil(ideal_margin / self._reach)))
        for low, high in _partition(occupied, loads, most_points):
            load = loads[((occupied >= low - wide) & (occupied <= high + wide)).all(axis=1)].sum()
            margin = wide if load <= 2 * most_points else _MARGIN_CELLS
            parts = [
                np.load(path, mmap_mode="r").take(rows)
                for path, index in self._files.items()
                if len(rows := index.within(low - margin, high + margin))
            ]
            points = np.concatenate(parts)
            points = points.take(np.argsort(points["row"], kind="stable"))
            cells = cell_of(points["xyz"][:, :2], self._reach)
            scan = with_rgb8(RawScene(points["xyz"], {name: points[name] for name in self.channels}), self._peak)
            yield Tile(
                scan, points["row"], np.all((cells >= low) & (cells <= high), axis=1), (bounds, int(loads.sum()))
            )


def _partition(
    cells: Int[np.ndarray, "n 2"], loads: Float[np.ndarray, " n"], most: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Halves a set of cells along its longer side until each part is light enough. Yields their corners."""
    low, high = cells.min(axis=0), cells.max(axis=0)
    if loads.sum() <= most or len(cells) == 1:
        yield low, high
        return
    along = cells[:, (high - low).argmax()]
    order, pieces = np.argsort(along), int(np.ceil(loads.sum() / most))
    middle = along[order[np.searchsorted(np.cumsum(loads[order]), loads.sum() * (pieces // 2) / pieces)]]
    first = along <= min(middle, along.max() - 1)
    for side in (first, ~first):
        yield from _partition(cells[side], loads[side], most)
