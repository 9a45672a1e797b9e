"""The lean network's layers. Every matrix product runs on points, never on pairs of neighbours."""

from functools import reduce

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from iaf_jax.models.contract import Level
from iaf_jax.models.layers import Linear, flat_index, flatten, weight_init
from iaf_jax.models.norm import Mode
from iaf_jax.ops import Indices, rowwise
from iaf_jax.ops.arrays import unfused
from iaf_jax.ops.pooling import rows_by_slot

# The axes whose products are a neighbourhood's first and second moments. Axis 3 is the constant 1.
_LEFT, _RIGHT = np.array([[0, 1, 2, 0, 1, 1, 2, 2, 2], [3, 3, 3, 0, 0, 1, 0, 1, 2]])


def _filled(members: Indices, rows: int) -> Int[Array, "batch_times_m k"]:
    """Lists whose empty slots repeat their first. A padding row's list has its cloud's first row."""
    return flatten(flat_index(jnp.where(members.valid, members.index, members.index[..., :1]), rows))


def pool(
    x: Float[Array, "batch n c"], members: Indices, scale: Float[Array, " c"] | None = None
) -> Float[Array, "batch m c"]:
    """`rowwise.pool` for a batch."""
    return rowwise.pool(flatten(x), scale, fixed=_filled(members, x.shape[1])).reshape(len(x), -1, x.shape[-1])


@jax.jit
def _summed_moments(index: Int[Array, "n k"], left: Float[Array, "n 9"], right: Float[Array, "n 9"]) -> Array:
    # A list begins with its own row, so a filled slot has no offset and adds nothing.
    own_right, others = (
        right - (_RIGHT == 3)[None],
        zip(*(rows_by_slot(x, index[:, 1:]) for x in (left, right)), strict=True),
    )
    return reduce(jax.lax.add, ((a - left) * (b - own_right) for a, b in others))


def local_shape(level: Level, unit: float) -> Float[Array, "batch n 10"]:
    """How full each neighbourhood is, and the mean and covariance of its offsets, in `unit`s."""
    index, xyz = _filled(level.neighbors, level.xyz.shape[1]), flatten(level.xyz) / unit
    count = jnp.maximum(reduce(jax.lax.add, flatten(level.neighbors.valid).T.astype(xyz.dtype)), 1)[:, None]
    factors = xyz[:, _LEFT], jnp.pad(xyz, ((0, 0), (0, 1)))[:, _RIGHT]
    moments = unfused(index[0, 0], _summed_moments, index, *factors) / count
    spreads = moments[:, 3:] - moments[:, _LEFT[3:]] * moments[:, _RIGHT[3:]]
    shape = jnp.concatenate([2 * count / index.shape[1], 2 * moments[:, :3], 4 * spreads], axis=-1)
    return shape.reshape(*level.valid.shape, -1)


def with_flatness(shape: Float[Array, "batch n 10"]) -> Float[Array, "batch n 13"]:
    """Adds the logarithm of the spread along each axis, which tells a bare wall from one with a sheet on it."""
    spreads = jnp.abs(shape[..., 4:][..., _LEFT[3:] == _RIGHT[3:]])
    return jnp.concatenate([shape, 0.5 * jnp.log(spreads + 0.01) + 0.5], axis=-1)


def in_two_parts(places: Float[Array, "*shape"]) -> tuple[Float[Array, "*shape"], Float[Array, "*shape"]]:
    """Positions run to hundreds of units. In two parts, their differences survive a product in bfloat16."""
    rough = jax.lax.reduce_precision(places, exponent_bits=8, mantissa_bits=7)
    return rough, places - rough


def normalise(x: Float[Array, "batch n c"]) -> Float[Array, "batch n c"]:
    return rowwise.normalise(flatten(x)).reshape(x.shape)


class Dense(Linear):
    """A linear layer, with a norm before it or a ReLU after it."""

    @nn.compact
    def __call__(self, x: Float[Array, "batch n c"], **options: bool) -> Float[Array, "batch n width"]:
        y = rowwise.dense(flatten(x), *self.parameters(x.shape[-1]), dtype=self.mode.dtype, **options)
        return y.reshape(*x.shape[:-1], -1)


class Mlp(nn.Module):
    width: int
    hidden: int
    mode: Mode
    normalised: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "batch n c"]) -> Float[Array, "batch n width"]:
        hidden = Dense(self.hidden, self.mode, name="expand")(x, normalised=self.normalised, rectified=True)
        return Dense(self.width, self.mode, name="contract")(hidden)


class Exchange(nn.Module):
    """A linear layer on each point, then how far the largest value among its neighbours exceeds its own.

    The layer reads positions too. Only their differences survive, so it sees where each neighbour lies.
    """

    unit: float
    mode: Mode

    @nn.compact
    def __call__(self, x: Float[Array, "batch n c"], level: Level) -> Float[Array, "batch n c"]:
        width, places = x.shape[-1], level.xyz / self.unit
        weight = self.param("weight", weight_init, (width + 3, width), jnp.float32)
        fixed, weight = flatten(jnp.concatenate(in_two_parts(places), axis=-1)), jnp.concatenate([weight, weight[-3:]])
        y = rowwise.dense(flatten(x), weight, None, fixed=fixed, dtype=self.mode.dtype, normalised=True)
        scale = self.param("scale", nn.initializers.constant(0.5), (width,), jnp.float32)
        return pool(y.reshape(x.shape), level.neighbors, scale)
