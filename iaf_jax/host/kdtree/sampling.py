"""Farthest point sampling, in which a pick updates only the leaves that it can reach."""

import numpy as np
from jaxtyping import Int

from iaf_jax.host.compiling import inlined, kernel, signed, unsigned
from iaf_jax.host.kdtree.tree import Tree, box_gap, point_gap


def farthest(tree: Tree, count: int, spacing: float = 0) -> Int[np.ndarray, " chosen"]:
    """`count` <= n distinct rows by farthest point sampling from row 0. Ties go to the lower row.

    It stops early once every point is nearer than `spacing` to a chosen one.
    """
    chosen = np.empty(count, np.int32)
    return chosen[: sample(*tree, chosen, float(spacing) ** 2)[0]]


@kernel
def sample(
    points: np.ndarray, order: np.ndarray, spans: np.ndarray, boxes: np.ndarray, chosen: np.ndarray, enough: float
) -> tuple[int, np.ndarray]:
    """Returns how many it chose, and for each slot the turn of the nearest of them."""
    gaps, owners = np.empty(len(order), points.dtype), np.empty(len(order), np.int32)
    gaps.fill(np.inf)
    owners.fill(0)
    # Per node, the slot farthest from the sample, and its gap.
    leaders, widest = np.empty(len(spans), np.uint32), np.empty(len(spans), points.dtype)
    widest.fill(np.inf)
    first_leaf, queue, pick = np.uint32(len(spans) // 2), np.empty(len(spans), np.uint32), np.uint32(0)
    for node in range(len(spans)):
        leaders[node] = spans[node, 0]
    for slot in range(len(order)):
        pick = np.uint32(slot) if order[slot] < order[pick] else pick
    for turn in range(len(chosen)):
        if gaps[pick] < enough:
            return turn, owners
        chosen[turn] = order[pick]
        x, y, z = points[0, pick], points[1, pick], points[2, pick]
        owners[pick] = turn if gaps[pick] else owners[pick]
        gaps[pick] = -1  # Below its duplicates' zero, so that it is never picked again.
        queue[0], read, queued = 1, unsigned(0), unsigned(1)
        while read < queued and queue[read] < first_leaf:  # The nodes in reach, level by level.
            for child in (unsigned(2 * queue[read]), unsigned(2 * queue[read] + 1)):
                queue[queued], holds_pick = child, (spans[child, 0] <= pick) & (pick < spans[child, 1])
                queued += unsigned(holds_pick | (box_gap(boxes, child, x, y, z) < widest[child]))
            read += unsigned(1)
        for at in range(read, queued):
            node = queue[at]
            leader, most, row = np.uint32(spans[node, 0]), points.dtype.type(-2), np.int32(0)
            for slot in range(leader, np.uint32(spans[node, 1])):
                gap, before = point_gap(points, slot, x, y, z), gaps[slot]
                owners[slot] += (turn - owners[slot]) * (gap < before)
                gaps[slot] = gap = gap if gap < before else before
                ahead = _outranks(gap, order[slot], most, row)
                leader, most, row = np.uint32(slot) if ahead else leader, max(gap, most), order[slot] if ahead else row
            leaders[node], widest[node] = leader, most
        for back in range(signed(read) - 1, -1, -1):
            node = queue[unsigned(back)]
            left, right = unsigned(2 * node), unsigned(2 * node + 1)
            winner = left + unsigned(
                _outranks(widest[right], order[leaders[right]], widest[left], order[leaders[left]])
            )
            leaders[node], widest[node] = leaders[winner], widest[winner]
        pick = leaders[1]
    return len(chosen), owners


@inlined
def _outranks(gap: float, row: int, other_gap: float, other_row: int) -> bool:
    return (gap > other_gap) | ((gap == other_gap) & (row < other_row))
