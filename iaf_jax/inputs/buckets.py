"""The short ladder of buffer sizes that a run compiles for. A bucket is one capacity per level."""

from collections.abc import Sequence

import numpy as np

Bucket = tuple[int, ...]
Ladder = tuple[Bucket, ...]  # Each bucket holds the one before it.

_WORTH_COMPILING = 0.02  # One more bucket must save this share of the rows.
_GROWTH = 1.25
_HEADROOM = 0.995  # The top bucket fits this share of the sample at each level, so that one outlier cannot size it.


def fits(sizes: Bucket, bucket: Bucket) -> bool:
    return all(size <= capacity for size, capacity in zip(sizes, bucket, strict=True))


def smallest_fitting(ladder: Ladder, sizes: Bucket) -> Bucket | None:
    return next((bucket for bucket in ladder if fits(sizes, bucket)), None)


def multiples(bucket: Bucket, most: float) -> Ladder:
    """Ever larger buckets of the same proportions, for inputs whose sizes no sample could foretell."""
    factors = _GROWTH ** np.arange(np.ceil(np.log(max(most, 1)) / np.log(_GROWTH)) + 1)
    return tuple(tuple(int(np.ceil(factor * capacity)) for capacity in bucket) for factor in factors)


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
