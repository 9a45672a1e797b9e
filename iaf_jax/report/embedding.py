"""The points whose features the report embeds: as many of each class, however rare it is."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from iaf_jax.data.cache import StoredScene
from iaf_jax.inputs.crops import Crop

_POINTS_PER_CLASS = 100  # As in the IAF-Net paper's Figure 16.
_MOST_POINTS = 3000  # t-SNE is slow.


class Sample(NamedTuple):
    lot: Float[np.ndarray, " n"]  # Each point draws one, once. Those with the lowest are a uniform sample.
    distance: Float[np.ndarray, " n"]  # From the middle of the crop that saw it.
    truth: Int[np.ndarray, " n"]
    inputs: Float[np.ndarray, "n channels"]
    features: Float[np.ndarray, "n width"]


class FeatureSampler:
    """Watches the crops of any number of scenes, and keeps a uniform sample of each class's points among them."""

    def __init__(self, classes: int) -> None:
        self.sample: Sample | None = None
        self._classes, self._quota = classes, max(1, min(_POINTS_PER_CLASS, _MOST_POINTS // classes))

    def begin(self, name: str, targets: Int[np.ndarray, " n"]) -> None:
        """The crops that follow are of this scene."""
        self._targets, self._lots = (
            targets,
            np.random.default_rng(zlib.crc32(ascii(name).encode())).random(len(targets)),
        )

    def __call__(self, crop: Crop, views: dict[str, np.ndarray], _: np.ndarray) -> None:
        lot, truth = self._lots[crop.rows], self._targets[crop.rows]
        few = self._winners(lot, crop.distance, truth)
        inputs = np.c_[crop.xyz[few], crop.features[few]]
        seen = Sample(lot[few], crop.distance[few], truth[few], inputs, views["features"][few])
        both = Sample(*map(np.concatenate, zip(self.sample, seen, strict=True))) if self.sample else seen
        kept = self._winners(both.lot, both.distance, both.truth)
        self.sample = Sample(*(values[kept] for values in both))

    def richest_in_a_short_class(self, scenes: Sequence[StoredScene]) -> StoredScene | None:
        """The scene to watch next. None if these have nothing of the classes that the sample is short of."""
        found = np.bincount(self.sample.truth if self.sample else [], minlength=self._classes)
        wanted = [np.minimum(scene.counts[: self._classes], self._quota - found).sum() for scene in scenes]
        return scenes[int(np.argmax(wanted))] if any(wanted) else None

    def _winners(
        self, lot: Float[np.ndarray, " n"], distance: Float[np.ndarray, " n"], truth: Int[np.ndarray, " n"]
    ) -> Int[np.ndarray, " few"]:
        """A point that was seen twice counts where it was nearest the middle."""
        order = np.lexsort((distance, lot, truth))
        order = order[(np.diff(lot[order], prepend=-1) != 0) & (truth[order] >= 0) & (truth[order] < self._classes)]
        return order[np.arange(len(order)) - np.searchsorted(truth[order], truth[order]) < self._quota]
