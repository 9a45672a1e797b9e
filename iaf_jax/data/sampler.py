"""Training crops, each a pure function of (seed, step, position in the batch)."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int32, UInt32

from iaf_jax.data.crops import Inputs, draw, to_inputs
from iaf_jax.data.dataset import Dataset
from iaf_jax.settings.schema import Settings


class Example(NamedTuple):
    inputs: Inputs
    labels: Int32[np.ndarray, " n"]
    key: UInt32[np.ndarray, " 2"]  # For the network's own random draws.
    scene: str


class Sampler:
    def __init__(self, dataset: Dataset, settings: Settings) -> None:
        self._dataset, self._settings = dataset, settings
        weights = np.array([scene.size if settings.crop.scenes == "by_size" else 1 for scene in dataset.train])
        self._chances = weights / weights.sum()

    def example(self, step: int, position: int) -> Example:
        dataset, settings = self._dataset, self._settings
        rng = np.random.default_rng([settings.seed, step, position])
        stored = dataset.train[rng.choice(len(dataset.train), p=self._chances)]
        scene = stored.open()
        center = scene.points["xyz"][rng.integers(len(scene))]
        points = scene.points.take(draw(scene, center, settings.crop, rng))
        inputs = to_inputs(points, settings.crop, dataset.channels, (settings.augment, rng))
        key = rng.integers(2**32, size=2, dtype=np.uint32)
        return Example(inputs, dataset.classes.numbers(points["code"]), key, stored.name)
