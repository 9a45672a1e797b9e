"""Building the tree, and measuring distances to its parts.

It is complete and implicit: node i has children 2i and 2i + 1, the root is 1, and every split is at the median, so
that duplicates and uneven density cannot unbalance it.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from iaf_jax.host.compiling import inlined, kernel, native, signed, unsigned

LEAF_SIZE = 24
STACK_SIZE = 128  # A walk holds at most two nodes per level.


class Tree(NamedTuple):
    points: Float[np.ndarray, "3 n"]  # In leaf order.
    order: Int[np.ndarray, " n"]  # The input row of each.
    spans: Int[np.ndarray, "nodes 2"]
    boxes: Float[np.ndarray, "nodes 6"]  # Lowest corner, then highest.


@native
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


@inlined
def box_gap(boxes: np.ndarray, node: int, x: float, y: float, z: float) -> float:
    dx = x - min(max(x, boxes[node, 0]), boxes[node, 3])
    dy = y - min(max(y, boxes[node, 1]), boxes[node, 4])
    dz = z - min(max(z, boxes[node, 2]), boxes[node, 5])
    return dx * dx + dy * dy + dz * dz


@inlined
def point_gap(points: np.ndarray, slot: int, x: float, y: float, z: float) -> float:
    at = unsigned(slot)
    dx, dy, dz = x - points[0, at], y - points[1, at], z - points[2, at]
    return dx * dx + dy * dy + dz * dz


@inlined
def widest_axis(boxes: np.ndarray, node: int) -> int:
    x, y, z = boxes[node, 3] - boxes[node, 0], boxes[node, 4] - boxes[node, 1], boxes[node, 5] - boxes[node, 2]
    return 0 if x >= max(y, z) else 1 if y >= z else 2


@kernel
def split_nodes(points: np.ndarray, order: np.ndarray, spans: np.ndarray, boxes: np.ndarray) -> None:
    spans[1, 0], spans[1, 1] = 0, len(order)
    spare, spare_order = np.empty(points.shape, points.dtype), np.empty(len(order), np.int32)
    for node in range(1, len(spans)):
        start, stop = signed(spans[node, 0]), signed(spans[node, 1])
        low = high = points[0, start], points[1, start], points[2, start]
        for slot in range(unsigned(start), unsigned(stop)):
            x, y, z = points[0, slot], points[1, slot], points[2, slot]
            low = x if x < low[0] else low[0], y if y < low[1] else low[1], z if z < low[2] else low[2]
            high = x if x > high[0] else high[0], y if y > high[1] else high[1], z if z > high[2] else high[2]
        for axis in range(3):
            boxes[node, axis], boxes[node, axis + 3] = low[axis], high[axis]
        if 2 * node < len(spans):
            middle = (start + stop) // 2
            spans[2 * node, 0], spans[2 * node, 1] = start, middle
            spans[2 * node + 1, 0], spans[2 * node + 1, 1] = middle, stop
            _split(points, order, widest_axis(boxes, node), start, middle, stop, spare, spare_order)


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
    begin, count, half = unsigned(start), unsigned(stop - start), unsigned(middle - start)
    for at in range(count):
        spare[0, at] = points[axis, begin + at]
    median, ties_wanted = _select(spare, signed(count), signed(half))
    left, right = unsigned(0), half
    for slot in range(begin, begin + count):
        key = points[axis, slot]
        tie = (key == median) & (ties_wanted > 0)
        first = (((key < median) | tie) & (left < half)) | (right == count)  # The halves hold even a NaN.
        at = left if first else right
        spare[0, at], spare[1, at], spare[2, at] = points[0, slot], points[1, slot], points[2, slot]
        spare_order[at] = order[slot]
        left, right, ties_wanted = left + unsigned(first), right + unsigned(not first), ties_wanted - tie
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
        pivot, below, above = max(min(a, b), min(max(a, b), c)), unsigned(0), unsigned(0)
        for at in range(unsigned(count)):
            keys[0, below] = keys[1, above] = key = keys[side, at]
            below, above = below + unsigned(key < pivot), above + unsigned(key > pivot)
        if rank < signed(below):
            side, count = 0, signed(below)
        elif rank >= count - signed(above):
            side, count, rank = 1, signed(above), rank - count + signed(above)
        else:
            return pivot, rank - signed(below)
