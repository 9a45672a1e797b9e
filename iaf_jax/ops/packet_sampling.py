"""Farthest point sampling in plain XLA, group by group.

A CPU runs it only in exports and in float64. There a pick updates only the packets that it can reach.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from iaf_jax.ops.arrays import join_rows, on_cpu, unfused
from iaf_jax.ops.cpu.choice import on_cpu_use
from iaf_jax.ops.indices import gather
from iaf_jax.ops.packets import Packets, box_gaps, cut_packets

_TAKEN = -1  # The gap of a point that cannot be picked. It is below a duplicate's zero.


class _Sample(NamedTuple):
    gaps: Float[Array, "packets packet"]  # The squared distance to the nearest pick.
    owners: Int[Array, "packets packet"]  # That pick's number.
    widest: Float[Array, " packets"]
    leaders: Int[Array, " packets"]  # The row with each packet's widest gap.


@on_cpu_use("search.sample_groups")
def sample_groups(
    points: Float[Array, "n 3"], group: Int[Array, " n"], counts: Int[Array, " groups"], *, capacity: int
) -> tuple[Int[Array, " capacity"], Int[Array, " n"]]:
    """Picks `counts` rows from each group in turn. Rows whose group is `groups` are padding.

    Returns the picks, and for each row the number of the nearest pick in its group, or `capacity`.
    """
    rows = len(points)
    # Ordering a row costs about as much as 250 distances, and looking for packets as 5000.
    if not on_cpu() or capacity * (rows - 5000) < 250 * rows:
        return _sample(rows, capacity, points, group, counts)
    size = 1 << (rows.bit_length() // 2)
    # One cloud at a time, or each turn of a batched loop would copy all the gaps.
    return jax.custom_batching.sequential_vmap(partial(_sample, size, capacity))(points, group, counts)


def _sample(size: int, capacity: int, points: Array, group: Array, counts: Array) -> tuple[Array, Array]:
    packets, ends = cut_packets(points, group < len(counts), size), jnp.cumsum(counts, dtype=jnp.int32)
    group_in_packets = gather(group, packets.rows)

    def add_pick(number: Array, state: tuple[Array, _Sample]) -> tuple[Array, _Sample]:
        picks, sample = state
        row = _farthest(sample.widest, sample.leaders)[1]
        return picks.at[number].set(row), _with_pick(packets, sample, points[row], row, number)

    def add_group(state: tuple[Array, Array], own: Array) -> tuple[tuple[Array, Array], None]:
        picks, owners = state
        gaps = jnp.where(packets.valid & (group_in_packets == own), jnp.inf, _TAKEN).astype(points.dtype)
        start = (picks, _Sample(gaps, owners, *_farthest(gaps, packets.rows)))
        picks, sample = jax.lax.fori_loop(ends[own] - counts[own].astype(jnp.int32), ends[own], add_pick, start)
        return (picks, sample.owners), None

    start = jnp.zeros(capacity, jnp.int32), jnp.full_like(packets.rows, capacity)
    (picks, owners), _ = jax.lax.scan(add_group, start, jnp.arange(len(counts)))
    rows, owners = (join_rows(x, len(points)) for x in (packets.rows, owners))
    return picks, jnp.zeros_like(rows).at[rows].set(owners)


def _with_pick(packets: Packets, sample: _Sample, position: Float[Array, " 3"], row: Array, number: Array) -> _Sample:
    def update(packets: Packets, sample: _Sample) -> _Sample:
        to_pick = sum(jnp.square(packets.axes[:, axis] - position[axis]) for axis in range(3))
        gaps = jnp.where(packets.rows == row, _TAKEN, jnp.minimum(sample.gaps, to_pick))
        owners = jnp.where(to_pick < sample.gaps, number, sample.owners)
        return _Sample(gaps, owners, *_farthest(gaps, packets.rows))

    if len(packets.rows) == 1:
        return update(packets, sample)

    def update_next(state: tuple[Array, _Sample]) -> tuple[Array, _Sample]:
        packet, sample = state
        at: dict[str, Any] = {"start_index": packet, "axis": 0, "allow_negative_indices": False}
        parts = jax.tree.map(partial(jax.lax.dynamic_slice_in_dim, slice_size=1, **at), (packets, sample))
        updated = unfused(packet, update, *parts)  # Fused with the slicing, it would copy the whole sample.
        return next_reached(packet), jax.tree.map(partial(jax.lax.dynamic_update_slice_in_dim, **at), sample, updated)

    def next_reached(packet: Array | int) -> Array:
        return jnp.where(reached > packet, reached, count).min()

    count = len(packets.rows)
    in_reach = (box_gaps(position, position, packets) < sample.widest) | (sample.leaders == row)
    reached = jnp.where(in_reach, jnp.arange(count, dtype=jnp.int32), count)
    return jax.lax.while_loop(lambda state: state[0] < count, update_next, (next_reached(-1), sample))[1]


def _farthest(gaps: Float[Array, "*packets n"], rows: Int[Array, "*packets n"]) -> tuple[Array, Array]:
    """The widest gap along the last axis, and the lowest row that has it."""

    def wider(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return jnp.where(first, a[0], b[0]), jnp.where(first, a[1], b[1])

    return jax.lax.reduce((gaps, rows), (jnp.array(-jnp.inf, gaps.dtype), jnp.int32(0)), wider, (gaps.ndim - 1,))
