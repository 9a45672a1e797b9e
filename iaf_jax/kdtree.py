"""A kd-tree in Numba, which serves the searches on the host without holding the GIL.

The tree is complete and implicit: node i has children 2i and 2i + 1, the root is 1, and every split is at
the median, so that duplicates and uneven density cannot unbalance it.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from jaxtyping import Float, Int
from numba.extending import register_jitable

from iaf_jax.native import lanes
from iaf_jax.prefetch import in_parts

LEAF_SIZE = 24
STACK_SIZE = 128  # A walk holds at most two nodes per level.
_NEIGHBORS_PER_PART = 2**16  # A few milliseconds of searching, which is worth a thread.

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
    asking = (
        np.empty((0, 3), tree.points.dtype) if queries is None else np.ascontiguousarray(queries, tree.points.dtype)
    )
    positions, rows, starts = form_groups(*tree, asking, own)
    found = np.empty((len(rows), k), np.int32)

    def search_part(part: slice) -> None:
        search(*tree, positions, rows, starts[:-1][part], starts[1:][part], k, found)

    in_parts(search_part, len(starts) - 1, _NEIGHBORS_PER_PART // (k + 4) // lanes.WIDTH + 1)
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


@inlined
def _widest_axis(boxes: np.ndarray, node: int) -> int:
    x, y, z = boxes[node, 3] - boxes[node, 0], boxes[node, 4] - boxes[node, 1], boxes[node, 5] - boxes[node, 2]
    return 0 if x >= max(y, z) else 1 if y >= z else 2


@kernel
def split_nodes(points: np.ndarray, order: np.ndarray, spans: np.ndarray, boxes: np.ndarray) -> None:
    spans[1, 0], spans[1, 1] = 0, len(order)
    spare, spare_order = np.empty(points.shape, points.dtype), np.empty(len(order), np.int32)
    for node in range(1, len(spans)):
        start, stop = np.int64(spans[node, 0]), np.int64(spans[node, 1])
        low = high = points[0, start], points[1, start], points[2, start]
        for slot in range(np.uint64(start), np.uint64(stop)):
            x, y, z = points[0, slot], points[1, slot], points[2, slot]
            low = x if x < low[0] else low[0], y if y < low[1] else low[1], z if z < low[2] else low[2]
            high = x if x > high[0] else high[0], y if y > high[1] else high[1], z if z > high[2] else high[2]
        for axis in range(3):
            boxes[node, axis], boxes[node, axis + 3] = low[axis], high[axis]
        if 2 * node < len(spans):
            middle = (start + stop) // 2
            spans[2 * node, 0], spans[2 * node, 1] = start, middle
            spans[2 * node + 1, 0], spans[2 * node + 1, 1] = middle, stop
            _split(points, order, _widest_axis(boxes, node), start, middle, stop, spare, spare_order)


@inlined
def _split(
    points: np.ndarray,
    order: np.ndarray,
    axis: int,
    start: int,
    middle: int,
    stop: int,
    spare: np.ndarray,
    spare_order: np.ndarray,
) -> None:
    """Moves the points that are lowest along an axis before `middle`. No branch depends on a point."""
    begin, count, half = np.uint64(start), np.uint64(stop - start), np.uint64(middle - start)
    for at in range(count):
        spare[0, at] = points[axis, begin + at]
    median, ties_wanted = _select(spare, np.int64(count), np.int64(half))
    left, right = np.uint64(0), half
    for slot in range(begin, begin + count):
        key = points[axis, slot]
        tie = (key == median) & (ties_wanted > 0)
        first = (((key < median) | tie) & (left < half)) | (right == count)  # The halves hold even a NaN.
        at = left if first else right
        spare[0, at], spare[1, at], spare[2, at] = points[0, slot], points[1, slot], points[2, slot]
        spare_order[at] = order[slot]
        left, right, ties_wanted = left + np.uint64(first), right + np.uint64(not first), ties_wanted - tie
    for each in range(3):
        for at in range(count):
            points[each, begin + at] = spare[each, at]
    for at in range(count):
        order[begin + at] = spare_order[at]


@inlined
def _select(keys: np.ndarray, count: int, rank: int) -> tuple[float, int]:
    """Quickselect in `keys[0]`, using up `keys[1]`. Returns the value of that rank, and how many equals precede it."""
    side = 0
    while True:
        # The median of three, at shares of the range that no regular scan pattern lines up with.
        a, b, c = keys[side, count * 23 // 101], keys[side, count * 53 // 101], keys[side, count * 83 // 101]
        pivot, below, above = max(min(a, b), min(max(a, b), c)), np.uint64(0), np.uint64(0)
        for at in range(np.uint64(count)):
            keys[0, below] = keys[1, above] = key = keys[side, at]
            below, above = below + np.uint64(key < pivot), above + np.uint64(key > pivot)
        if rank < np.int64(below):
            side, count = 0, np.int64(below)
        elif rank >= count - np.int64(above):
            side, count, rank = 1, np.int64(above), rank - count + np.int64(above)
        else:
            return pivot, rank - np.int64(below)


@kernel
def form_groups(
    points: np.ndarray, order: np.ndarray, spans: np.ndarray, boxes: np.ndarray, queries: np.ndarray, own: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sorts queries by their leaf, whose walks are alike. Returns their positions, rows, and where each group starts.

    With `own`, the tree's points ask instead.
    """
    leaves = len(spans) // 2
    ends = np.empty(leaves, np.int32)
    if own:
        positions, rows = points, order
        for leaf in range(leaves):
            ends[leaf] = spans[leaves + leaf, 1]
    else:
        positions, rows = _sort_by_leaf(boxes, queries, ends)
    starts, groups, start = np.empty(len(rows) // lanes.WIDTH + leaves + 1, np.int32), 0, 0
    for end in ends:
        for first in range(start, end, lanes.WIDTH):
            starts[groups] = first
            groups += 1
        start = end
    starts[groups] = len(rows)
    return positions, rows, starts[: groups + 1]


@inlined
def _sort_by_leaf(boxes: np.ndarray, queries: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    leaves, homes = len(ends), np.empty(len(queries), np.int32)
    axes, cuts = np.empty(leaves, np.uint8), np.empty(leaves, boxes.dtype)
    for node in range(1, leaves):
        axes[node] = _widest_axis(boxes, node)
        cuts[node] = boxes[2 * node + 1, axes[node]]
    ends.fill(0)
    for query in range(len(queries)):
        home = np.uint64(1)
        while home < np.uint64(leaves):
            home += home + np.uint64(queries[query, axes[home]] >= cuts[home])
        homes[query] = np.int64(home) - leaves
        ends[homes[query]] += 1
    total = 0
    for leaf in range(leaves):
        ends[leaf], total = total, total + ends[leaf]
    positions, rows = np.empty((3, len(queries)), queries.dtype), np.empty(len(queries), np.int32)
    for query in range(len(queries)):
        slot = ends[homes[query]]
        rows[slot], ends[homes[query]] = query, slot + 1
        for axis in range(3):
            positions[axis, slot] = queries[query, axis]
    return positions, rows


@inlined
def _lanes_to_box(boxes: np.ndarray, node: int, x: Any, y: Any, z: Any) -> Any:
    dx, dy, dz = _outside(boxes, node, 0, x), _outside(boxes, node, 1, y), _outside(boxes, node, 2, z)
    return dx * dx + dy * dy + dz * dz


@inlined
def _outside(boxes: np.ndarray, node: int, axis: int, values: Any) -> Any:
    low, high = lanes.repeat(boxes[np.uint64(node), axis]), lanes.repeat(boxes[np.uint64(node), axis + 3])
    raised = lanes.where(values < low, low, values)
    return values - lanes.where(high < raised, high, raised)


@kernel
def search(
    points: np.ndarray,
    order: np.ndarray,
    spans: np.ndarray,
    boxes: np.ndarray,
    positions: np.ndarray,
    rows: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    k: int,
    found: np.ndarray,
) -> None:
    """Each group walks the tree together, one query to a lane, and keeps its lists by insertion sort."""
    asking, stack = np.empty((3, lanes.WIDTH), points.dtype), np.empty(STACK_SIZE, np.int64)
    stack_gaps, first_leaf = np.empty((STACK_SIZE, lanes.WIDTH), points.dtype), len(spans) // 2
    # Row 0 is nearer than anything, and so ends every insertion.
    gaps, best = np.empty((k + 1, lanes.WIDTH), points.dtype), np.empty((k + 1, lanes.WIDTH), np.int32)
    gaps[0].fill(-1)
    for group in range(len(starts)):
        start, size = starts[group], stops[group] - starts[group]
        for lane in range(lanes.WIDTH):
            for axis in range(3):
                asking[axis, lane] = positions[axis, start + min(lane, size - 1)]
        x, y, z = lanes.load(asking, 0), lanes.load(asking, 1), lanes.load(asking, 2)
        stack[0], depth, filled = 1, 1, 0
        while depth:
            depth -= 1
            node = stack[np.uint64(depth)]
            if filled == k and not lanes.count(lanes.load(stack_gaps, depth) < lanes.load(gaps, k)):
                continue
            if node < first_leaf:
                left, right = _lanes_to_box(boxes, 2 * node, x, y, z), _lanes_to_box(boxes, 2 * node + 1, x, y, z)
                right_first = lanes.count(right < left) > lanes.count(left < right)
                stack[np.uint64(depth + right_first)] = 2 * node + 1
                stack[np.uint64(depth + 1 - right_first)] = 2 * node
                lanes.store(stack_gaps, depth + right_first, right)
                lanes.store(stack_gaps, depth + 1 - right_first, left)
                depth += 2
                continue
            for slot in range(np.uint64(spans[node, 0]), np.uint64(spans[node, 1])):
                dx, dy, dz = (
                    x - lanes.repeat(points[0, slot]),
                    y - lanes.repeat(points[1, slot]),
                    z - lanes.repeat(points[2, slot]),
                )
                gap, row = dx * dx + dy * dy + dz * dz, lanes.repeat(order[slot])
                if filled < k:
                    filled += 1
                    lanes.store(gaps, filled, gap)
                    lanes.store(best, filled, row)
                    unsettled = lanes.load(gaps, 0) < gap
                else:
                    unsettled = gap < lanes.load(gaps, k)
                place, own_gap, own_row = filled, lanes.load(gaps, filled), lanes.load(best, filled)
                while lanes.count(unsettled):
                    next_gap, next_row = lanes.load(gaps, place - 1), lanes.load(best, place - 1)
                    moves = gap < next_gap
                    lanes.store(gaps, place, lanes.where(moves, next_gap, lanes.where(unsettled, gap, own_gap)))
                    lanes.store(best, place, lanes.where(moves, next_row, lanes.where(unsettled, row, own_row)))
                    place, own_gap, own_row, unsettled = place - 1, next_gap, next_row, moves
        for lane in range(size):
            for place in range(k):
                found[np.uint64(rows[start + lane]), place] = best[place + 1, lane]


@inlined
def _outranks(gap: float, row: int, other_gap: float, other_row: int) -> bool:
    return (gap > other_gap) | ((gap == other_gap) & (row < other_row))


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
        queue[0], read, queued = 1, np.uint64(0), np.uint64(1)
        while read < queued and queue[read] < first_leaf:  # The nodes in reach, level by level.
            for child in (np.uint64(2 * queue[read]), np.uint64(2 * queue[read] + 1)):
                queue[queued], holds_pick = child, (spans[child, 0] <= pick) & (pick < spans[child, 1])
                queued += np.uint64(holds_pick | (box_gap(boxes, child, x, y, z) < widest[child]))
            read += np.uint64(1)
        for at in range(read, queued):
            node = queue[at]
            leader, most, row = np.uint32(spans[node, 0]), points.dtype.type(-2), np.int32(0)
            for slot in range(leader, np.uint32(spans[node, 1])):
                gap, before = point_gap(points, slot, x, y, z), gaps[slot]
                owners[slot] += (turn - owners[slot]) * (gap < before)
                gaps[slot] = gap = gap if gap < before else before
                ahead = _outranks(gap, order[slot], most, row)
                leader, most, row = slot if ahead else leader, max(gap, most), order[slot] if ahead else row
            leaders[node], widest[node] = leader, most
        for back in range(np.int64(read) - 1, -1, -1):
            node = queue[np.uint64(back)]
            left, right = np.uint64(2 * node), np.uint64(2 * node + 1)
            winner = left + np.uint64(
                _outranks(widest[right], order[leaders[right]], widest[left], order[leaders[left]])
            )
            leaders[node], widest[node] = leaders[winner], widest[winner]
        pick = leaders[1]
    return len(chosen), owners
