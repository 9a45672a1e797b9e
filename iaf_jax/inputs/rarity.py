"""Places for training crops that show the rare classes more often than chance would."""

from collections.abc import Sequence

import numpy as np

from iaf_jax.data.cache import StoredScene
from iaf_jax.data.scene import Scene

_FEW_POINTS = 300  # A class with fewer may be a slip of the labeller's, and is drawn less.
_MOST_TRIED = 2**16


class Rarity:
    def __init__(self, scenes: Sequence[StoredScene]) -> None:
        self._scenes, self._counts = scenes, np.array([scene.counts for scene in scenes])
        totals = self._counts.sum(axis=0)
        weights = np.minimum(totals / _FEW_POINTS, 1) ** 2 / np.sqrt(totals / totals.sum() + 0.002)
        self._chances = weights / weights.sum()

    def draw(self, rng: np.random.Generator) -> tuple[StoredScene, int]:
        """A target, and a scene that has it."""
        counts = self._counts[:, target := rng.choice(len(self._chances), p=self._chances)]
        return self._scenes[rng.choice(len(counts), p=counts / counts.sum())], target


def row_with(target: int, stored: StoredScene, scene: Scene, rng: np.random.Generator) -> int:
    """Any of the target's points, without reading the whole scene."""
    while True:
        rows = rng.integers(len(scene), size=min(2 * len(scene) // stored.counts[target], _MOST_TRIED))
        if len(found := rows[stored.labels(scene.points["code"][rows]) == target]):
            return int(found[0])
