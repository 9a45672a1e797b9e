"""What the forest reads of a node: its surroundings at several sizes, and the segments that it belongs to."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float32, Int

from iaf_jax.completion.graph import Graph, nearest
from iaf_jax.completion.nodes import group_means
from iaf_jax.data.cells import cell_of, group_cells
from iaf_jax.data.surfaces import principal_axes

SIZES = (0.04, 0.08, 0.16, 0.32, 0.64)
_AROUND = 16
_IN_PLAN = 48
_STOREYS_APART = 100


class Traits(NamedTuple):
    """A table with a row for each group of nodes, which takes far less memory than one for each node."""

    table: Float[np.ndarray, "groups width"]
    groups: Int[np.ndarray, " n"]


def gathered(traits: Sequence[Traits], rows: np.ndarray | slice) -> Float32[np.ndarray, "rows width"]:
    return np.concatenate([table.take(groups[rows], axis=0) for table, groups in traits], axis=1, dtype=np.float32)


def own_traits(*columns: Float[np.ndarray, "n _"]) -> Traits:
    table = np.concatenate(columns, axis=1, dtype=np.float32)
    return Traits(table, np.arange(len(table)))


def surroundings(graph: Graph, size: float) -> list[Traits]:
    """The shape and looks of the nearest voxels of this size, and the heights of those above and below."""
    voxels = group_cells(cell_of(graph.xyz, size))[1]
    xyz, looks = group_means(voxels, graph.xyz), group_means(voxels, graph.looks)
    near = nearest(xyz, _AROUND)
    variances, axes = principal_axes(xyz[near])
    storeys, heights = group_means(voxels, np.c_[graph.storeys, graph.heights].astype(np.float32)).T
    heights = heights[nearest(np.c_[xyz[:, :2], _STOREYS_APART * storeys.round()], _IN_PLAN)]
    span = np.c_[heights.min(axis=1), heights.max(axis=1)]
    shares = variances / np.maximum(variances.sum(axis=1, keepdims=True), 1e-12)
    column = span, heights.mean(axis=1), heights.std(axis=1)
    table = np.column_stack([shares, np.abs(axes[:, :, 0]), np.abs(axes[:, 2, 2]), looks[near].mean(axis=1), *column])
    return [Traits(table, voxels), own_traits(graph.heights[:, None] - span[voxels])]


def segment_traits(graph: Graph, segments: Int[np.ndarray, " n"]) -> Traits:
    """Each segment's size, shape, tilt, heights and looks."""
    sizes, centers = np.bincount(segments), group_means(segments, graph.xyz)
    offsets = graph.xyz - centers[segments]
    products = np.einsum("na,nb->nab", offsets, offsets).reshape(-1, 9)
    variances, axes = np.linalg.eigh(group_means(segments, products).reshape(-1, 3, 3))
    low, high, middle = np.tile(group_means(segments, graph.heights[:, None]).T, (3, 1))
    np.minimum.at(low, segments, graph.heights)
    np.maximum.at(high, segments, graph.heights)
    shape = np.log(sizes, dtype=np.float32), np.sqrt(variances.clip(0)), np.abs(axes[:, 2, ::2])
    return Traits(np.column_stack([*shape, low, high, middle, group_means(segments, graph.looks)]), segments)
