"""BatchNorm's sums over the valid rows. XLA would first write out each masked array, and then sum it."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from iaf_jax.host.compiling import native
from iaf_jax.ops.cpu.arithmetic import share_of
from iaf_jax.ops.cpu.calls import floats, launch, parts_for


def moments(x: Float[Array, "n c"], valid: Bool[Array, "n 1"]) -> tuple[Float[Array, "1 c"], Float[Array, "1 c"]]:
    """One pass is enough in float64. JAX has that switched off, so the sums travel in twice as many float32."""
    parts, width = parts_for(x.size // 4), x.shape[1]
    sums = launch(_sum_powers, parts, floats(parts, 3, 2 * width), x, valid)
    return launch(_finish_moments, 1, (floats(1, width),) * 2, sums)


def gradient_sums(x: Float[Array, "n c"], d_y: Array, valid: Array, *by_channel: Array, slope: float) -> Array:
    parts, table = parts_for(x.size), jnp.concatenate(by_channel)
    result = floats(parts, 2, x.shape[1])
    return launch(_gradient_sums, parts, result, x, d_y, valid, table, np.float32(slope)).sum(axis=0)[:, None]


@native
def _sum_powers(part: int, parts: int, x: np.ndarray, valid: np.ndarray, out: np.ndarray) -> None:
    sums, count = out[part].view(np.float64), 0
    sums.fill(0)
    for row in share_of(len(x), part, parts):
        if valid[row, 0]:
            count += 1
            for channel in range(x.shape[1]):
                value = np.float64(x[row, channel])
                sums[1, channel] += value
                sums[2, channel] += value * value
    sums[0].fill(count)


@native
def _finish_moments(part: int, parts: int, halves: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> None:
    sums = halves.view(np.float64)
    for channel in range(mean.shape[1]):
        count = first = second = 0.0
        for own in range(len(sums)):
            count += sums[own, 0, channel]
            first += sums[own, 1, channel]
            second += sums[own, 2, channel]
        first, second = first / max(count, 1), second / max(count, 1)
        mean[0, channel], variance[0, channel] = first, abs(second - first * first)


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
