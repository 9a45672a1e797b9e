"""A cloud ordered along a Hilbert curve and cut into compact packets, whose boxes let searches skip most of it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from iaf_jax.ops.arrays import split_rows

_WORD_BITS = 10  # Per axis. A position on the curve is two such words, as JAX's integers have 32 bits.


class Packets(NamedTuple):
    axes: Float[Array, "*packets 3 packet"]
    valid: Bool[Array, "*packets packet"]
    rows: Int[Array, "*packets packet"]
    low: Float[Array, "*packets 3"]  # An empty packet's box is inside out, and so infinitely far from all.
    high: Float[Array, "*packets 3"]


def box_gaps(low: Float[Array, " 3"], high: Float[Array, " 3"], packets: Packets) -> Float[Array, " packets"]:
    apart = jnp.maximum(jnp.maximum(packets.low - high[None], low[None] - packets.high), 0)
    return sum(jnp.square(apart[:, axis]) for axis in range(3))  # type: ignore[return-value]


def cut_packets(points: Float[Array, "n 3"], valid: Bool[Array, " n"], size: int) -> Packets:
    points = jnp.where(valid[:, None], points, 0)
    rows = jnp.arange(len(points), dtype=jnp.int32)
    if size < len(points):
        coarse, fine = _hilbert_position(points, valid)
        # Padding goes last, so that the packets of real points are the same at any capacity.
        rows = jax.lax.sort((jnp.where(valid, coarse, jnp.uint32(2**31)), fine, rows), num_keys=2)[2]
    axes, valid = split_rows(points[rows], size).swapaxes(1, 2), split_rows(valid[rows], size)
    low = jnp.min(axes, axis=2, where=valid[:, None], initial=jnp.inf)
    high = jnp.max(axes, axis=2, where=valid[:, None], initial=-jnp.inf)
    return Packets(axes, valid, split_rows(rows, size), low, high)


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
