"""A kd-tree in Numba, which serves the searches on the host without holding the GIL.

The tree is complete and implicit: node i has children 2i and 2i + 1, the root is 1, and every split is at
the median, so that duplicates and uneven density cannot unbalance it.
"""

from typing import NamedTuple

import numba
import numpy as np
from jaxtyping import Float, Int
from numba.extending import register_jitable

from iaf_jax.prefetch import in_parts

LEAF_SIZE = 24
STACK_SIZE = 128  # A walk holds at most two nodes per level.
_NEIGHBORS_PER_PART = 2**15  # A few milliseconds of searching, which is worth a thread.

kernel = numba.njit(cache=True, nogil=True, error_model="numpy")
inlined = numba.njit(inline="always")


class Tree(NamedTuple):
    points: Float[np.ndarray, "3 n"]  # In leaf order.
    order: Int[np.ndarray, " n"]  # The input row of each.
    spans: Int[np.ndarray, "nodes 2"]
    boxes: Float[np.ndarray, "nodes 6"]  # Lowest corner, then highest.


@register_jitable
def node_count(points: int) -> int:
    leaves = 1
    while leaves * LEAF_SIZE < points:
        leaves *= 2
    return 2 * leaves


def build(points: Float[np.ndarray, "n 3"]) -> Tree:
    """Builds the tree of one or more finite points."""
    nodes = node_count(len(points))
    tree = Tree(
        np.array(points.T, order="C"),
        np.arange(len(points), dtype=np.int32),
        np.zeros((nodes, 2), np.int32),
        np.zeros((nodes, 6), points.dtype),
    )
    split_nodes(*tree)
    return tree


