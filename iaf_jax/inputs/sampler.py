"""Training crops, each a pure function of the seed and its own numbers."""

from functools import cache, lru_cache

import numpy as np
from jaxtyping import Float, Int32, Int64
from msgspec.structs import replace

from iaf_jax.data.cache import StoredScene, hold
from iaf_jax.data.cells import group_cells
from iaf_jax.data.classes import IGNORED
from iaf_jax.data.dataset import Dataset
from iaf_jax.data.scene import Scene
from iaf_jax.inputs.crops import Crop, Cropper
from iaf_jax.inputs.examples import Example, overlaid, resampled, stacked, with_strays
from iaf_jax.inputs.rarity import Rarity, row_with
from iaf_jax.settings.schema import Settings

_TRIES = 10
_FRESH_SCENES = 128  # Of an endless data set, this many are in use at a time ...
_CROPS_PER_FRESH_SCENE = 24  # ... and each gives about this many crops before another takes its place.
_OCCUPANCY_GRID = np.array([31, 31, 62])
_FEW_LABELS = 0.05  # Below this share, a list of a scene's labelled points is small, and beats drawing until one is.


class Sampler:
    def __init__(self, dataset: Dataset, settings: Settings, cropper: Cropper) -> None:
        self._dataset, self._settings, self._cropper = dataset, settings, cropper
        labelled = np.array([scene.counts.sum() for scene in dataset.train])
        weights = labelled if settings.crop.scenes == "by_size" else labelled > 0
        self._chances, self._rarity = weights / weights.sum(), Rarity(dataset.train)
        self._fresh_scene = lru_cache(_FRESH_SCENES + 4)(self._make_scene)
        self._labelled_rows = cache(lambda stored: np.flatnonzero(_labels(stored, stored.open()) != IGNORED))

    def example(self, step: int, position: int, attempt: int = 0) -> Example:
        rng, augment = np.random.default_rng([self._settings.seed, step, position, attempt]), self._settings.augment

        def happens(chance: float) -> bool:
            return chance > 0 and rng.random() < chance

        stored, target = self._place(step, rng)
        sloping = happens(augment.slope) and not stored.is_indoors
        example = self._draw(stored, target, rng, sloping)
        if happens(augment.storeys) and stored.is_indoors:
            example = stacked(example, self._draw(*self._place(step, rng), rng), self._cropper, rng)
        elif not sloping and happens(augment.mix):  # Two hillsides would cut through each other.
            example = overlaid(example, self._draw(*self._place(step, rng), rng), self._cropper)
        rough = resampled(example, self._cropper, rng) if happens(augment.density) else example
        rough = with_strays(rough, rng) if happens(augment.strays) else rough
        return rough if (rough.labels != IGNORED).any() else example

    def _place(self, step: int, rng: np.random.Generator) -> tuple[StoredScene, int | None]:
        """A scene, and the target on which to centre the crop, if not just any."""
        if self._dataset.endless:
            oldest = step * self._settings.train.batch_size // _CROPS_PER_FRESH_SCENE
            return self._fresh_scene(oldest + int(rng.integers(_FRESH_SCENES))), None
        if self._settings.crop.rare and rng.random() < self._settings.crop.rare:
            return self._rarity.draw(rng)
        return self._dataset.train[rng.choice(len(self._chances), p=self._chances)], None

    def _make_scene(self, number: int) -> StoredScene:
        assert self._dataset.endless
        return hold(self._dataset.endless(self._settings.seed, number), self._dataset.train[0].labels)

    def _draw(
        self, stored: StoredScene, target: int | None, rng: np.random.Generator, sloping: bool = False
    ) -> Example:
        augment, cropper, scene = replace(self._settings.augment, slope=float(sloping)), self._cropper, stored.open()
        for _ in range(_TRIES):
            row = self._labelled_row(stored, scene, rng) if target is None else row_with(target, stored, scene, rng)
            center = scene.points["xyz"][row]
            rows = cropper.rows_around(scene, center)
            rows = rows[~np.isin(scene.points["code"][rows], stored.hidden)] if stored.hidden else rows
            if self._is_worth_training_on(stored, scene, rows, center):
                break
        if augment.point_drop and rng.random() < augment.point_drop:
            rows = np.sort(rng.choice(rows, len(rows) - len(rows) // 5, replace=False))
        repaints = target is not None and rng.random() < augment.repaint
        codes = [code for code, own in stored.labels.targets.items() if repaints and own == target]
        crop = cropper.cut(scene, cropper.draw(rows, rng), center, rng, augment, repaint=codes)
        key = rng.integers(2**32, size=2, dtype=np.uint32)
        return Example(crop, _voxel_labels(stored, scene, crop), key, stored.name)

    def _labelled_row(self, stored: StoredScene, scene: Scene, rng: np.random.Generator) -> int:
        if stored.counts.sum() < _FEW_LABELS * stored.size:
            return rng.choice(self._labelled_rows(stored))
        while scene.points["code"][row := int(rng.integers(len(scene)))] not in stored.labels.targets:
            pass
        return row

    def _is_worth_training_on(
        self, stored: StoredScene, scene: Scene, rows: Int64[np.ndarray, " n"], center: Float[np.ndarray, " 3"]
    ) -> bool:
        cropping = self._cropper.metric
        if not (cropping.min_labelled or cropping.min_occupied):
            return True
        xyz = scene.points["xyz"][rows]
        extent = np.array([cropping.size, cropping.size, max(np.ptp(xyz[:, 2]), 1e-6)])
        cells = np.floor((xyz - center) / extent * _OCCUPANCY_GRID).astype(np.int64)
        labelled = np.mean(_labels(stored, scene, rows) != IGNORED)
        return (
            labelled >= cropping.min_labelled
            and len(group_cells(cells)[0]) >= cropping.min_occupied * _OCCUPANCY_GRID.prod()
        )


def _labels(
    stored: StoredScene, scene: Scene, rows: Int64[np.ndarray, " n"] | slice = slice(None)
) -> Int32[np.ndarray, " n"]:
    return stored.labels(scene.points["code"][rows])


def _voxel_labels(stored: StoredScene, scene: Scene, crop: Crop) -> Int32[np.ndarray, " n"]:
    """An unlabelled point borrows a label from its voxel, or thinning would lose most of a few scattered ones."""
    labels = _labels(stored, scene, crop.rows)
    if (labels == IGNORED).any():
        asked = np.flatnonzero(labels[crop.slots] == IGNORED)
        offered = _labels(stored, scene, crop.members[asked])
        labels[crop.slots[asked[offered != IGNORED]]] = offered[offered != IGNORED]
    return labels
