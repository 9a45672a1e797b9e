"""A cloud made ready for cropping."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float64, Int32, Int64

from iaf_jax.data.cells import CellIndex, body_bounds, index_cell_size
from iaf_jax.host.compiling import kernel

# Local coordinates are rounded to 1/131072 m, which removes the noise that a map offset adds to their last
# digits. A scan then gets the same crops wherever it lies.
_STEPS_PER_METRE = 2**17
OWN_COLUMNS = ("xyz", "row", "code")  # Of a scene's records. The others are channels.


class RawScene(NamedTuple):
    """What a data set's reader returns: a scan in metres with z up, not yet indexed."""

    xyz: Float[np.ndarray, "n 3"]
    channels: dict[str, np.ndarray]  # By the names that `io.channels.channel` takes.
    codes: Int32[np.ndarray, " n"] | None = None
    notes: tuple[str, ...] = ()  # Faults that the reader met.
    no_class: tuple[int, ...] = ()  # Codes that the format sets aside, and that are no class unless declared one.
    flagged: tuple[int, ...] = ()  # The like, for points that the network should not even see, such as noise.
    label_rivals: tuple[str, ...] = ()  # Other fields that could as well be the labels.
    label_field: str = ""  # Where the codes were found, if the file had a choice.

    @staticmethod
    def joined(parts: Iterable["RawScene"]) -> "RawScene":
        """Their positions, channels and codes."""
        if len(scans := list(parts)) == 1:
            return scans[0]
        channels = {name: np.concatenate([scan.channels[name] for scan in scans]) for name in scans[0].channels}
        codes = [scan.codes for scan in scans if scan.codes is not None]
        xyz = np.concatenate([scan.xyz.T for scan in scans], axis=1).T
        return RawScene(xyz, channels, np.concatenate(codes) if codes else None)

    def select(self, rows: np.ndarray | slice) -> "RawScene":
        channels = {name: values[rows] for name, values in self.channels.items()}
        return self._replace(
            xyz=self.xyz[rows], channels=channels, codes=None if self.codes is None else self.codes[rows]
        )


@dataclass(frozen=True, eq=False)
class Scene:
    """The finite points of a scan, sorted by cell, relative to a local origin."""

    points: np.ndarray  # Records of `xyz`, `row` (in the scan), `code` if labelled, and the channels.
    index: CellIndex
    origin: Float64[np.ndarray, " 3"]
    extent: Float64[np.ndarray, " 3"]  # Of the whole scan, less its strays.

    def __len__(self) -> int:
        return len(self.points)

    @staticmethod
    def of(scan: RawScene, whole: tuple[Float64[np.ndarray, "2 3"], int] | None = None) -> "Scene":
        """The scan must have a finite point.

        Given the `body_bounds` and size of the `whole` that it is part of, it gets the crops that the whole would.
        """
        xyz, rows = np.asfortranarray(scan.xyz, np.float64), None  # Axis by axis, NumPy is several times faster.
        if not (finite := np.isfinite(xyz).all(axis=1)).all():
            xyz = take_positions(xyz, rows := np.flatnonzero(finite))
        bounds, count = whole or (body_bounds(xyz), len(xyz))
        xyz = np.rint((xyz - bounds[0]) * _STEPS_PER_METRE) * (1 / _STEPS_PER_METRE)
        index, order = CellIndex.build(xyz, index_cell_size(bounds, count))
        rows = order if rows is None else rows[order]
        columns = scan.channels | ({} if scan.codes is None else {"code": scan.codes})
        layout = [(name, values.dtype, values.shape[1:]) for name, values in columns.items()]
        points = np.empty(len(rows), np.dtype([("xyz", "f8", (3,)), ("row", "u4", ()), *layout], align=True))
        points["xyz"], points["row"] = take_positions(xyz, order), rows
        for name, values in columns.items():
            points[name] = values.take(rows, axis=0)
        return Scene(points, index, bounds[0], bounds[1] - bounds[0])

    def without(self, codes: tuple[int, ...]) -> "Scene":
        if not codes:
            return self
        kept = ~np.isin(self.points["code"], codes)
        index = self.index._replace(starts=np.r_[0, np.cumsum(kept)][self.index.starts])
        return Scene(self.points[kept], index, self.origin, self.extent)

    def column(self, center: Float[np.ndarray, " d"], size: float) -> Int64[np.ndarray, " rows"]:
        """The points over the square of side `size` around `center`, ascending."""
        return _inside(self.points["xyz"], self.index.near(center, size / 2), center[0], center[1], size / 2)


@kernel
def take_positions(xyz: Float[np.ndarray, "n 3"], rows: Int64[np.ndarray, " m"]) -> Float[np.ndarray, "m 3"]:
    """`xyz[rows]`, stored axis by axis."""
    taken = np.empty((3, len(rows)), xyz.dtype)
    for place, row in enumerate(rows):
        taken[0, place], taken[1, place], taken[2, place] = xyz[row, 0], xyz[row, 1], xyz[row, 2]
    return taken.T


@kernel
def _inside(xyz: np.ndarray, rows: np.ndarray, x: float, y: float, reach: float) -> np.ndarray:
    count = 0
    for row in rows:
        rows[count] = row
        count += (abs(xyz[row, 0] - x) <= reach) & (abs(xyz[row, 1] - y) <= reach)
    return rows[:count]
