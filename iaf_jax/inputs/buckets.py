"""The short ladder of buffer sizes that a run compiles for. A bucket is one capacity per level."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

Bucket = tuple[int, ...]
Ladder = tuple[Bucket, ...]  # From the fewest rows up.

_WORTH_COMPILING = 0.02  # One more bucket must save this share of the rows.
_GROWTH = 1.25
_ROWS_PER_PROGRAM = 1_000_000  # Loading a compiled program takes about as long as running this many.
_HEADROOM = 0.995  # The top bucket fits this share of the sample at each level, so that one outlier cannot size it.


def fits(sizes: Bucket, bucket: Bucket) -> bool:
    return all(size <= capacity for size, capacity in zip(sizes, bucket, strict=True))


def smallest_fitting(ladder: Ladder, sizes: Bucket) -> Bucket | None:
    return next((bucket for bucket in ladder if fits(sizes, bucket)), None)


def multiples(bucket: Bucket, most: float, growth: float = _GROWTH) -> Ladder:
    """Ever larger buckets of the same proportions, for inputs whose sizes no sample could foretell."""
    factors = growth ** np.arange(np.ceil(np.log(max(most, 1)) / np.log(growth)) + 1)
    return tuple(tuple(int(np.ceil(factor * capacity)) for capacity in bucket) for factor in factors)


def for_any_density(sample: Sequence[Bucket], most_rows: float) -> Ladder:
    """Multiples of a few proportions, since the sparser a scan is, the less its levels shrink."""
    points = max(sizes[0] for sizes in sample)
    proportions = np.quantile(np.divide(sample, np.array(sample)[:, :1]), [0.1, 0.45, 0.8], axis=0)
    shapes = [tuple(shape) for shape in np.ceil(points * proportions).astype(int).tolist()]
    most = most_rows / points * sum(shapes[0])
    buckets = (bucket for shape in shapes for bucket in multiples(shape, most / sum(shape), _GROWTH**2))
    return tuple(sorted(set(buckets), key=sum))


class Picker:
    """Picks from a ladder for one scan. A new bucket costs a program, so a roomier one serves until that pays."""

    def __init__(self, ladder: Ladder, waste: Counter[Bucket]) -> None:
        """`waste`, the padding that each bucket would have saved so far, lasts as long as the programs do."""
        self._ladder, self._waste, self._used = ladder, waste, set[Bucket]()

    def __call__(self, sizes: Bucket) -> Bucket | None:
        if not (best := smallest_fitting(self._ladder, sizes)):
            return None
        if roomier := smallest_fitting(tuple(sorted(self._used, key=sum)), sizes):
            self._waste[best] += sum(roomier) - sum(best)
            if self._waste[best] < _ROWS_PER_PROGRAM:
                return roomier
        self._waste[best] = _ROWS_PER_PROGRAM
        self._used.add(best)
        return best


def calibrate(sample: Sequence[Bucket], most: int) -> Ladder:
    """Up to `most` buckets that hold a sample of level sizes with the least padding."""
    sizes = np.array(sorted(sample, key=sum))
    sizes = np.minimum(sizes, np.quantile(sizes, _HEADROOM, axis=0, method="higher"))
    holds = np.maximum.accumulate(sizes)  # holds[i] fits the first i + 1.
    rows, count = holds.sum(axis=1), len(sizes)
    # cost[j] is the fewest rows in which the first j fit, with one more bucket allowed at each round.
    cost, tops = np.r_[0.0, np.full(count, np.inf)], [[] for _ in range(count + 1)]  # type: ignore[var-annotated]
    first, last = np.indices((count + 1, count + 1))
    for _ in range(most):
        options = np.where(first <= last, cost[:, None] + (last - first) * rows[np.maximum(last - 1, 0)], np.inf)
        if options[:, -1].min() > (1 - _WORTH_COMPILING) * cost[-1]:
            break
        cost, tops = options.min(axis=0), [[*tops[start], end - 1] for end, start in enumerate(options.argmin(axis=0))]
    return tuple(dict.fromkeys(tuple(map(int, holds[top])) for top in tops[-1] if top >= 0))
