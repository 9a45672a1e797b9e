"""BatchNorm over valid rows, weighted by count across devices.

Flax's own gives each device's mean equal weight, and NaN for a device with no valid row.
"""

from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from iaf_jax.ops.cpu.choice import on_cpu_use

EPSILON = 1e-5


class Mode(NamedTuple):
    """How the layers of one call run."""

    train: bool
    dtype: DTypeLike
    axis_name: str | None
    momentum: float = 0.9  # The share of the running statistics that a step keeps.

    def total(self, x: Array) -> Array:
        """Sums over devices."""
        return x if self.axis_name is None else jax.lax.psum(x, self.axis_name)


class BatchNorm(nn.Module):
    """Normalises, then applies a leaky ReLU. In training, padding rows come out as zero."""

    mode: Mode
    slope: float = 1.0  # Below zero: 0 is a ReLU and 1 is no activation.
    initial_scale: float = 1.0

    @nn.compact
    def __call__(self, x: Float[Array, "*rows c"], valid: Bool[Array, "*rows"]) -> Float[Array, "*rows c"]:
        width = x.shape[-1:]
        scale = self.param("scale", nn.initializers.constant(self.initial_scale), width, jnp.float32)
        offset = self.param("offset", nn.initializers.zeros, width, jnp.float32)
        mean = self.variable("batch_stats", "mean", jnp.zeros, width, jnp.float32)
        variance = self.variable("batch_stats", "variance", jnp.ones, width, jnp.float32)
        rows, valid = x.reshape(-1, *width), valid.reshape(-1, 1)
        if not self.mode.train:
            gain = scale * jax.lax.rsqrt(variance.value + EPSILON)
            y = leaky_relu(rows * gain[None] + (offset - mean.value * gain)[None], self.slope)
            return y.astype(self.mode.dtype).reshape(x.shape)

        y, (count, batch_mean, batch_variance) = _normalise(self.mode, self.slope, rows, valid, scale, offset)
        if not self.is_initializing():
            rate = jnp.where(count > 1, 1 - self.mode.momentum, 0)  # One row says nothing of the spread.
            mean.value += rate * (batch_mean - mean.value)
            variance.value += rate * (batch_variance * count / jnp.maximum(count - 1, 1) - variance.value)
        return y.reshape(x.shape)


def leaky_relu(x: Float[Array, "*shape"], slope: float) -> Float[Array, "*shape"]:
    return x if slope == 1 else jnp.where(x > 0, x, slope * x)


def _forward(mode: Mode, slope: float, x: Array, valid: Array, scale: Array, offset: Array) -> tuple[tuple, tuple]:
    own_count, (own_mean, own_variance) = valid.sum(), _moments(x, valid)
    count = jnp.maximum(mode.total(own_count), 1).astype(x.dtype)
    mean = mode.total(own_count / count * own_mean)
    variance = mode.total(own_count / count * (own_variance + jnp.square(own_mean - mean)))
    inverse = jax.lax.rsqrt(variance + EPSILON)
    y = jnp.where(valid, leaky_relu((x - mean) * scale[None] * inverse + offset[None], slope), 0).astype(mode.dtype)
    return (y, (count, mean[0], variance[0])), (x, valid, scale, offset, count, mean, inverse)


def _backward(mode: Mode, slope: float, saved: tuple, cotangents: tuple) -> tuple[Array, None, Array, Array]:
    """In closed form, which takes two passes over the rows where autodiff takes five."""
    x, valid, scale, offset, count, mean, inverse = saved
    inputs = x, cotangents[0].astype(x.dtype), valid, mean, inverse, scale[None], offset[None]
    sums = _gradient_sums(*inputs, slope=slope)
    (shift, stretch), (standard, d_y) = mode.total(sums) / count, _before_activation(*inputs, slope=slope)
    d_x = jnp.where(valid, (d_y - shift - standard * stretch) * (inverse * scale[None]), 0)
    d_offset, d_scale = sums[:, 0].astype(scale.dtype)
    return d_x, None, d_scale, d_offset


@on_cpu_use("norm.moments")
def _moments(x: Float[Array, "n c"], valid: Bool[Array, "n 1"]) -> tuple[Float[Array, "1 c"], Float[Array, "1 c"]]:
    count = jnp.maximum(valid.sum(), 1).astype(x.dtype)
    mean = jnp.where(valid, x, 0).sum(axis=0, keepdims=True) / count
    # A second pass, as E[x²] - E[x]² loses the variance of a channel far from zero.
    return mean, jnp.where(valid, jnp.square(x - mean), 0).sum(axis=0, keepdims=True) / count


@on_cpu_use("norm.gradient_sums")
def _gradient_sums(x: Array, d_y: Array, valid: Array, *by_channel: Array, slope: float) -> Float[Array, "2 1 c"]:
    standard, d_y = _before_activation(x, d_y, valid, *by_channel, slope=slope)
    # Selecting last keeps XLA from computing `standard` early and holding it through the whole pass.
    return jnp.stack([d_y.sum(axis=0), jnp.where(valid, d_y * standard, 0).sum(axis=0)])[:, None]


def _before_activation(x: Array, d_y: Array, valid: Array, *by_channel: Array, slope: float) -> tuple[Array, Array]:
    """The standardised input, and the gradient that has come back through the activation."""
    mean, inverse, scale, offset = by_channel
    standard = (x - mean) * inverse
    passed = d_y if slope == 1 else jnp.where(standard * scale + offset > 0, d_y, slope * d_y)
    return standard, jnp.where(valid, passed, 0)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _normalise(mode: Mode, slope: float, x: Array, valid: Array, scale: Array, offset: Array) -> tuple:
    return _forward(mode, slope, x, valid, scale, offset)[0]


_normalise.defvjp(_forward, _backward)
