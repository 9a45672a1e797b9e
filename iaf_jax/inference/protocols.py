"""Test protocols: where in a scene the network looks, and what its votes weigh."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int64

from iaf_jax.data.cells import cell_centers, cell_hash, cell_of, group_cells
from iaf_jax.data.scene import Scene
from iaf_jax.errors import UserError
from iaf_jax.inference.blending import Blend
from iaf_jax.inference.coverage import MIDDLE, WINDOW_WITH_MARGIN, Visit, cover, window_centers
from iaf_jax.inference.voting import Votes
from iaf_jax.inputs.crops import Crop, Cropper
from iaf_jax.settings.schema import Augment, Eval

Job = Callable[[], list[Crop]]  # Cuts lazily, so that background threads do the work.


class Protocol(NamedTuple):
    """`kind` is "coverage", or one of the papers' as listed in `Eval.paper`."""

    kind: str
    cropper: Cropper
    settings: Eval
    augment: Augment | None = None  # Training's, of which test-time augmentation uses the turns, flips and scaling.
    turn: int = 0  # Which of `settings.augmentations` this is.

    @property
    def fill(self) -> int:
        return self.settings.fill or (4 if self.kind == "coverage" and not self.cropper.metric.voxel else 1)

    @property
    def window(self) -> float | None:
        """The side, in metres, of the squares that coverage reads in one piece, if it does."""
        side = self.settings.window
        return side * self.cropper.scale if side and self.kind == "coverage" else None

    @property
    def spacing(self) -> float | None:
        """The distance past which a vote counts for less in filling, or None for the papers' plain mean."""
        crop = self.cropper.metric
        return (crop.voxel or crop.size / crop.points**0.5) if self.kind == "coverage" else None

    def describe(self) -> dict[str, Any]:
        settings, crop = self.settings, self.cropper.metric
        described: dict[str, Any] = (
            {"name": "coverage"} if self.kind == "coverage" else {"name": "paper", "kind": self.kind}
        )
        if self.kind in ("columns", "blocks"):
            described["stride"] = self._stride
        if self.window:
            described["window"] = self.window
        elif self.kind in ("coverage", "spheres"):
            described["votes"] = settings.votes if self.kind == "coverage" else settings.sphere_votes
        if settings.augmentations > 1:
            described["augmentations"] = settings.augmentations
        return described | {"fill": self.fill, "crop_size": crop.size, "crop_points": crop.points, "voxel": crop.voxel}

    def plan(self, scene: Scene) -> Iterator[Job]:
        turns = [self._replace(turn=turn) for turn in range(self.settings.augmentations)]
        if self.window:
            centers = window_centers(scene.points["xyz"], self.window)
            return (partial(turn._window, scene, center) for center in centers for turn in turns)
        return chain.from_iterable(turn._plan(scene) for turn in turns)

    @property
    def _stride(self) -> float:
        return self.settings.stride * self.cropper.scale

    def _rng(self, seed: int | np.ndarray) -> np.random.Generator:
        return np.random.default_rng([int(seed), self.turn])

    def _cut(
        self, scene: Scene, rows: np.ndarray, center: np.ndarray, rng: np.random.Generator, **options: bool
    ) -> Crop:
        trained = self.augment if self.turn else None
        moves = trained and Augment(rotate=trained.rotate, flip=trained.flip, scale=trained.scale / 2, color_jitter=0)
        return self.cropper.cut(scene, rows, center, rng, moves, **options)

    def _plan(self, scene: Scene) -> Iterator[Job]:
        xyz, settings = scene.points["xyz"], self.settings
        if self.kind in ("columns", "blocks") and self._stride >= self.cropper.metric.size:
            raise UserError(
                f"`eval.stride` must be under `crop.size`, {self.cropper.metric.size}, or crops would leave gaps."
            )
        if self.kind == "whole":
            rng = self._rng(0)
            return iter([lambda: [self._cut(scene, np.arange(len(scene)), xyz.mean(axis=0), rng, limit=False)]])
        if self.kind == "blocks":
            return (
                partial(self._block, scene, center)
                for center in _block_centers(xyz, self.cropper.metric.size, self._stride)
            )
        if self.kind == "passes":
            return self._passes(scene)
        if self.kind == "columns":
            cells = cell_of(xyz[:, :2], self._stride)
            firsts = group_cells(cells)[0]
            centers = np.c_[cell_centers(cells[firsts], self._stride), xyz[firsts, 2]]
            visits = [
                Visit(*visit, self.cropper.metric.size) for visit in zip(centers, cell_hash(cells[firsts]), strict=True)
            ]
        else:
            visits = cover(xyz, self.cropper, settings.votes if self.kind == "coverage" else settings.sphere_votes)
        return (partial(self._visit, scene, visit) for visit in visits)

    def ballot(self, scene: Scene, classes: int) -> Blend | Votes:
        """What turns the crops' results into a label for each point."""
        if self.window and (voxel := self.cropper.metric.voxel):
            return Blend(scene.points["xyz"], classes, voxel)
        return Votes(scene.points["xyz"], classes, self.fill, self.spacing)

    def vote_weights(self, cut: Crop) -> Float[np.ndarray, " n"]:
        if self.kind == "spheres":
            return (
                cut.distance <= MIDDLE["sphere"] * self.cropper.metric.size / 2 + (self.cropper.metric.voxel or 0)
            ) * 1.0
        if self.window:  # Greatest in the point's own square.
            return 1 / (1 + np.square(np.square(2 * cut.distance / self.window)))
        if self.kind == "coverage":  # It has few votes, and trusts the middle of a crop over its cut edge.
            return 1.1 - np.square(cut.distance / max(cut.distance.max(), 1e-9))
        return np.ones(len(cut.rows))

    def _visit(self, scene: Scene, visit: Visit) -> list[Crop]:
        cropper, rng = self.cropper, self._rng(visit.seed)
        rows = cropper.rows_around(scene, visit.center, visit.size)
        return [self._cut(scene, cropper.draw(rows, rng), visit.center, rng)] if len(rows) else []

    def _window(self, scene: Scene, center: Float[np.ndarray, " 3"]) -> list[Crop]:
        assert self.window
        rows = scene.column(center, WINDOW_WITH_MARGIN * self.window)
        return [self._cut(scene, rows, center, self._rng(0), limit=False)]

    def _block(self, scene: Scene, center: Float[np.ndarray, " 3"]) -> list[Crop]:
        """All of a block's points, filled up with repeats, shuffled, and dealt into inputs."""
        rows, size = scene.column(center, self.cropper.metric.size * (1 + 1e-6)), self.cropper.metric.points
        if not len(rows):
            return []
        rng = self._rng(len(rows))
        missing = -len(rows) % size
        rows = rng.permutation(np.r_[rows, rng.choice(rows, missing, replace=missing > len(rows))])
        return [self._cut(scene, part, center, rng) for part in rows.reshape(-1, size)]

    def _passes(self, scene: Scene) -> Iterator[Job]:
        """Pass t takes each voxel's t-th point, cyclically, until every point has been seen."""
        crop = self.cropper.metric
        voxel = group_cells(cell_of(scene.points["xyz"], crop.voxel or 1e-6))[1]
        by_voxel, counts = np.argsort(voxel, kind="stable"), np.bincount(voxel)
        starts = np.cumsum(counts) - counts
        # Heaps of repeated points would call for endless passes. Points left over take their neighbour's label.
        for turn in range(min(int(counts.max()), 100)):
            yield partial(self._overlapping_crops, scene, np.sort(by_voxel[starts + turn % counts]), turn)

    def _overlapping_crops(self, scene: Scene, rows: Int64[np.ndarray, " n"], seed: int) -> list[Crop]:
        rng, xyz, cuts = self._rng(seed), scene.points["xyz"][rows], []
        unseen = np.ones(len(rows), bool)
        while unseen.any():
            first = rng.choice(np.flatnonzero(unseen))
            distance = self.cropper.distance(xyz, xyz[first])
            distance[first] = -1
            near = np.sort(np.argsort(distance, kind="stable")[: self.cropper.metric.points])
            unseen[near] = False
            cuts.append(self._cut(scene, rows[near], xyz[first], rng, thin=False))
        return cuts


def _block_centers(xyz: Float[np.ndarray, "n 3"], size: float, stride: float) -> Float[np.ndarray, "blocks 3"]:
    """A sliding window from the scene's corner, with the last block moved back inside. Empty space is skipped."""
    low, high = xyz[:, :2].min(axis=0), xyz[:, :2].max(axis=0)
    cells = np.floor((xyz[:, :2] - low) / stride).astype(np.int64)
    cells = cells[group_cells(cells)[0]]
    behind = np.indices((int(np.ceil(size / stride)),) * 2).reshape(2, -1).T
    steps = (cells[:, None] - behind).reshape(-1, 2).clip(min=0)
    corners = np.unique(np.minimum(low + steps * stride, np.maximum(high - size, low)), axis=0)
    return np.c_[corners + size / 2, np.zeros(len(corners))]
