"""From the dabs to every node's odds."""

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float32, Int

from iaf_jax.completion.dabs import RADIUS, Dabs
from iaf_jax.completion.doubts import trusted
from iaf_jax.completion.forest import forest_odds
from iaf_jax.completion.graph import Graph
from iaf_jax.completion.nodes import Nodes
from iaf_jax.completion.prior import Advice, Prior, normalised
from iaf_jax.completion.review import uncertainty
from iaf_jax.completion.segments import segmentations
from iaf_jax.completion.traits import SIZES, own_traits, segment_traits, surroundings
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


class Spread(NamedTuple):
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
    traits = [
        own_traits(graph.looks, graph.heights[:, None]),
        *chain.from_iterable(prefetch(lambda size: surroundings(graph, size), SIZES)),
        *prefetch(lambda segments: segment_traits(graph, segments), cuts * method.segments),
        *(prior.traits(nodes, graph.looks) if prior else ()),
    ]
    trust = trusted(dabs, traits, cuts, classes) if method.doubts else np.ones(len(dabs.classes), bool)
    doubted = [dabs.middle(graph.xyz, dab) for dab in np.flatnonzero(~trust).tolist()]
    fixed = painted.copy()
    fixed[dabs.nodes[~trust[dabs.owners]]] = -1
    dabs = dabs.select(trust)
    votes = forest_odds(traits, dabs, classes)
    extents = _extents(graph, dabs, classes) if method.extents else np.ones(classes, np.float32)
    odds = normalised(votes**2 * extents)
    if method.smoothing:
        odds, votes = prefetch(lambda each: graph.smoothed(each, fixed), (odds, votes))
    if advice := prior and Advice.of(prior, nodes, dabs, classes):
        odds = advice.pooled(odds, nodes, cuts)
    return Spread(odds, uncertainty(odds, votes, extents), advice, doubted, cuts)


def _extents(graph: Graph, dabs: Dabs, classes: int) -> Float32[np.ndarray, " classes"]:
    """A class whose dabs lie far apart is probably large. Without this, a whiteboard takes over its wall."""
    numbers, extents = dabs.classes[dabs.owners], np.zeros(classes, np.float32)
    for number in np.unique(numbers):
        extents[number] = graph.xyz[dabs.nodes[numbers == number]].var(axis=0).sum() + RADIUS**2
    return np.maximum(extents / extents.max(), _LEAST_EXTENT)
