"""Sorting rows by their integer cell on the host, for both the crops and the voxel networks."""

import numpy as np
from jaxtyping import Bool, Int, Int64

from iaf_jax.host.compiling import kernel


def sort_cells(cells: Int[np.ndarray, "n d"]) -> tuple[Int64[np.ndarray, " n"], Bool[np.ndarray, " n"]]:
    """The stable order by the first axis, then the next, and whether each row in that order begins a cell."""
    if not len(cells):
        return np.zeros(0, np.int64), np.zeros(0, bool)
    axes, row_bits = np.ascontiguousarray(cells.T, np.int64), len(cells).bit_length()
    low = axes.min(axis=1)
    bits = np.array([int(extent).bit_length() for extent in axes.max(axis=1) - low])
    if bits.sum() + row_bits > 63:
        axes, low, bits = np.unique(cells, axis=0, return_inverse=True)[1].reshape(1, -1), low[:1] * 0, bits[:1] * 0
    # With the row in its lowest bits, a plain sort of one key is stable and several times faster than an argsort.
    keys = _pack(axes, low, bits, row_bits)
    if (keys[1:] < keys[:-1]).any():  # A thinned crop comes sorted.
        keys.sort()
    places = keys >> row_bits
    return keys & ((1 << row_bits) - 1), np.concatenate([[True], places[1:] != places[:-1]])


@kernel
def _pack(axes: np.ndarray, low: np.ndarray, bits: np.ndarray, row_bits: int) -> np.ndarray:
    keys = np.zeros(axes.shape[1], np.int64)
    for axis in range(len(axes)):
        values, lowest, shift = axes[axis], low[axis], bits[axis]
        for row in range(len(keys)):
            keys[row] = keys[row] << shift | values[row] - lowest
    for row in range(len(keys)):
        keys[row] = keys[row] << row_bits | row
    return keys
