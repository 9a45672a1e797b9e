"""The host's kd-tree, built and searched inside a compiled program."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from iaf_jax.host import kdtree
from iaf_jax.host.compiling import native, signed
from iaf_jax.ops.cpu.calls import floats, integers, launch, parts_for


def nearest(
    points: Float[Array, "n 3"], valid: Bool[Array, " n"], queries: Array | None, asking: Bool[Array, " m"], *, k: int
) -> Int[Array, "m k"]:
    own, nodes, count = queries is None, kdtree.node_count(len(points)), len(points if queries is None else queries)
    valid, asking = _one_each(valid.astype(bool), len(points)), _one_each(asking.astype(bool), count)
    tree = floats(points.size), integers(len(points)), integers(nodes, 2), floats(nodes, 6)
    tree = launch(_build, 1, tree, points, valid)
    groups = floats(3, count), integers(count), integers(count + 1), integers(1)
    groups = launch(_form_groups, 1, groups, *tree, points if own else queries, asking, own)
    return launch(_search, parts_for(16 * count * k), integers(count, k), *tree, *groups)


def sample_groups(
    points: Float[Array, "n 3"], group: Int[Array, " n"], counts: Int[Array, " groups"], *, capacity: int
) -> tuple[Int[Array, " capacity"], Int[Array, " n"]]:
    results, positions = (integers(capacity), integers(len(points))), points.reshape(len(points), 3)
    picks, owners = launch(_sample_group, len(counts), results, positions, _one_each(group, len(points)), counts)
    return jnp.where(jnp.arange(capacity) < counts.sum(), picks, 0), jnp.where(owners < 0, capacity, owners)


def _one_each(values: Array, rows: int) -> Array:
    """Kernels check no bounds, so an array of another length must be refused here."""
    return jnp.broadcast_to(values, (rows,))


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
        if valid[row]:
            order[count] = row
            count += 1
    spans[1, 1] = count
    for slot in range(count):
        for axis in range(3):
            axes[axis * count + slot] = points[order[slot], axis]
    if count:
        kdtree.split_nodes(*_tree_in(axes, order, spans, boxes, count))


@native
def _form_groups(
    part: int,
    parts: int,
    axes: np.ndarray,
    order: np.ndarray,
    spans: np.ndarray,
    boxes: np.ndarray,
    queries: np.ndarray,
    asking: np.ndarray,
    own: bool,
    positions: np.ndarray,
    rows: np.ndarray,
    starts: np.ndarray,
    groups: np.ndarray,
) -> None:
    groups[0] = 0
    if not spans[1, 1]:
        return
    asked, packed, count = np.empty(len(queries), np.int32), np.empty(queries.shape, np.float32), 0
    for row in range(0 if own else len(queries)):
        asked[count] = row
        for axis in range(3):
            packed[count, axis] = queries[row, axis]
        count += asking[row]
    formed = kdtree.form_groups(*_tree_in(axes, order, spans, boxes, spans[1, 1]), packed[:count], own)
    for slot, row in enumerate(formed[1]):
        rows[slot] = row if own else asked[row]
        for axis in range(3):
            positions[axis, slot] = formed[0][axis, slot]
    for group, start in enumerate(formed[2]):
        starts[group], groups[0] = start, group


@native
def _search(
    part: int,
    parts: int,
    axes: np.ndarray,
    order: np.ndarray,
    spans: np.ndarray,
    boxes: np.ndarray,
    positions: np.ndarray,
    rows: np.ndarray,
    starts: np.ndarray,
    groups: np.ndarray,
    found: np.ndarray,
) -> None:
    """Slots that stay empty are left undefined."""
    first, stop = groups[0] * part // parts, groups[0] * (part + 1) // parts
    k = min(found.shape[1], signed(spans[1, 1]))
    tree = _tree_in(axes, order, spans, boxes, spans[1, 1])
    kdtree.search(*tree, positions, rows, starts[first:stop], starts[first + 1 : stop + 1], k, found)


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
    axes, order = np.empty(3 * count, np.float32), np.empty(count, np.int32)
    spans, boxes = np.empty((nodes, 2), np.int32), np.empty((nodes, 6), np.float32)
    _build(0, 1, points, members, axes, order, spans, boxes)
    if count:
        turns = kdtree.sample(*_tree_in(axes, order, spans, boxes, count), picks[first : first + counts[part]], 0.0)[1]
        for slot in range(count):
            owners[order[slot]] = first + turns[slot]
