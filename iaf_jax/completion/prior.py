"""Putting a trained model's labels to use, whatever the user's classes and codes are."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float32, Int

from iaf_jax.completion.dabs import Dabs
from iaf_jax.completion.nodes import Nodes, group_means
from iaf_jax.completion.traits import Traits, own_traits
from iaf_jax.data.classes import Classes
from iaf_jax.inference.prediction import Prediction
from iaf_jax.io import CHUNK_POINTS
from iaf_jax.io.conventions import Asprs

_TRACE = 0.1  # A smaller share of a class's dabs hardly ties it to one of the model's.
_PLENTY = 0.7  # A larger one ties it no more closely, so the forest decides between two such classes.
_STRICTNESS = 5
_HOPE = 0.1  # Added to each class's odds, so that a model that is sure overrules a forest that is.
_LAST_SAY = 0.25  # The power of the model's opinion of a point, against the odds of the point's segments.
_ANKLE = 0.1  # Metres. Above this, heights count by their ratio.
# A dab on the second class also speaks for the first, by this much.
_KIN = {
    (Asprs.MEDIUM_VEGETATION, Asprs.HIGH_VEGETATION): 0.8,
    (Asprs.HIGH_VEGETATION, Asprs.MEDIUM_VEGETATION): 0.8,
    (Asprs.LOW_VEGETATION, Asprs.GROUND): 0.2,
    (Asprs.LOW_VEGETATION, Asprs.MEDIUM_VEGETATION): 0.2,
    (Asprs.LOW_VEGETATION, Asprs.HIGH_VEGETATION): 0.2,
}


class Prior(NamedTuple):
    """What a model made of every point, in its own classes."""

    classes: Classes
    numbers: Int[np.ndarray, " n"]
    confidence: Float32[np.ndarray, " n"]
    heights: Float32[np.ndarray, " n"] | None  # Above the ground. Only a model with ASPRS classes has them.

    @staticmethod
    def of(prediction: Prediction, classes: Classes) -> "Prior":
        parts = np.array_split(prediction.labels, len(prediction.labels) // CHUNK_POINTS + 1)
        numbers = np.concatenate([classes.numbers(part).astype(np.int16) for part in parts])
        return Prior(classes, numbers, prediction.confidence, prediction.height_above_ground)

    def traits(self, nodes: Nodes, looks: Float[np.ndarray, "nodes width"]) -> list[Traits]:
        """The model knows shapes, so heights and looks must tell the rest. Trees draw columns at random, so
        repeating one gives it weight.
        """
        heights = [] if self.heights is None else [np.arcsinh(nodes.means(self.heights)[:, None] / _ANKLE)] * 2
        return [own_traits(looks, *heights)] * 8


class Advice(NamedTuple):
    """A model's labels, in the user's classes."""

    prior: Prior
    translation: Float32[np.ndarray, "theirs classes"]
    alike: Float32[np.ndarray, "classes classes"]  # How far two classes' dabs lie on the same ones of the model's.

    @staticmethod
    def of(prior: Prior, nodes: Nodes, dabs: Dabs, classes: int) -> "Advice":
        """Each of the model's classes stands for the user's whose dabs lie on it, or for any if there are none."""
        shares = dabs.means(nodes.shares(prior.numbers, len(prior.classes))[dabs.nodes])
        found = normalised(np.eye(classes)[:, dabs.classes] @ shares).T
        kinship = np.eye(len(prior.classes))
        for pair, share in _KIN.items() if prior.heights is not None else ():
            kinship[tuple(map(prior.classes.codes.index, pair))] = share
        ties = (np.minimum(kinship @ found, _PLENTY) + _TRACE) ** _STRICTNESS
        alike = np.minimum(found[:, :, None], found[:, None]).sum(axis=0) ** 2
        return Advice(
            prior._replace(heights=None),
            normalised(ties).astype(np.float32),
            np.maximum(alike, np.eye(classes), dtype=np.float32),
        )

    def weighed(self, odds: Float[np.ndarray, "m classes"], rows: np.ndarray) -> Float[np.ndarray, "m classes"]:
        """The odds of these points, given what the model says of them."""
        return normalised((odds + _HOPE) * self._opinion(rows))

    def pooled(
        self, odds: Float[np.ndarray, "nodes classes"], nodes: Nodes, segmentations: Sequence[Int[np.ndarray, " nodes"]]
    ) -> Float[np.ndarray, "nodes classes"]:
        """Averaging over segments mends the patches that the model leaves on a roof or a lawn."""
        odds = self.weighed(odds, nodes.rows)
        pooled = reduce(np.add, (group_means(each, odds)[each] for each in segmentations))
        # It is not to decide between classes that the model takes for one, or a bank would swallow its stream.
        return normalised(pooled @ self.alike * odds / (odds @ self.alike))

    def refined(self, pooled: Float[np.ndarray, "m classes"], rows: np.ndarray) -> Float[np.ndarray, "m classes"]:
        """Gives back the detail that pooling loses, such as a lone tree in a sparse survey."""
        return normalised((pooled + _HOPE / 5) * self._opinion(rows) ** _LAST_SAY)

    def _opinion(self, rows: np.ndarray) -> Float32[np.ndarray, "m classes"]:
        sure = self.prior.confidence[rows, None]
        return sure * self.translation[self.prior.numbers[rows]] + (1 - sure) / self.translation.shape[1]


def normalised(odds: Float[np.ndarray, "n classes"]) -> Float[np.ndarray, "n classes"]:
    return odds / np.maximum(odds.sum(axis=1, keepdims=True), 1e-30)
