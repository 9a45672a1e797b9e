"""Adding up what the network said of each crop, and spreading it to every point."""

from collections import deque
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, Float32, Int32

from iaf_jax.host import kdtree
from iaf_jax.host.compiling import kernel
from iaf_jax.inputs.crops import Crop
from iaf_jax.runtime.threads import prefetch

_CHUNK = 1 << 15


class Poll(NamedTuple):
    """The outcome for each point, however its votes were counted."""

    numbers: Int32[np.ndarray, " n"]  # The likeliest class ...
    probability: Float32[np.ndarray, " n"]  # ... and its probability, by the network alone.
    odds: Float32[np.ndarray, "n classes"]  # In proportion to the probabilities.
    heights: Float32[np.ndarray, " n"] | None = None  # Above the ground.

    @staticmethod
    def of(odds: Float32[np.ndarray, "n classes"]) -> "Poll":
        numbers, probability = _winners(odds)
        return Poll(numbers, probability, odds)


class Ballot(Protocol):
    def add(self, crop: Crop, results: dict[str, np.ndarray], weights: Float[np.ndarray, " n"]) -> None: ...

    def count(self) -> Poll: ...


class Means:
    """The weighted mean of one of the network's results at each point."""

    def __init__(
        self,
        xyz: Float[np.ndarray, "n 3"],
        width: int,
        fill: int,
        spacing: float | None,
        result: str = "log_probabilities",
    ) -> None:
        """Each point will read the `fill` nearest that have votes. Those past about `spacing` count for less."""
        self._xyz, self._fill, self._spacing, self._result = xyz, fill, spacing, result
        self._sums = np.zeros((len(xyz), width + 1), np.float32)  # The weighted values, then the weight.

    def add(self, crop: Crop, results: dict[str, np.ndarray], weights: Float[np.ndarray, " filled"]) -> None:
        """Gives each row its slot's vote. A point that was drawn twice votes twice."""
        _add_rows(self._sums, crop.members, crop.slots, results[self._result], weights.astype(np.float32))

    def means(self) -> Float32[np.ndarray, "n width"]:
        seen, fill, spacing = np.flatnonzero(self._sums[:, -1]), self._fill, self._spacing
        own_votes_suffice = fill == 1 and len(seen) == len(self._xyz)
        tree = None if own_votes_suffice else kdtree.build(self._xyz[seen])
        means = np.empty_like(self._sums[:, :-1])

        def pool(start: int) -> None:
            xyz = self._xyz[start : start + _CHUNK]
            nearest = np.repeat(np.arange(start, start + len(xyz))[:, None], min(fill, len(seen)), axis=1)
            # With a fill of 1, a point that has votes keeps its own, even beside a duplicate.
            asking = self._sums[nearest[:, 0], -1] == 0 if fill == 1 else slice(None)
            if tree is not None:
                nearest[asking] = seen[kdtree.nearest(tree, xyz[asking], nearest.shape[1])]
            weights = np.ones(nearest.shape, np.float32)
            if spacing and fill > 1:
                gaps = np.square(self._xyz[nearest] - xyz[:, None]).sum(axis=-1) + spacing**2
                weights = (gaps[:, :1] / gaps).astype(np.float32)
            pooled = np.einsum("nk,nkc->nc", weights, self._sums.take(nearest, axis=0))
            means[start : start + _CHUNK] = self._finished(pooled[:, :-1] / pooled[:, -1:])

        deque(prefetch(pool, range(0, len(self._xyz), _CHUNK)), maxlen=0)
        return means

    def _finished(self, means: Float32[np.ndarray, "n width"]) -> Float32[np.ndarray, "n width"]:
        return means


class Votes(Means):
    """The papers' ballot, which averages log-probabilities."""

    def count(self) -> Poll:
        return Poll.of(self.means())

    def _finished(self, means: Float32[np.ndarray, "n width"]) -> Float32[np.ndarray, "n width"]:
        return np.exp(means - means.max(axis=1, keepdims=True))


@kernel
def _add_rows(sums: np.ndarray, rows: np.ndarray, slots: np.ndarray, values: np.ndarray, weights: np.ndarray) -> None:
    for member, row in enumerate(rows):
        slot = slots[member]
        for column in range(values.shape[1]):
            sums[row, column] += weights[slot] * values[slot, column]
        sums[row, -1] += weights[slot]


@kernel
def _winners(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    labels, confidence = np.empty(len(sums), np.int32), np.empty(len(sums), np.float32)
    for row in range(len(sums)):
        best, most, total = 0, np.float32(0), np.float32(0)
        for column in range(sums.shape[1]):
            value = sums[row, column]
            best, most, total = column if value > most else best, max(most, value), total + value
        labels[row], confidence[row] = best, most / total
    return labels, confidence
