"""Cutting the graph into segments, such as a wall or a chair's seat, by Felzenszwalb and Huttenlocher's rule."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int

from iaf_jax.completion.graph import Graph
from iaf_jax.host.compiling import kernel, native
from iaf_jax.runtime.threads import prefetch

_COARSENESS = (0.5, 2.0, 8.0, 32.0)
_FEWEST = 10  # Nodes in a segment.


def segmentations(graph: Graph) -> list[Int[np.ndarray, " n"]]:
    """Each node's segment, by several cues and at several sizes. No one cut is right for every class."""
    shape = graph.bend + 0.3 * graph.step
    cues = [shape, graph.step, *[2 * graph.contrast, shape + 2 * graph.contrast] * bool(graph.looks.size)]

    def cuts(weights: Float[np.ndarray, " edges"]) -> Iterator[Int[np.ndarray, " n"]]:
        # The leading 16 bits are enough, and NumPy sorts so few by radix.
        order = np.argsort((np.abs(weights, dtype=np.float32).view(np.uint32) >> 15).astype(np.uint16), kind="stable")
        ends, weights = graph.ends.take(order, axis=1), weights[order]
        for coarseness in _COARSENESS:
            yield np.unique(_merged(len(graph), ends, weights, coarseness), return_inverse=True)[1].astype(np.int32)

    return [each for found in prefetch(lambda cue: list(cuts(cue)), cues) for each in found]


@kernel
def _merged(count: int, ends: np.ndarray, weights: np.ndarray, coarseness: float) -> np.ndarray:
    """An edge joins two segments if it is hardly heavier than those inside them, or at last if one is tiny."""
    parents, sizes, limits = np.arange(count), np.ones(count, np.int64), np.full(count, coarseness)
    for tidying in (False, True):
        for edge, weight in enumerate(weights):
            a, b = _root(parents, ends[0, edge]), _root(parents, ends[1, edge])
            if a != b and (min(sizes[a], sizes[b]) < _FEWEST if tidying else weight <= min(limits[a], limits[b])):
                parents[a] = b
                sizes[b] += sizes[a]
                limits[b] = weight + coarseness / sizes[b]
    return np.array([_root(parents, node) for node in range(count)])


@native
def _root(parents: np.ndarray, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node
