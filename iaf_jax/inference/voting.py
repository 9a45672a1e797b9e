"""Adding up what the network said of each crop, and spreading it to every point."""

import numpy as np
from jaxtyping import Float, Float32, Int, Int32

from iaf_jax.ops import kdtree
from iaf_jax.prefetch import prefetch

_CHUNK = 1 << 15


class Votes:
    def __init__(self, xyz: Float[np.ndarray, "n 3"], classes: int) -> None:
        self._xyz = xyz
        self._sums = np.zeros((len(xyz), classes + 1), np.float32)  # Weighted log-probabilities, then the weight.

    def add(self, rows: Int[np.ndarray, " m"], log_probabilities: Float[np.ndarray, "m c"], weights: Float[np.ndarray, " m"]) -> None:
        """A point that was drawn twice votes twice."""
        _add_rows(self._sums, rows, log_probabilities, weights)

    def count(self, fill: int, spacing: float | None) -> tuple[Int32[np.ndarray, " n"], Float32[np.ndarray, " n"]]:
        """Each point's class and its probability, from the `fill` nearest points that have votes.

        With a `spacing`, those further off than about that count for less.
        """
        seen = np.flatnonzero(self._sums[:, -1])
        tree = kdtree.build(self._xyz[seen])

        def decide(start: int) -> tuple[np.ndarray, np.ndarray]:
            xyz = self._xyz[start : start + _CHUNK]
            nearest = seen[kdtree.nearest(tree, xyz, min(fill, len(seen)))]
            if fill == 1:  # A point with votes keeps its own, even beside a duplicate.
                own = np.arange(start, start + len(xyz))[:, None]
                nearest = np.where(self._sums[own, -1] > 0, own, nearest)
            weights = np.ones(nearest.shape, np.float32)
            if spacing:
                gaps = np.square(self._xyz[nearest] - xyz[:, None]).sum(axis=-1) + spacing**2
                weights = (gaps[:, :1] / gaps).astype(np.float32)
            pooled = np.einsum("nk,nkc->nc", weights, self._sums.take(nearest, axis=0))
            scores = pooled[:, :-1] / pooled[:, -1:]
            return scores.argmax(axis=1).astype(np.int32), 1 / np.exp(scores - scores.max(axis=1, keepdims=True)).sum(axis=1)

        labels, confidence = zip(*prefetch(decide, range(0, len(self._xyz), _CHUNK)), strict=True)
        return np.concatenate(labels), np.concatenate(confidence)


@kdtree.kernel
def _add_rows(sums: np.ndarray, rows: np.ndarray, values: np.ndarray, weights: np.ndarray) -> None:
    for draw, row in enumerate(rows):
        for column in range(values.shape[1]):
            sums[row, column] += weights[draw] * values[draw, column]
        sums[row, -1] += weights[draw]
