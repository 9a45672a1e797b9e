"""Exact KNN in plain XLA, pruned by bounding boxes.

Points are ordered along a Hilbert curve and cut into tiles. A block of query tiles shortlists the point tiles
nearest to it; each query tile then reads its nearest shortlisted tiles, a few at a time. Both loops go on
until the boxes prove that nothing unread is nearer, so uneven density costs time and never exactness.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from iaf_jax.ops.arrays import join_rows, on_cpu, split_rows
from iaf_jax.ops.indices import Indices, gather

TILE = 32
TILES_PER_BLOCK = 32
SHORTLIST = 256
_WORD_BITS = 10  # Per axis. A position on the curve is two such words, as JAX's integers have 32 bits.


class _Tiles(NamedTuple):
    axes: Float[Array, "*tiles 3 tile"]
    valid: Bool[Array, "*tiles tile"]
    rows: Int[Array, "*tiles tile"]
    low: Float[Array, "*tiles 3"]  # An empty tile's box is inside out, and so infinitely far from all.
    high: Float[Array, "*tiles 3"]


class _Best(NamedTuple):
    gaps: Float[Array, "*queries k"]  # Squared distances, ascending.
    rows: Int[Array, "*queries k"]


@partial(jax.jit, static_argnames="k")
def search_tiles(
    points: Float[Array, "n 3"],
    valid: Bool[Array, " n"],
    queries: Float[Array, "m 3"] | None,
    query_valid: Bool[Array, " m"],
    k: int,
) -> Indices:
    """See `knn`."""
    tiles = _cut_tiles(points, valid)
    asking = tiles if queries is None else _cut_tiles(queries.astype(points.dtype), query_valid)
    blocks = jax.tree.map(partial(split_rows, size=min(TILES_PER_BLOCK, len(asking.rows))), asking)
    # A CPU gains from each loop stopping on its own, an accelerator from running many in step.
    found = jax.lax.map(partial(_search_block, tiles, k), blocks, batch_size=None if on_cpu() else 256)
    count = len(query_valid)
    index = jnp.zeros((count, k), jnp.int32).at[join_rows(asking.rows, count)].set(found.reshape(-1, k)[:count])
    filled = query_valid[:, None] & (jnp.arange(k) < valid.sum())
    return Indices(jnp.where(filled, index, 0), filled)


def _search_block(tiles: _Tiles, k: int, block: _Tiles) -> Int[Array, "tiles tile k"]:
    low = jnp.min(block.low, axis=0, where=block.valid.any(1, keepdims=True), initial=jnp.inf)
    high = jnp.max(block.high, axis=0, where=block.valid.any(1, keepdims=True), initial=-jnp.inf)

    def read_shortlist(state: tuple[_Best, Array]) -> tuple[_Best, Array]:
        best, unread = state
        chosen, fresh, unread = _take_nearest(unread, SHORTLIST)
        search = partial(_search_tile, jax.tree.map(lambda x: gather(x, chosen), tiles), fresh)
        return jax.lax.map(lambda x: search(*x), (block, best), batch_size=None if on_cpu() else 0), unread

    shape = (*block.rows.shape, k)
    nothing = _Best(jnp.full(shape, jnp.inf, low.dtype), jnp.zeros(shape, jnp.int32))
    start = (nothing, _box_gaps(low, high, tiles))
    return jax.lax.while_loop(partial(_may_improve, block.valid), read_shortlist, start)[0].rows


def _search_tile(tiles: _Tiles, fresh: Bool[Array, " tiles"], asking: _Tiles, best: _Best) -> _Best:
    k = best.rows.shape[-1]

    def read_tiles(state: tuple[_Best, Array]) -> tuple[_Best, Array]:
        best, unread = state
        chosen, fresh, unread = _take_nearest(unread, 4 + k // 8)
        axes = gather(tiles.axes, chosen)
        gaps = sum(jnp.square(asking.axes[axis, :, None] - axes[:, axis].reshape(1, -1)) for axis in range(3))
        gaps = jnp.where((gather(tiles.valid, chosen) & fresh[:, None]).reshape(1, -1), gaps, jnp.inf)
        nearness, slot = jax.lax.top_k(-jnp.concatenate([best.gaps, gaps], axis=1), k)
        kept = jnp.take_along_axis(best.rows, slot, axis=1, mode="clip")
        new = gather(gather(tiles.rows, chosen).ravel(), jnp.maximum(slot - k, 0))
        return _Best(-nearness, jnp.where(slot < k, kept, new)), unread

    start = (best, jnp.where(fresh, _box_gaps(asking.low, asking.high, tiles), jnp.inf))
    return jax.lax.while_loop(partial(_may_improve, asking.valid), read_tiles, start)[0]


def _may_improve(asking: Bool[Array, "*queries"], state: tuple[_Best, Array]) -> Bool[Array, ""]:
    best, unread = state
    return unread.min() < jnp.max(best.gaps[..., -1], where=asking, initial=0)


def _take_nearest(unread: Float[Array, " tiles"], count: int) -> tuple[Array, Array, Array]:
    """The nearest tiles, which of them were really unread, and the gaps with those struck off."""
    nearness, chosen = jax.lax.top_k(-unread, min(count, len(unread)))
    return chosen, nearness > -jnp.inf, unread.at[chosen].set(jnp.inf)


def _box_gaps(low: Float[Array, " 3"], high: Float[Array, " 3"], tiles: _Tiles) -> Float[Array, " tiles"]:
    apart = jnp.maximum(jnp.maximum(tiles.low - high[None], low[None] - tiles.high), 0)
    return sum(jnp.square(apart[:, axis]) for axis in range(3))  # type: ignore[return-value]


def _cut_tiles(points: Float[Array, "n 3"], valid: Bool[Array, " n"]) -> _Tiles:
    points = jnp.where(valid[:, None], jax.lax.stop_gradient(points), 0)
    coarse, fine = _hilbert_position(points, valid)
    # Padding goes last, so that the tiles of real points are the same at any capacity.
    keys = (jnp.where(valid, coarse, jnp.uint32(2**31)), fine, jnp.arange(len(points), dtype=jnp.int32))
    rows = jax.lax.sort(keys, num_keys=2)[2]
    axes, valid = split_rows(points[rows], TILE).swapaxes(1, 2), split_rows(valid[rows], TILE)
    low = jnp.min(axes, axis=2, where=valid[:, None], initial=jnp.inf)
    high = jnp.max(axes, axis=2, where=valid[:, None], initial=-jnp.inf)
    return _Tiles(axes, valid, split_rows(rows, TILE), low, high)


def _hilbert_position(points: Float[Array, "n 3"], valid: Bool[Array, " n"]) -> UInt32[Array, "2 n"]:
    """Skilling's transform ("Programming the Hilbert curve", 2004) over the cloud's bounding cube."""
    bits = 2 * _WORD_BITS
    offsets = points - jnp.min(points, axis=0, where=valid[:, None], initial=jnp.inf, keepdims=True)
    offsets = jnp.where(valid[:, None], offsets, 0)
    cells = (offsets / jnp.maximum(offsets.max(), 1e-30) * (2**bits - 1)).astype(jnp.uint32)

    def untwist(axes: list[Array], bit: Array) -> tuple[list[Array], None]:
        for axis in range(3):
            is_set = (axes[axis] & bit) > 0
            exchange = jnp.where(is_set, 0, (axes[0] ^ axes[axis]) & (bit - 1))
            axes[axis] ^= exchange
            axes[0] ^= jnp.where(is_set, bit - 1, exchange)
        return axes, None

    (x, y, z), _ = jax.lax.scan(untwist, list(cells.T), 1 << jnp.arange(bits - 1, 0, -1, dtype=jnp.uint32))
    y ^= x
    z ^= y
    parity = z >> 1
    for shift in (1, 2, 4, 8, 16):
        parity ^= parity >> shift
    words = jnp.stack([x, y, z]) ^ parity[None]
    words = jnp.stack([words >> _WORD_BITS, words & (2**_WORD_BITS - 1)], axis=1)
    for shift, mask in ((16, 0x030000FF), (8, 0x0300F00F), (4, 0x030C30C3), (2, 0x09249249)):
        words = (words | words << shift) & mask  # Spreads the bits three apart.
    return words[0] << 2 | words[1] << 1 | words[2]