def nearest(tree: Tree, queries: Float[np.ndarray, "m 3"] | None, k: int) -> Int[np.ndarray, "m k"]:
    """Each query's `k` <= n nearest rows, nearest first. Without queries, the tree's own points ask."""
    own = queries is None
    asking = np.ascontiguousarray(tree.points.T if queries is None else queries, tree.points.dtype)
    found = np.empty((len(asking), k), np.int32)
    rows = tree.order if own else np.arange(len(asking), dtype=np.int32)

    def search_part(part: slice) -> None:
        search(*tree, asking[part], rows[part], np.empty(k, asking.dtype), found)

    in_parts(search_part, len(asking), _NEIGHBORS_PER_PART // (k + 4) + 1)
    return found


def farthest(tree: Tree, count: int, spacing: float = 0) -> Int[np.ndarray, " chosen"]:
    """`count` <= n distinct rows by farthest point sampling from row 0. Ties go to the lower row.

    It stops early once every point is nearer than `spacing` to a chosen one.
    """
    chosen = np.empty(count, np.int32)
    return chosen[: sample(*tree, chosen, float(spacing) ** 2)[0]]


@inlined
def box_gap(boxes: np.ndarray, node: int, x: float, y: float, z: float) -> float:
    dx = x - min(max(x, boxes[node, 0]), boxes[node, 3])
    dy = y - min(max(y, boxes[node, 1]), boxes[node, 4])
    dz = z - min(max(z, boxes[node, 2]), boxes[node, 5])
    return dx * dx + dy * dy + dz * dz


@inlined
def point_gap(points: np.ndarray, slot: int, x: float, y: float, z: float) -> float:
    at = np.uint64(slot)  # Unsigned, so that Numba emits no test for a negative index.
    dx, dy, dz = x - points[0, at], y - points[1, at], z - points[2, at]
    return dx * dx + dy * dy + dz * dz


@kernel
def split_nodes(points: np.ndarray, order: np.ndarray, spans: np.ndarray, boxes: np.ndarray) -> None:
    spans[1, 1] = len(order)
    for node in range(1, len(spans)):
        start, stop = spans[node, 0], spans[node, 1]
        widest, width = 0, -1.0
        for axis in range(3):
            low = high = points[axis, start]
            for slot in range(start, stop):
                low, high = min(low, points[axis, slot]), max(high, points[axis, slot])
            boxes[node, axis], boxes[node, axis + 3] = low, high
            if high - low > width:
                widest, width = axis, high - low
        if 2 * node >= len(spans):
            continue
        middle = (start + stop) // 2
        spans[2 * node, 0], spans[2 * node, 1] = start, middle
        spans[2 * node + 1, 0], spans[2 * node + 1, 1] = middle, stop
        keys, first, last = points[widest], start, stop - 1
        while first < last:  # Quickselect.
            pivot, left, right = keys[middle], first, last
            while left <= right:
                while keys[left] < pivot:
                    left += 1
                while keys[right] > pivot:
                    right -= 1
                if left <= right:
                    for axis in range(3):
                        points[axis, left], points[axis, right] = points[axis, right], points[axis, left]
                    order[left], order[right] = order[right], order[left]
                    left, right = left + 1, right - 1
            if right < middle:
                first = left
            if middle < left:
                last = right


@kernel
def search(
    points: np.ndarray,
    order: np.ndarray,
    spans: np.ndarray,
    boxes: np.ndarray,
    queries: np.ndarray,
    rows: np.ndarray,
    gaps: np.ndarray,
    found: np.ndarray,
) -> None:
    k, first_leaf, one = len(gaps), len(spans) // 2, np.uint64(1)
    stack, stack_gaps = np.empty(STACK_SIZE, np.int64), np.empty(STACK_SIZE, gaps.dtype)
    for query in range(len(queries)):
        x, y, z = queries[query, 0], queries[query, 1], queries[query, 2]
        best = found[rows[query]]
        stack[0], stack_gaps[0], depth, filled = 1, 0, 1, 0
        while depth:
            depth -= 1
            node = stack[depth]
            if filled == k and stack_gaps[depth] >= gaps[k - 1]:
                continue
            if node < first_leaf:
                left, right = box_gap(boxes, 2 * node, x, y, z), box_gap(boxes, 2 * node + 1, x, y, z)
                nearer = 2 * node + (right < left)
                stack[depth], stack_gaps[depth] = nearer ^ 1, max(left, right)
                stack[depth + 1], stack_gaps[depth + 1] = nearer, min(left, right)
                depth += 2
                continue
            for slot in range(spans[node, 0], spans[node, 1]):
                gap = point_gap(points, slot, x, y, z)
                if filled < k:
                    filled += 1
                elif gap >= gaps[k - 1]:
                    continue
                place = np.uint64(filled - 1)
                while place and gaps[place - one] > gap:
                    gaps[place], best[place] = gaps[place - one], best[place - one]
                    place -= one
                gaps[place], best[place] = gap, order[slot]


@inlined
def _outranks(gaps: np.ndarray, order: np.ndarray, slot: int, other: int) -> bool:
    return gaps[slot] > gaps[other] or (gaps[slot] == gaps[other] and order[slot] < order[other])


@kernel
def sample(
    points: np.ndarray, order: np.ndarray, spans: np.ndarray, boxes: np.ndarray, chosen: np.ndarray, enough: float
) -> tuple[int, np.ndarray]:
    """Returns how many it chose, and for each slot the turn of the nearest of them."""
    gaps, owners = np.empty(len(order), points.dtype), np.empty(len(order), np.int32)
    gaps.fill(np.inf)
    owners.fill(0)
    first_leaf = len(spans) // 2
    leaders = spans[:, 0].copy()  # Per node, the slot farthest from the sample.
    stack = np.empty(STACK_SIZE, np.int64)
    pick = 0
    for slot in range(len(order)):
        pick = slot if order[slot] < order[pick] else pick
    for turn in range(len(chosen)):
        if gaps[pick] < enough:
            return turn, owners
        chosen[turn] = order[pick]
        x, y, z = points[0, pick], points[1, pick], points[2, pick]
        owners[pick] = turn if gaps[pick] else owners[pick]
        gaps[pick] = -1  # Below its duplicates' zero, so that it is never picked again.
        stack[0], depth = 1, 1
        while depth:
            depth -= 1
            node = stack[depth]
            if node < 0:  # Both children are up to date.
                left, right = leaders[-2 * node], leaders[-2 * node + 1]
                leaders[-node] = left if _outranks(gaps, order, left, right) else right
                continue
            start, stop = spans[node, 0], spans[node, 1]
            if not start <= pick < stop and box_gap(boxes, node, x, y, z) >= gaps[leaders[node]]:
                continue
            if node < first_leaf:
                stack[depth], stack[depth + 1], stack[depth + 2] = -node, 2 * node, 2 * node + 1
                depth += 3
                continue
            leader = start
            for slot in range(start, stop):
                gap = point_gap(points, slot, x, y, z)
                owners[slot] = turn if gap < gaps[slot] else owners[slot]
                gaps[slot] = min(gaps[slot], gap)
                if _outranks(gaps, order, slot, leader):
                    leader = slot
            leaders[node] = leader
        pick = leaders[1]
    return len(chosen), owners
