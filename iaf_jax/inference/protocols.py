"""Test protocols: where in a scene the network looks, what its votes weigh, and how they are counted."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Float, Int64

from iaf_jax.data.cells import cell_centers, cell_hash, cell_of, group_cells
from iaf_jax.data.scale import resolution
from iaf_jax.data.scene import Scene
from iaf_jax.errors import UserError
from iaf_jax.inference.blending import Blend
from iaf_jax.inference.coverage import MIDDLE, Visit, cover, window_centers
from iaf_jax.inference.voting import Ballot, Votes
from iaf_jax.inputs.crops import Crop, Cropper
from iaf_jax.settings.schema import Augment, Eval

Job = Callable[[], list[Crop]]  # Cuts lazily, so that background threads do the work.


@dataclass(frozen=True)
class Protocol(ABC):
    cropper: Cropper
    settings: Eval
    augment: Augment | None = None  # Training's, of which test-time augmentation uses the turns, flips and scaling.
    turn: int = 0  # Which of `settings.augmentations` this is.

    name: ClassVar[str] = "paper"

    @abstractmethod
    def jobs(self, scene: Scene) -> Iterable[Job]:
        """Those of one turn."""

    def plan(self, scene: Scene) -> Iterator[Job]:
        return (job for turn in self._turns() for job in turn.jobs(scene))

    def weights(self, crop: Crop) -> Float[np.ndarray, " n"]:
        return np.ones(len(crop.rows))

    def ballot(self, scene: Scene, classes: int) -> Ballot:
        return Votes(scene.points["xyz"], classes, self.fill, None)

    @property
    def fill(self) -> int:
        return self.settings.fill or 1

    @property
    def context(self) -> tuple[float, float]:
        """For tiling, in metres: half a crop's width, and any wider margin that a tile had better have."""
        cropping = self.cropper.metric
        return min(cropping.size, resolution(cropping) * (cropping.points / 3) ** 0.5) / 2, 0

    @property
    def details(self) -> dict[str, Any]:
        """Its own settings, for the results."""
        return {}

    @property
    def advice(self) -> str:
        """What to tell someone who is about to wait for it."""
        return ""

    def describe(self) -> dict[str, Any]:
        cropping, turns = self.cropper.metric, self.settings.augmentations
        kind = {"kind": self.settings.paper} if self.name == "paper" else {}
        sizes = {"fill": self.fill, "crop_size": cropping.size, "crop_points": cropping.points, "voxel": cropping.voxel}
        return {"name": self.name, **kind, **self.details, **({"augmentations": turns} if turns > 1 else {}), **sizes}

    def _turns(self) -> list[Self]:
        return [replace(self, turn=turn) for turn in range(self.settings.augmentations)]

    def _rng(self, seed: int | np.ndarray) -> np.random.Generator:
        return np.random.default_rng([int(seed), self.turn])

    def _cut(
        self, scene: Scene, rows: np.ndarray, center: np.ndarray, rng: np.random.Generator, **options: Any
    ) -> Crop:
        trained = self.augment if self.turn else None
        moves = trained and Augment(rotate=trained.rotate, flip=trained.flip, scale=trained.scale / 2, color_jitter=0)
        return self.cropper.cut(scene, rows, center, rng, moves, **options)

    def _visit(self, scene: Scene, visit: Visit) -> list[Crop]:
        cropper, rng = self.cropper, self._rng(visit.seed)
        rows = cropper.rows_around(scene, visit.center, visit.size)
        return [self._cut(scene, cropper.draw(rows, rng), visit.center, rng)] if len(rows) else []


