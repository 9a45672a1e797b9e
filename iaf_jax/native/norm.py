"""BatchNorm's sums over the valid rows. XLA would first write out each masked array, and then sum it."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from iaf_jax.native.arithmetic import native, share_of
from iaf_jax.native.calls import floats, launch, parts_for


def sums_about(x: Float[Array, "n c"], valid: Bool[Array, "n 1"], centre: Float[Array, "1 c"]) -> list[Array]:
    parts = parts_for(x.size)
    return list(launch(_sums_about, parts, floats(parts, 2, x.shape[1]), x, valid, centre[0]).sum(axis=0)[:, None])


def gradient_sums(x: Float[Array, "n c"], d_y: Array, valid: Array, *by_channel: Array, slope: float) -> Array:
    parts, table = parts_for(x.size), jnp.concatenate(by_channel)
    result = floats(parts, 2, x.shape[1])
    return launch(_gradient_sums, parts, result, x, d_y, valid, table, np.float32(slope)).sum(axis=0)[:, None]


@native
def _sums_about(part: int, parts: int, x: np.ndarray, valid: np.ndarray, centre: np.ndarray, out: np.ndarray) -> None:
    sums = np.zeros(out.shape[1:], np.float32)
    for row in share_of(len(x), part, parts):
        if valid[row, 0]:
            for channel in range(x.shape[1]):
                offset = x[row, channel] - centre[channel]
                sums[0, channel] += offset
                sums[1, channel] += offset * offset
    for channel in range(x.shape[1]):
        out[part, 0, channel], out[part, 1, channel] = sums[0, channel], sums[1, channel]


@native
def _gradient_sums(
    part: int,
    parts: int,
    x: np.ndarray,
    d_y: np.ndarray,
    valid: np.ndarray,
    table: np.ndarray,
    slope: np.float32,
    out: np.ndarray,
) -> None:
    sums, mean, inverse, scale, offset = np.zeros(out.shape[1:], np.float32), table[0], table[1], table[2], table[3]
    for row in share_of(len(x), part, parts):
        if valid[row, 0]:
            for channel in range(x.shape[1]):
                standard, given = (x[row, channel] - mean[channel]) * inverse[channel], d_y[row, channel]
                passed = given if standard * scale[channel] + offset[channel] > 0 else slope * given
                sums[0, channel] += passed
                sums[1, channel] += passed * standard
    for channel in range(x.shape[1]):
        out[part, 0, channel], out[part, 1, channel] = sums[0, channel], sums[1, channel]
