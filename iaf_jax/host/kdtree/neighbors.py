"""Exact nearest neighbours, for eight queries at a time."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int

from iaf_jax.host import lanes
from iaf_jax.host.compiling import inlined, kernel, signed, unsigned
from iaf_jax.host.kdtree.tree import STACK_SIZE, Tree, widest_axis
from iaf_jax.runtime.threads import in_parts

_NEIGHBORS_PER_PART = 2**16  # A millisecond or two of searching, which is worth a thread.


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
        start = signed(end)
    starts[groups] = len(rows)
    return positions, rows, starts[: groups + 1]


@inlined
def _sort_by_leaf(boxes: np.ndarray, queries: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    leaves, homes = len(ends), np.empty(len(queries), np.int32)
    axes, cuts = np.empty(leaves, np.uint8), np.empty(leaves, boxes.dtype)
    for node in range(1, leaves):
        axes[node] = widest_axis(boxes, node)
        cuts[node] = boxes[2 * node + 1, axes[node]]
    ends.fill(0)
    for query in range(len(queries)):
        home = unsigned(1)
        while home < unsigned(leaves):
            home += home + unsigned(queries[query, axes[home]] >= cuts[home])
        homes[query] = signed(home) - leaves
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
            node = stack[unsigned(depth)]
            if filled == k and not lanes.count(lanes.load(stack_gaps, depth) < lanes.load(gaps, k)):
                continue
            if node < first_leaf:
                left, right = _lanes_to_box(boxes, 2 * node, x, y, z), _lanes_to_box(boxes, 2 * node + 1, x, y, z)
                right_first = lanes.count(right < left) > lanes.count(left < right)
                stack[unsigned(depth + right_first)] = 2 * node + 1
                stack[unsigned(depth + 1 - right_first)] = 2 * node
                lanes.store(stack_gaps, depth + right_first, right)
                lanes.store(stack_gaps, depth + 1 - right_first, left)
                depth += 2
                continue
            for slot in range(unsigned(spans[node, 0]), unsigned(spans[node, 1])):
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
                found[unsigned(rows[start + lane]), place] = best[place + 1, lane]


@inlined
def _lanes_to_box(boxes: np.ndarray, node: int, x: Any, y: Any, z: Any) -> Any:
    dx, dy, dz = _outside(boxes, node, 0, x), _outside(boxes, node, 1, y), _outside(boxes, node, 2, z)
    return dx * dx + dy * dy + dz * dz


@inlined
def _outside(boxes: np.ndarray, node: int, axis: int, values: Any) -> Any:
    low, high = lanes.repeat(boxes[unsigned(node), axis]), lanes.repeat(boxes[unsigned(node), axis + 3])
    raised = lanes.where(values < low, low, values)
    return values - lanes.where(high < raised, high, raised)
