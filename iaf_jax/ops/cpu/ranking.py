"""Ranking by radix sort. XLA's top-k keeps a heap, which is slow for a large share of the rows."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from iaf_jax.host.compiling import native, unsigned
from iaf_jax.ops.cpu.calls import integers, launch

_DIGIT_BITS = 11


def largest(scores: Float[Array, " n"], *, k: int) -> Int[Array, " k"]:
    if k < len(scores) // 64:
        return jax.lax.top_k(scores, k)[1]
    bits = jax.lax.bitcast_convert_type(scores, jnp.uint32)
    descending = jnp.where(bits >> 31, bits, bits ^ 0x7FFFFFFF)
    return launch(_first_in_order, 1, integers(k), descending)


@native
def _first_in_order(part: int, parts: int, keys: np.ndarray, out: np.ndarray) -> None:
    # Each entry has its key above its row. The sort is stable, so ties stay in the rows' order.
    entries, starts = np.empty((2, len(keys)), np.uint64), np.empty(2**_DIGIT_BITS, np.uint32)
    for row in range(len(keys)):
        entries[0, row] = unsigned(keys[row]) << unsigned(32) | unsigned(row)
    for turn in range(3):
        source, target = entries[turn % 2], entries[1 - turn % 2]
        shift, mask, total = unsigned(32 + turn * _DIGIT_BITS), unsigned(len(starts) - 1), 0
        starts.fill(0)
        for entry in source:
            starts[entry >> shift & mask] += 1
        for digit in range(len(starts)):
            starts[digit], total = total, total + starts[digit]
        for entry in source:
            target[starts[entry >> shift & mask]] = entry
            starts[entry >> shift & mask] += 1
    for place in range(len(out)):
        out[place] = np.uint32(entries[1, place])