class Coverage(Protocol):
    """Crops until every place has been near the middle of `eval.votes` of them."""

    name = "coverage"

    def jobs(self, scene: Scene) -> Iterable[Job]:
        visits = cover(scene.points["xyz"], self.cropper, self.settings.votes)
        return (partial(self._visit, scene, visit) for visit in visits)

    def weights(self, crop: Crop) -> Float[np.ndarray, " n"]:
        """It has few votes, and trusts the middle of a crop over its cut edge."""
        return 1.1 - np.square(crop.distance / max(crop.distance.max(), 1e-9))

    def ballot(self, scene: Scene, classes: int) -> Ballot:
        cropping = self.cropper.metric
        return Votes(scene.points["xyz"], classes, self.fill, cropping.voxel or cropping.size / cropping.points**0.5)

    @property
    def fill(self) -> int:
        return self.settings.fill or (1 if self.cropper.metric.voxel else 4)

    @property
    def details(self) -> dict[str, Any]:
        return {"votes": self.settings.votes}


class Windows(Protocol):
    """Coverage that reads each square of side `eval.window` in one piece, with a margin."""

    name = "coverage"

    def jobs(self, scene: Scene) -> Iterable[Job]:
        return (partial(self._window, scene, center) for center in window_centers(scene.points["xyz"], self._side))

    def plan(self, scene: Scene) -> Iterator[Job]:
        """A square's turns follow each other, as they mostly share a bucket and so a batch."""
        return chain.from_iterable(zip(*(turn.jobs(scene) for turn in self._turns()), strict=True))

    def weights(self, crop: Crop) -> Float[np.ndarray, " n"]:
        """Greatest in the point's own square."""
        return 1 / (1 + np.square(np.square(2 * crop.distance / self._side)))

    def ballot(self, scene: Scene, classes: int) -> Ballot:
        return Blend(scene.points["xyz"], classes, resolution(self.cropper.metric))

    @property
    def context(self) -> tuple[float, float]:
        """A whole window may not fit in memory. Small cells let a dense scan's tiles cut windows short."""
        return self._side / 16, self._side * (1 + 2 * self.settings.margin)

    @property
    def details(self) -> dict[str, Any]:
        return {"window": self._side}

    @property
    def _side(self) -> float:
        assert self.settings.window
        return self.settings.window * self.cropper.scale

    def _window(self, scene: Scene, center: Float[np.ndarray, " 3"]) -> list[Crop]:
        rows = scene.column(center, self._side * (1 + 2 * self.settings.margin))
        return [self._cut(scene, rows, center, self._rng(0), limit=False)]


class Whole(Protocol):
    """MinkUNet's: the scene in one piece."""

    def jobs(self, scene: Scene) -> Iterable[Job]:
        rows, center = np.arange(len(scene)), scene.points["xyz"].mean(axis=0)
        return [lambda: [self._cut(scene, rows, center, self._rng(0), limit=False)]]


class _Strided(Protocol):
    @property
    def details(self) -> dict[str, Any]:
        return {"stride": self._stride}

    @property
    def _stride(self) -> float:
        if self.settings.stride >= (size := self.cropper.cropping.size):
            raise UserError(f"`eval.stride` must be under `crop.size`, {size}, or crops would leave gaps.")
        return self.settings.stride * self.cropper.scale


class Columns(_Strided):
    """IAF-Net's on S3DIS: a column on each occupied cell of a fine grid."""

    def jobs(self, scene: Scene) -> Iterable[Job]:
        xyz, size = scene.points["xyz"], self.cropper.metric.size
        firsts = group_cells(cells := cell_of(xyz[:, :2], self._stride))[0]
        centers = np.c_[cell_centers(cells[firsts], self._stride), xyz[firsts, 2]]
        visits = zip(centers, cell_hash(cells[firsts]), strict=True)
        return (partial(self._visit, scene, Visit(center, seed, size)) for center, seed in visits)

    @property
    def advice(self) -> str:
        count = round((self.cropper.metric.size / self._stride) ** 2)
        return f"The paper's protocol puts {count} columns over each point. For a quick score: eval --protocol=coverage"


