"""From the dabs to every node's odds."""

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float32, Int
from sklearn.ensemble import ExtraTreesClassifier

from iaf_jax.completion.dabs import RADIUS, Dabs
from iaf_jax.completion.doubts import trusted
from iaf_jax.completion.forest import forest_odds, grown_forest
from iaf_jax.completion.graph import Graph, Reference
from iaf_jax.completion.nodes import Nodes
from iaf_jax.completion.prior import Advice, Prior, normalised
from iaf_jax.completion.review import uncertainty
from iaf_jax.completion.segments import segmentations
from iaf_jax.completion.traits import SIZES, Traits, own_traits, segment_traits, surroundings
from iaf_jax.runtime.threads import prefetch

_LEAST_EXTENT = 0.03  # Of the widest class's. A forest that is sure still finds a class that was painted in one spot.


@dataclass(frozen=True)
class Method:
    """The ingredients, which benchmarks.dabs leaves out one at a time."""

    segments: bool = True
    smoothing: bool = True
    extents: bool = True
    doubts: bool = True
    model: bool = True


class Learner(NamedTuple):
    """What the dabs have taught."""

    forest: ExtraTreesClassifier
    extents: Float32[np.ndarray, " classes"]
    reference: Reference
    method: Method

    def odds(
        self, graph: Graph, traits: list[Traits], fixed: Int[np.ndarray, " n"]
    ) -> list[Float32[np.ndarray, "n classes"]]:
        """With the extents, and as the trees voted."""
        votes = forest_odds(self.forest, traits, len(self.extents))
        both = [normalised(votes**2 * self.extents), votes]
        return list(prefetch(lambda each: graph.smoothed(each, fixed), both)) if self.method.smoothing else both


def described(graph: Graph, cuts: list[Int[np.ndarray, " n"]], method: Method) -> list[Traits]:
    return [
        own_traits(graph.looks, graph.heights[:, None]),
        *chain.from_iterable(prefetch(lambda size: surroundings(graph, size), SIZES)),
        *prefetch(lambda segments: segment_traits(graph, segments), cuts * method.segments),
    ]


class Spread(NamedTuple):
    learner: Learner
    odds: Float32[np.ndarray, "nodes classes"]
    uncertainty: Float[np.ndarray, " nodes"]
    advice: Advice | None
    doubted: list[int]  # A node in the middle of each dab that was not learned from.
    segmentations: list[Int[np.ndarray, " nodes"]]

    def of_points(self, rows: np.ndarray, nodes: Nodes) -> Float[np.ndarray, "m classes"]:
        odds = self.odds[nodes.owners[rows]]
        return self.advice.refined(odds, rows) if self.advice else odds


def spread(
    graph: Graph, nodes: Nodes, painted: Int[np.ndarray, " nodes"], classes: int, prior: Prior | None, method: Method
) -> Spread:
    """`painted` has class numbers, and is negative elsewhere."""
    cuts, dabs = segmentations(graph), Dabs.of(graph.xyz, painted)
    traits = described(graph, cuts, method) + (prior.traits(nodes, graph.looks) if prior else [])
    trust = trusted(dabs, traits, cuts, classes) if method.doubts else np.ones(len(dabs.classes), bool)
    doubted = [dabs.middle(graph.xyz, dab) for dab in np.flatnonzero(~trust).tolist()]
    fixed = painted.copy()
    fixed[dabs.nodes[~trust[dabs.owners]]] = -1
    dabs = dabs.select(trust)
    extents = _extents(graph, dabs, classes) if method.extents else np.ones(classes, np.float32)
    learner = Learner(grown_forest(traits, dabs), extents, graph.reference, method)
    odds, votes = learner.odds(graph, traits, fixed)
    if advice := prior and Advice.of(prior, nodes, dabs, classes):
        odds = advice.pooled(odds, nodes, cuts)
    return Spread(learner, odds, uncertainty(odds, votes, extents), advice, doubted, cuts)


def _extents(graph: Graph, dabs: Dabs, classes: int) -> Float32[np.ndarray, " classes"]:
    """A class whose dabs lie far apart is probably large. Without this, a whiteboard takes over its wall."""
    numbers, extents = dabs.classes[dabs.owners], np.zeros(classes, np.float32)
    for number in np.unique(numbers):
        extents[number] = graph.xyz[dabs.nodes[numbers == number]].var(axis=0).sum() + RADIUS**2
    return np.maximum(extents / extents.max(), _LEAST_EXTENT)
