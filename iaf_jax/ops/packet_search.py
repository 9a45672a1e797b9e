"""Exact KNN in plain XLA, pruned by bounding boxes.

A block of query packets shortlists the point packets nearest to it; each query packet then reads its nearest
shortlisted packets, a few at a time. Both loops go on until the boxes prove that nothing unread is nearer, so
uneven density costs time and never exactness.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from iaf_jax.ops.arrays import join_rows, on_cpu, split_rows, unfused
from iaf_jax.ops.cpu.choice import on_cpu_use
from iaf_jax.ops.indices import gather
from iaf_jax.ops.packets import Packets, box_gaps, cut_packets

PACKET = 32
PACKETS_PER_BLOCK = 32
SHORTLIST = 256


class _Best(NamedTuple):
    nearness: Float[Array, "*queries k"]  # Negated squared distances, descending.
    rows: Int[Array, "*queries k"]


@on_cpu_use("search.nearest")
def search_packets(
    points: Float[Array, "n 3"],
    valid: Bool[Array, " n"],
    queries: Float[Array, "m 3"] | None,
    query_valid: Bool[Array, " m"],
    *,
    k: int,
) -> Int[Array, "m k"]:
    """See `knn`. Empty slots may hold anything."""
    packets = cut_packets(points, valid, PACKET)
    asking = packets if queries is None else cut_packets(queries.astype(points.dtype), query_valid, PACKET)
    blocks = jax.tree.map(partial(split_rows, size=min(PACKETS_PER_BLOCK, len(asking.rows))), asking)
    # A CPU gains from each loop stopping on its own, an accelerator from running many in step.
    found = jax.lax.map(partial(_search_block, packets, k), blocks, batch_size=None if on_cpu() else 256)
    count = len(query_valid)
    return jnp.zeros((count, k), jnp.int32).at[join_rows(asking.rows, count)].set(found.reshape(-1, k)[:count])


def _search_block(packets: Packets, k: int, block: Packets) -> Int[Array, "packets packet k"]:
    low = jnp.min(block.low, axis=0, where=block.valid.any(1, keepdims=True), initial=jnp.inf)
    high = jnp.max(block.high, axis=0, where=block.valid.any(1, keepdims=True), initial=-jnp.inf)

    def read_shortlist(state: tuple[_Best, Array]) -> tuple[_Best, Array]:
        best, unread = state
        chosen, fresh, unread = _take_nearest(unread, SHORTLIST)
        one_packet = partial(_search_packet, jax.tree.map(lambda x: gather(x, chosen), packets), fresh)
        return jax.lax.map(lambda x: one_packet(*x), (block, best), batch_size=None if on_cpu() else 0), unread

    shape = (*block.rows.shape, k)
    nothing = _Best(jnp.full(shape, -jnp.inf, low.dtype), jnp.zeros(shape, jnp.int32))
    start = (nothing, box_gaps(low, high, packets))
    return jax.lax.while_loop(partial(_may_improve, block.valid), read_shortlist, start)[0].rows


def _search_packet(packets: Packets, fresh: Bool[Array, " packets"], asking: Packets, best: _Best) -> _Best:
    k = best.rows.shape[-1]

    def read_packets(state: tuple[_Best, Array]) -> tuple[_Best, Array]:
        best, unread = state
        chosen, fresh, unread = _take_nearest(unread, 4 + k // 8)
        # Infinitely far where unusable. Laid out axis by axis first, or the distances lose their vector instructions.
        usable = (gather(packets.valid, chosen) & fresh[:, None])[:, None]
        axes = jnp.where(usable, gather(packets.axes, chosen), jnp.inf).swapaxes(0, 1).reshape(3, 1, -1)
        new = unfused(asking.rows[0], _nearness, asking.axes, axes)  # Not `chosen[0]`, which makes top-k a full sort.
        nearness, slot = jax.lax.top_k(jnp.concatenate([best.nearness, new], axis=1), k)
        kept = jnp.take_along_axis(best.rows, slot, axis=1, mode="clip")
        new = gather(gather(packets.rows, chosen).ravel(), jnp.maximum(slot - k, 0))
        return _Best(nearness, jnp.where(slot < k, kept, new)), unread

    start = (best, jnp.where(fresh, box_gaps(asking.low, asking.high, packets), jnp.inf))
    return jax.lax.while_loop(partial(_may_improve, asking.valid), read_packets, start)[0]


def _nearness(asking: Float[Array, "3 m"], axes: Float[Array, "3 1 n"]) -> Float[Array, "m n"]:
    return -sum(jnp.square(asking[axis, :, None] - axes[axis]) for axis in range(3))  # type: ignore[return-value]


def _may_improve(asking: Bool[Array, "*queries"], state: tuple[_Best, Array]) -> Bool[Array, ""]:
    best, unread = state
    return unread.min() < jnp.max(-best.nearness[..., -1], where=asking, initial=0)


def _take_nearest(unread: Float[Array, " packets"], count: int) -> tuple[Array, Array, Array]:
    """The nearest packets, which of them were really unread, and the gaps with those struck off."""
    nearness, chosen = jax.lax.top_k(-unread, min(count, len(unread)))
    return chosen, nearness > -jnp.inf, unread.at[chosen].set(jnp.inf)