class Blocks(_Strided):
    """IAF-Net's on ScanNet: a sliding block, all of whose points are read."""

    def jobs(self, scene: Scene) -> Iterable[Job]:
        centers = _block_centers(scene.points["xyz"], self.cropper.metric.size, self._stride)
        return (partial(self._block, scene, center) for center in centers)

    def _block(self, scene: Scene, center: Float[np.ndarray, " 3"]) -> list[Crop]:
        """All of a block's points, filled up with repeats, shuffled, and dealt into inputs."""
        rows, size = scene.column(center, self.cropper.metric.size * (1 + 1e-6)), self.cropper.metric.points
        if not len(rows):
            return []
        rng = self._rng(len(rows))
        missing = -len(rows) % size
        rows = rng.permutation(np.r_[rows, rng.choice(rows, missing, replace=missing > len(rows))])
        return [self._cut(scene, part, center, rng) for part in rows.reshape(-1, size)]


class Passes(Protocol):
    """Point Transformer's: pass t takes each voxel's t-th point, cyclically, until every point has been seen."""

    def jobs(self, scene: Scene) -> Iterable[Job]:
        voxel = group_cells(cell_of(scene.points["xyz"], self.cropper.metric.voxel or 1e-6))[1]
        by_voxel, counts = np.argsort(voxel, kind="stable"), np.bincount(voxel)
        starts = np.cumsum(counts) - counts
        # Heaps of repeated points would call for endless passes. Points left over take their neighbour's label.
        for turn in range(min(int(counts.max()), 100)):
            yield partial(self._overlapping_crops, scene, np.sort(by_voxel[starts + turn % counts]), turn)

    def _overlapping_crops(self, scene: Scene, rows: Int64[np.ndarray, " n"], seed: int) -> list[Crop]:
        rng, xyz, crops = self._rng(seed), scene.points["xyz"][rows], []
        unseen = np.ones(len(rows), bool)
        while unseen.any():
            first = rng.choice(np.flatnonzero(unseen))
            distance = self.cropper.distance(xyz, xyz[first])
            distance[first] = -1
            near = np.sort(np.argsort(distance, kind="stable")[: self.cropper.metric.points])
            unseen[near] = False
            crops.append(self._cut(scene, rows[near], xyz[first], rng, thin=False))
        return crops


class Spheres(Protocol):
    """KPConv's: spheres, of which only the inner part votes."""

    def jobs(self, scene: Scene) -> Iterable[Job]:
        visits = cover(scene.points["xyz"], self.cropper, self.settings.sphere_votes)
        return (partial(self._visit, scene, visit) for visit in visits)

    def weights(self, crop: Crop) -> Float[np.ndarray, " n"]:
        cropping = self.cropper.metric
        return (crop.distance <= MIDDLE["sphere"] * cropping.size / 2 + (cropping.voxel or 0)) * 1.0

    @property
    def details(self) -> dict[str, Any]:
        return {"votes": self.settings.sphere_votes}


# By the value of `eval.paper`.
PAPERS: dict[str, Callable[..., Protocol]] = {
    "columns": Columns,
    "blocks": Blocks,
    "whole": Whole,
    "passes": Passes,
    "spheres": Spheres,
}


def _block_centers(xyz: Float[np.ndarray, "n 3"], size: float, stride: float) -> Float[np.ndarray, "blocks 3"]:
    """A sliding window from the scene's corner, with the last block moved back inside. Empty space is skipped."""
    low, high = xyz[:, :2].min(axis=0), xyz[:, :2].max(axis=0)
    cells = np.floor((xyz[:, :2] - low) / stride).astype(np.int64)
    cells = cells[group_cells(cells)[0]]
    behind = np.indices((int(np.ceil(size / stride)),) * 2).reshape(2, -1).T
    steps = (cells[:, None] - behind).reshape(-1, 2).clip(min=0)
    corners = np.unique(np.minimum(low + steps * stride, np.maximum(high - size, low)), axis=0)
    return np.c_[corners + size / 2, np.zeros(len(corners))]
