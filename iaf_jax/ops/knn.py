"""Exact nearest neighbours in three dimensions, be they positions or eigenvalues."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from iaf_jax.host import kdtree
from iaf_jax.ops.arrays import AnyArray, namespace
from iaf_jax.ops.checks import check, check_counts
from iaf_jax.ops.indices import Indices, gather
from iaf_jax.ops.packet_search import search_packets


def knn(
    points: Float[AnyArray, "n 3"],
    valid: Bool[AnyArray, " n"],
    *,
    k: int,
    queries: Float[AnyArray, "m 3"] | None = None,
    query_valid: Bool[AnyArray, " m"] | None = None,
) -> Indices:
    """Finds each query's `k` nearest valid points, nearest first, as [m, k] slots.

    Without `queries` the points ask, and each finds itself or a duplicate first. Slots are empty for padding
    queries, and where there are fewer than `k` points. Valid rows must be finite.
    """
    check(
        points=(points, "float n 3"),
        valid=(valid, "bool n"),
        queries=(queries, "float m 3"),
        query_valid=(query_valid, "bool m"),
    )
    check_counts(k=k)
    if queries is None:
        query_valid = valid
    elif query_valid is None:
        query_valid = np.ones(len(queries), bool)
    if not isinstance(points, np.ndarray):
        return _knn_on_device(points, valid, queries, query_valid, k)

    rows, asking = np.flatnonzero(valid).astype(np.int32), np.flatnonzero(query_valid)
    index, filled = np.zeros((len(query_valid), k), np.int32), min(k, len(rows))
    if filled:
        found = kdtree.nearest(kdtree.build(points[rows]), None if queries is None else queries[asking], filled)
        index[asking, :filled] = found if len(rows) == len(points) else rows.take(found)
    return Indices(index, query_valid[:, None] & (np.arange(k) < filled))


def offsets_by_axis(
    points: Float[AnyArray, "n 3"], queries: Float[AnyArray, "m 3"], neighbors: Indices
) -> list[Float[AnyArray, "m k"]]:
    """From each query to its neighbours, or zero in empty slots. NumPy would be slow along a last axis of three."""
    pairs, where = zip(points.T, queries.T, strict=True), namespace(points).where
    return [where(neighbors.valid, gather(axis, neighbors.index) - own[:, None], 0) for axis, own in pairs]


@partial(jax.jit, static_argnames="k")
def _knn_on_device(points: Array, valid: Array, queries: Array | None, query_valid: Array, k: int) -> Indices:
    index = search_packets(*jax.lax.stop_gradient((points, valid, queries, query_valid)), k=k)
    filled = query_valid[:, None] & (jnp.arange(k)[None] < valid.sum())
    return Indices(jnp.where(filled, index, 0), filled)
