"""Adding up what the network said of each crop, and spreading it to every point."""

import numpy as np
from jaxtyping import Float, Float32, Int32

from iaf_jax.host import kdtree
from iaf_jax.host.compiling import kernel
from iaf_jax.inputs.crops import Crop
from iaf_jax.runtime.threads import prefetch

_CHUNK = 1 << 15


class Votes:
    def __init__(self, xyz: Float[np.ndarray, "n 3"], classes: int, fill: int, spacing: float | None) -> None:
        """Each point will read the `fill` nearest that have votes. Those past about `spacing` count for less."""
        self._xyz, self._fill, self._spacing = xyz, fill, spacing
        self._sums = np.zeros((len(xyz), classes + 1), np.float32)  # Weighted log-probabilities, then the weight.

    def add(self, cut: Crop, results: dict[str, np.ndarray], weights: Float[np.ndarray, " filled"]) -> None:
        """Gives each row its slot's vote. A point that was drawn twice votes twice."""
        _add_rows(self._sums, cut.members, cut.slots, results["log_probabilities"], weights.astype(np.float32))

    def count(self) -> tuple[Int32[np.ndarray, " n"], Float32[np.ndarray, " n"]]:
        """Each point's class and its probability."""
        seen, fill, spacing = np.flatnonzero(self._sums[:, -1]), self._fill, self._spacing
        own_votes_suffice = fill == 1 and len(seen) == len(self._xyz)
        tree = None if own_votes_suffice else kdtree.build(self._xyz[seen])

        def decide(start: int) -> tuple[np.ndarray, np.ndarray]:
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
            scores = pooled[:, :-1] / pooled[:, -1:]
            odds = np.exp(scores - scores.max(axis=1, keepdims=True))
            return scores.argmax(axis=1).astype(np.int32), 1 / odds.sum(axis=1)

        labels, confidence = zip(*prefetch(decide, range(0, len(self._xyz), _CHUNK)), strict=True)
        return np.concatenate(labels), np.concatenate(confidence)


@kernel
def _add_rows(sums: np.ndarray, rows: np.ndarray, slots: np.ndarray, values: np.ndarray, weights: np.ndarray) -> None:
    for member, row in enumerate(rows):
        slot = slots[member]
        for column in range(values.shape[1]):
            sums[row, column] += weights[slot] * values[slot, column]
        sums[row, -1] += weights[slot]
