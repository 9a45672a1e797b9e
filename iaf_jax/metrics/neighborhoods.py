"""Counts and sums over each point's K nearest neighbours, which are never sorted or stored.

Points are visited in kd-tree order, so one ball of candidates serves many in a row. For each, a few vectorised
counting passes narrow down the K-th distance, and one more adds up everything inside it.
"""

from typing import NamedTuple

import numba
import numpy as np
from jaxtyping import Bool, Float, Int

from iaf_jax.host import kdtree
from iaf_jax.host.compiling import kernel
from iaf_jax.runtime.threads import prefetch

_CHUNK = 8192
_BALL = 1.45  # The candidates' radius, in K-th distances.
_BAND = 24  # Counting stops when this few candidates are undecided.

# Reordering a sum is what lets it vectorise. Distances themselves are computed strictly.
_summing = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "nsz"})


class Neighborhoods(NamedTuple):
    wrong: Int[np.ndarray, " n"]  # Misclassified neighbours.
    foreign: Int[np.ndarray, " n"]  # Neighbours of another true class.
    difference: Float[np.ndarray, " n"]  # The summed distance to them in position and colour.


def count_neighborhoods(
    xyz: Float[np.ndarray, "n 3"],
    color: Float[np.ndarray, "n 3"],
    labels: Int[np.ndarray, " n"],
    wrong: Bool[np.ndarray, " n"],
    k: int,
    squared: bool = False,
) -> Neighborhoods:
    """Exact for `k` <= n. A point is always one of its own neighbours, however many duplicates it has."""
    tree, count = kdtree.build(xyz.astype(np.float64, copy=False)), len(xyz)
    traits = np.empty((5, count), np.float32)
    for row, values in enumerate((*color.T, np.unique(labels, return_inverse=True)[1], wrong)):
        traits[row] = values[tree.order]
    in_slots, totals = tree._replace(order=np.arange(count, dtype=np.int32)), np.empty((3, count))

    def sweep(start: int) -> None:
        _sweep(*in_slots, traits, k, squared, start, min(count, start + _CHUNK), tree.order, totals)

    for _ in prefetch(sweep, range(0, count, _CHUNK)):
        pass
    return Neighborhoods(totals[0].astype(np.int32), totals[1].astype(np.int32), totals[2])


@kernel
def _sweep(
    points: np.ndarray,
    slots: np.ndarray,
    spans: np.ndarray,
    boxes: np.ndarray,
    traits: np.ndarray,
    k: int,
    squared: bool,
    start: int,
    stop: int,
    rows: np.ndarray,
    totals: np.ndarray,
) -> None:
    capacity = 8 * k + 64
    members, gaps = np.empty((1, capacity), np.int32), np.empty(capacity)
    places, looks = np.empty((3, capacity)), np.empty((5, capacity), np.float32)
    one = np.ones(1, np.int32)
    held, center, radius, edge = 0, start, 0.0, 0.0  # `edge` is the last K-th squared distance.
    for slot in range(start, stop):
        x, y, z = points[0, slot], points[1, slot], points[2, slot]
        for attempt in range(3):  # The ball in hand, then a new ball, then a plain search.
            if attempt == 1:
                center, radius = slot, _BALL * np.sqrt(edge)
                held = _collect(points, spans, boxes, slot, radius * radius, members[0])
            elif attempt == 2:
                held, radius = k, 0.0
                kdtree.search(
                    points, slots, spans, boxes, points[:, slot : slot + 1].copy(), slots, slots[:1], one, k, members
                )
                if kdtree.point_gap(points, members[0, k - 1], x, y, z) == 0 and not _count_equal(members[0, :k], slot):
                    members[0, k - 1] = slot
            if attempt:
                _copy_columns(points, members[0, :held], places)
                _copy_columns(traits, members[0, :held], looks)
            proven = radius - np.sqrt(kdtree.point_gap(points, center, x, y, z))  # All points this near are held.
            if attempt == 2 or (held >= k and proven > 0):
                _measure(places, x, y, z, gaps[:held])
                if attempt == 2:
                    edge = limit = float(gaps[:held].max())
                    break
                limit = _kth_gap(gaps[:held], members[0], slot, k, edge, proven * proven * (1 - 1e-12))
                if limit >= 0:
                    edge = limit
                    break
        row = rows[slot]
        totals[0, row], totals[1, row], totals[2, row] = _add_up(gaps[:held], limit, looks, traits, slot, squared)


