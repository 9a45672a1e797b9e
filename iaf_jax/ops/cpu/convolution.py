"""Sparse convolution that multiplies only the occupied taps, and reads and writes rows where they lie."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from iaf_jax.host.compiling import native, signed, unsigned
from iaf_jax.ops.cpu.arithmetic import LANES, copy_rows, multiply, share_of
from iaf_jax.ops.cpu.calls import add_up, floats, launch

_BLOCK = 256  # Rows whose inputs and outputs stay in the cache while every tap passes over them.
_TAP_GROUPS = 4


def convolve(
    x: Float[Array, "m a"], weight: Float[Array, "taps a b"], links: Int[Array, "n taps"]
) -> Float[Array, "n b"]:
    panels = jnp.pad(weight, ((0, 0), (0, 0), (0, -weight.shape[2] % LANES))).reshape(*weight.shape[:2], -1, LANES)
    result = floats(len(links), weight.shape[2])
    return launch(_convolve, -(-len(links) // _BLOCK), result, x, panels.swapaxes(1, 2), links)


def weight_gradient(
    x: Float[Array, "m a"], d_out: Float[Array, "n b"], links: Int[Array, "n taps"]
) -> Float[Array, "taps a b"]:
    ranges = min(-(-len(links) // 8192), 16)  # Few, as each has a copy of the whole gradient.
    partial_sums = floats(ranges, links.shape[1], x.shape[1], d_out.shape[1])
    return add_up(launch(_weight_gradient, ranges * _TAP_GROUPS, partial_sums, x, d_out, links))


@native
def _occupied(links: np.ndarray, start: int, stop: int, tap: int, rows: int, pairs: np.ndarray) -> int:
    """Lists the targets and sources of one tap, and counts them."""
    count = unsigned(0)
    for row in range(unsigned(start), unsigned(stop)):
        source = np.uint32(links[row, unsigned(tap)])
        pairs[0, count], pairs[1, count] = row, source
        count += unsigned(source < rows)
    return signed(count)


@native
def _convolve(part: int, parts: int, x: np.ndarray, panels: np.ndarray, links: np.ndarray, out: np.ndarray) -> None:
    rows, pairs = share_of(len(out), part, parts), np.empty((2, _BLOCK), np.int64)
    start, stop = signed(rows.start), signed(rows.stop)
    out[start:stop].fill(0)
    for tap in range(len(panels)):
        count = _occupied(links, start, stop, tap, len(x), pairs)
        targets, sources = pairs[0, :count], pairs[1, :count]
        for panel in range(panels.shape[1]):
            columns = out[:, panel * panels.shape[3] : (panel + 1) * panels.shape[3]]
            multiply(columns, x, panels[tap, panel, :, : columns.shape[1]], True, targets, sources)


@native
def _weight_gradient(
    part: int, parts: int, x: np.ndarray, d_out: np.ndarray, links: np.ndarray, partial_sums: np.ndarray
) -> None:
    sums, taps = partial_sums[part // _TAP_GROUPS], range(part % _TAP_GROUPS, links.shape[1], _TAP_GROUPS)
    rows, pairs = share_of(len(links), part // _TAP_GROUPS, len(partial_sums)), np.empty((2, _BLOCK), np.int64)
    # Rows one cache line longer than is needed, or wide ones would all compete for the same few sets.
    inputs, outputs = (
        np.empty((_BLOCK, x.shape[1] + 16), np.float32),
        np.empty((_BLOCK, d_out.shape[1] + 16), np.float32),
    )
    first, stop = signed(rows.start), signed(rows.stop)
    for start in range(first, stop, _BLOCK):
        for tap in taps:
            count = _occupied(links, start, min(start + _BLOCK, stop), tap, len(x), pairs)
            copy_rows(outputs, d_out, pairs[0, :count])
            copy_rows(inputs, x, pairs[1, :count])
            left, right = inputs[:count, : x.shape[1]].T, outputs[:count, : d_out.shape[1]]
            multiply(sums[tap], left, right, start > first, None, None)
