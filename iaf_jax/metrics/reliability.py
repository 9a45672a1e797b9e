"""How often a model's labels are right at each confidence, and the curve that makes the two agree."""

from collections.abc import Callable

import msgspec
import numpy as np
from jaxtyping import Bool, Float, Float32, Float64

BINS = 500
_KNOTS = 16
_POINTS_PER_KNOT = 100
_REPORTED_BINS = 15

Tally = Float64[np.ndarray, "3 bins"]  # By confidence: the points, those that are right, and their summed confidence.


class Calibration(msgspec.Struct, frozen=True):
    """A rising curve through the knots, from the network's probability to the share of labels that were right."""

    claimed: tuple[float, ...]
    right: tuple[float, ...]

    def __call__(self, probability: Float[np.ndarray, " n"]) -> Float32[np.ndarray, " n"]:
        steps = 4 * BINS  # A table is several times quicker than a search for each point.
        table = np.interp(np.arange(steps + 1) / steps, self.claimed, self.right).astype(np.float32)
        return table.take((probability * steps + 0.5).astype(np.int32), mode="clip")


def with_confidence(
    odds: Float32[np.ndarray, "n classes"], confidence: Float32[np.ndarray, " n"]
) -> Float32[np.ndarray, "n classes"]:
    """Probabilities of which the largest is the `confidence`: each row moves towards certainty, or towards chance."""
    own = odds / odds.sum(axis=1, keepdims=True)
    top, chance = own.max(axis=1, keepdims=True), np.float32(1 / odds.shape[1])
    surer, winner = confidence[:, None] > top, np.arange(odds.shape[1]) == odds.argmax(axis=1, keepdims=True)
    room = np.maximum(np.where(surer, 1 - top, top - chance), 1e-9)
    share = np.minimum(np.abs(confidence[:, None] - top) / room, 0.9999)  # Short of all the way, the order is kept.
    return own + share * (np.where(surer, winner, chance) - own)


def tally(confidence: Float[np.ndarray, " n"], right: Bool[np.ndarray, " n"]) -> Tally:
    """Tallies add up over scenes."""
    confidence = np.nan_to_num(confidence)
    bins = (confidence * BINS).astype(int).clip(0, BINS - 1)
    return np.array([np.bincount(bins, weights, BINS) for weights in (None, right, confidence)], float)


def calibration_error(counts: Tally, confidence_of: Callable[[np.ndarray], np.ndarray]) -> float | None:
    """The expected calibration error in percent: the mean gap between confidence and accuracy, over 15 bins."""
    points, right, claimed = counts[:, counts[0] > 0]
    if not len(points):
        return None
    confidence = confidence_of(claimed / points)
    gaps = np.bincount(
        (confidence * _REPORTED_BINS).astype(int).clip(max=_REPORTED_BINS - 1), right - points * confidence
    )
    return float(100 * np.abs(gaps).sum() / points.sum())


def fit_calibration(counts: Tally, classes: int) -> Calibration | None:
    """Isotonic regression over groups of equal size. A handful of points gives none."""
    from scipy.optimize import isotonic_regression

    total = counts[0].sum()
    if (knots := min(_KNOTS, total // _POINTS_PER_KNOT)) < 2:
        return None
    groups = ((np.cumsum(counts[0]) - counts[0] / 2) * knots / total).astype(int)
    pooled = np.array([np.bincount(groups, values) for values in counts])
    points, right, claimed = pooled[:, pooled[0] > 0]
    rising = isotonic_regression(right / points, weights=points).x
    chance = 1 / classes  # The likeliest class has at least this probability.
    return Calibration(
        (chance, *(claimed / points).tolist(), 1.0),
        (chance, *rising.clip(min=chance).tolist(), float(rising[-1] + 1) / 2),
    )
