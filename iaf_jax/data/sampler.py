"""Training crops, each a pure function of the seed and its own numbers."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int32, Int64, UInt32

from iaf_jax.data.cells import group_cells
from iaf_jax.data.classes import IGNORED
from iaf_jax.data.crops import Cropper, Cut
from iaf_jax.data.dataset import Dataset
from iaf_jax.data.scene import Scene
from iaf_jax.settings.schema import Settings

_TRIES = 10
_OCCUPANCY_GRID = np.array([31, 31, 62])


class Example(NamedTuple):
    cut: Cut
    labels: Int32[np.ndarray, " n"]
    key: UInt32[np.ndarray, " 2"]  # For the network's own random draws.
    scene: str

    def shrunk(self, count: int) -> "Example":
        kept = self.cut.middle(count)
        return self._replace(cut=self.cut.select(kept), labels=self.labels[kept])


def overlaid(first: Example, second: Example, cropper: Cropper) -> Example:
    """The middles of two crops in one space, so that objects turn up outside their usual surroundings."""
    first, second = (each.shrunk(max(1, cropper.crop.points // 2)) for each in (first, second))
    apart = (first.cut.xyz.mean(axis=0) - second.cut.xyz.mean(axis=0)) * np.array([1, 1, 0], np.float32)
    cut = first.cut.joined(second.cut._replace(xyz=second.cut.xyz + apart))
    if "region" in cropper.channels:  # Each crop numbers its regions from 0, largest first. They take turns.
        cut.features[:, -1] = 2 * cut.features[:, -1] + (np.arange(len(cut.rows)) >= len(first.labels))
    return Example(cut, np.r_[first.labels, second.labels], first.key, f"{first.scene} + {second.scene}")


class Sampler:
    def __init__(self, dataset: Dataset, settings: Settings, cropper: Cropper) -> None:
        self._dataset, self._settings, self._cropper = dataset, settings, cropper
        weights = np.array([scene.size if settings.crop.scenes == "by_size" else 1 for scene in dataset.train])
        self._chances = weights / weights.sum()

    def example(self, step: int, position: int, attempt: int = 0) -> Example:
        rng, mix = np.random.default_rng([self._settings.seed, step, position, attempt]), self._settings.augment.mix
        example = self._draw(rng)
        return overlaid(example, self._draw(rng), self._cropper) if mix and rng.random() < mix else example

    def _draw(self, rng: np.random.Generator) -> Example:
        dataset, augment, cropper = self._dataset, self._settings.augment, self._cropper
        stored = dataset.train[rng.choice(len(dataset.train), p=self._chances)]
        scene = stored.open()
        for _ in range(_TRIES):
            center = scene.points["xyz"][rng.integers(len(scene))]
            rows = cropper.rows_around(scene, center)
            if self._is_worth_training_on(scene, rows, center):
                break
        if augment.point_drop and rng.random() < augment.point_drop:
            rows = np.sort(rng.choice(rows, len(rows) - len(rows) // 5, replace=False))
        cut = cropper.cut(scene, cropper.draw(rows, rng), center, rng, augment)
        labels = dataset.classes.numbers(scene.points["code"][cut.rows])
        return Example(cut, labels, rng.integers(2**32, size=2, dtype=np.uint32), stored.name)

    def _is_worth_training_on(
        self, scene: Scene, rows: Int64[np.ndarray, " n"], center: Float[np.ndarray, " 3"]
    ) -> bool:
        crop = self._cropper.metric
        if not (crop.min_labelled or crop.min_occupied):
            return True
        points = scene.points.take(rows)
        extent = np.array([crop.size, crop.size, max(np.ptp(points["xyz"][:, 2]), 1e-6)])
        cells = np.floor((points["xyz"] - center) / extent * _OCCUPANCY_GRID).astype(np.int64)
        labelled = np.mean(self._dataset.classes.numbers(points["code"]) != IGNORED)
        return (
            labelled >= crop.min_labelled and len(group_cells(cells)[0]) >= crop.min_occupied * _OCCUPANCY_GRID.prod()
        )