@kernel
def _collect(
    points: np.ndarray, spans: np.ndarray, boxes: np.ndarray, center: int, reach: float, members: np.ndarray
) -> int:
    """Lists the slots within a squared distance, and returns their number, or 0 if there are too many."""
    x, y, z = points[0, center], points[1, center], points[2, center]
    stack, depth, held = np.empty(kdtree.STACK_SIZE, np.int64), 1, 0
    stack[0] = 1
    while depth:
        depth -= 1
        node = stack[depth]
        if kdtree.box_gap(boxes, node, x, y, z) > reach:
            continue
        if node < len(spans) // 2:
            stack[depth], stack[depth + 1] = 2 * node + 1, 2 * node
            depth += 2
            continue
        if held + kdtree.LEAF_SIZE >= len(members):
            return 0
        for slot in range(spans[node, 0], spans[node, 1]):
            members[held] = slot
            held += kdtree.point_gap(points, slot, x, y, z) <= reach
    return held


@kernel
def _copy_columns(source: np.ndarray, columns: np.ndarray, target: np.ndarray) -> None:
    for row in range(len(source)):
        for place in range(len(columns)):
            target[row, place] = source[row, np.uint32(columns[place])]


@kernel
def _measure(places: np.ndarray, x: float, y: float, z: float, gaps: np.ndarray) -> None:
    for place in range(len(gaps)):
        gaps[place] = kdtree.point_gap(places, place, x, y, z)


@kernel
def _count_equal(values: np.ndarray, wanted: int) -> int:
    count = 0
    for place in range(len(values)):
        count += values[place] == wanted
    return count


@kernel
def _count_within(gaps: np.ndarray, limit: float) -> int:
    count = 0
    for place in range(len(gaps)):
        count += gaps[place] <= limit
    return count


@kernel
def _kth_gap(gaps: np.ndarray, members: np.ndarray, own: int, k: int, guess: float, high: float) -> float:
    """A limit with exactly `k` gaps within it, having struck off surplus ties, or -1 if fewer lie within `high`."""
    low, below, within = -1.0, 0, _count_within(gaps, high)
    if within < k:
        return -1.0
    for turn in range(12):
        if within == k:
            return high
        if within - below <= _BAND:
            break
        if turn or not 0 < guess < high:
            # On a surface the count grows in step with the squared distance. Aim just past K, from the far side.
            aim = k - _BAND / 3 if k - below > within - k else k + _BAND / 3
            guess = max(low, 0.0) + (high - max(low, 0.0)) * min(0.95, max(0.05, (aim - below) / (within - below)))
        count = _count_within(gaps, guess)
        if count >= k:
            high, within = guess, count
        else:
            low, below = guess, count
    band, size = np.empty(within - below, np.int64), 0
    for place in range(len(gaps)):
        if (gaps[place] > low) & (gaps[place] <= high):
            rank = size
            while rank and (gaps[band[rank - 1]] > gaps[place] or members[place] == own):
                band[rank] = band[rank - 1]
                rank -= 1
            band[rank], size = place, size + 1
    for rank in range(k - below, size):
        gaps[band[rank]] = np.inf
    return gaps[band[k - below - 1]]


@_summing
def _add_up(
    gaps: np.ndarray, limit: float, looks: np.ndarray, traits: np.ndarray, slot: int, squared: bool
) -> tuple[float, float, float]:
    red, green, blue, label = traits[0, slot], traits[1, slot], traits[2, slot], traits[3, slot]
    wrong = foreign = difference = zero = np.float32(0)
    for place in range(len(gaps)):
        inside = gaps[place] <= limit
        r, g, b = looks[0, place] - red, looks[1, place] - green, looks[2, place] - blue
        gap = np.float32(gaps[place]) + r * r + g * g + b * b
        is_wrong, is_foreign, length = (
            looks[4, place],
            np.float32(looks[3, place] != label),
            gap if squared else np.sqrt(gap),
        )
        wrong += is_wrong if inside else zero
        foreign += is_foreign if inside else zero
        difference += length if inside else zero
    return wrong, foreign, difference  # type: ignore[return-value]
