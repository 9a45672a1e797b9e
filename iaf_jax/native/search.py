"""The host's kd-tree, built and searched inside a compiled program."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from iaf_jax import kdtree
from iaf_jax.native.arithmetic import native, share_of
from iaf_jax.native.calls import floats, integers, launch, parts_for


def nearest(
    points: Float[Array, "n 3"], valid: Bool[Array, " n"], queries: Array | None, asking: Bool[Array, " m"], *, k: int
) -> Int[Array, "m k"]:
    nodes = kdtree.node_count(len(points))
    tree = launch(
        _build, 1, (floats(points.size), integers(len(points)), integers(nodes, 2), floats(nodes, 6)), points, valid
    )
    own, result = queries is None, integers(len(asking), k)
    return launch(_search, parts_for(64 * result.size), result, *tree, points if own else queries, asking, own)


def sample_groups(
    points: Float[Array, "n 3"], group: Int[Array, " n"], counts: Int[Array, " groups"], *, capacity: int
) -> tuple[Int[Array, " capacity"], Int[Array, " n"]]:
    results = integers(capacity), integers(len(points))
    picks, owners = launch(_sample_group, len(counts), results, points, group, counts)
    return jnp.where(jnp.arange(capacity) < counts.sum(), picks, 0), jnp.where(owners < 0, capacity, owners)


@native
def _tree_in(axes: np.ndarray, order: np.ndarray, spans: np.ndarray, boxes: np.ndarray, count: int) -> tuple:
    """The part of full-size buffers that a `Tree` of `count` points fills."""
    nodes = kdtree.node_count(count)
    return axes[: 3 * count].reshape(3, count), order[:count], spans[:nodes], boxes[:nodes]


@native
def _build(
    part: int,
    parts: int,
    points: np.ndarray,
    valid: np.ndarray,
    axes: np.ndarray,
    order: np.ndarray,
    spans: np.ndarray,
    boxes: np.ndarray,
) -> None:
    count = 0
    for row in range(len(points)):
        order[count] = row
        count += valid[row]
    spans.fill(0)
    for slot in range(count):
        for axis in range(3):
            axes[axis * count + slot] = points[order[slot], axis]
    if count:
        kdtree.split_nodes(*_tree_in(axes, order, spans, boxes, count))


@native
def _search(
    part: int,
    parts: int,
    axes: np.ndarray,
    order: np.ndarray,
    spans: np.ndarray,
    boxes: np.ndarray,
    queries: np.ndarray,
    asking: np.ndarray,
    own: bool,
    found: np.ndarray,
) -> None:
    """Slots that stay empty are left undefined."""
    size = np.int64(spans[1, 1])
    turns = share_of(size if own else len(queries), part, parts)
    rows, positions, count = np.empty(len(turns), np.int32), np.empty((len(turns), 3), np.float32), 0
    for turn in turns:
        rows[count] = row = order[turn] if own else np.int32(turn)  # The tree's order keeps neighbours in the cache.
        for axis in range(3):
            positions[count, axis] = queries[row, axis]
        count += asking[row]
    if size:
        gaps = np.empty(min(found.shape[1], size), np.float32)
        kdtree.search(*_tree_in(axes, order, spans, boxes, size), positions[:count], rows[:count], gaps, found)


@native
def _sample_group(
    part: int,
    parts: int,
    points: np.ndarray,
    group: np.ndarray,
    counts: np.ndarray,
    picks: np.ndarray,
    owners: np.ndarray,
) -> None:
    members, count, first = np.empty(len(points), np.bool_), 0, 0
    for row in range(len(points)):
        members[row] = group[row] == part
        count += members[row]
        if not 0 <= group[row] < parts and part == 0:
            owners[row] = -1
    for earlier in range(part):
        first += counts[earlier]
    nodes = kdtree.node_count(count)
    axes, order = np.empty(3 * count, np.float32), np.empty(count + 1, np.int32)
    spans, boxes = np.empty((nodes, 2), np.int32), np.empty((nodes, 6), np.float32)
    _build(0, 1, points, members, axes, order, spans, boxes)
    if count:
        turns = kdtree.sample(*_tree_in(axes, order, spans, boxes, count), picks[first : first + counts[part]], 0.0)[1]
        for slot in range(count):
            owners[order[slot]] = first + turns[slot]
