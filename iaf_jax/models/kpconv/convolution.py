"""The kernel point convolution and its regulariser."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from iaf_jax.models.kpconv.kernel_points import place_kernel
from iaf_jax.models.layers import flatten, masked_max, neighbor_rows, project, weight_init
from iaf_jax.models.memory import over_neighborhoods
from iaf_jax.models.norm import Mode
from iaf_jax.ops import Indices, gather
from iaf_jax.ops.products import row_products

# In units of a level's grid.
RADIUS, DEFORMED_RADIUS, SIGMA = 2.5, 5.0, 1.2
_REPULSION_REACH = 1.2  # In units of σ.


def _squared_gaps(a: Float[Array, "n p 3"], b: Float[Array, "n k 3"]) -> Float[Array, "n p k"]:
    x, y, z = (jnp.square(a[:, :, None, axis] - b[:, None, :, axis]) for axis in range(3))
    return x + y + z


def _root(squared: Array) -> Array:
    return jnp.sqrt(jnp.maximum(squared, 1e-20))  # The floor keeps the gradient finite at distance zero.


class KPConv(nn.Module):
    width: int
    grid: float
    kernel_size: int
    mode: Mode
    deformable: bool = False

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch m c"], offsets: Float[Array, "batch n k 3"], neighbors: Indices
    ) -> tuple[Float[Array, "batch n width"], Float[Array, "batch n"]]:
        """Returns the features and each point's regulariser. `offsets` are p_j - p_i, in metres."""
        sigma, size, channels = SIGMA * self.grid, self.kernel_size, x.shape[-1]
        weight = self.param("weight", weight_init, (size * channels, self.width), jnp.float32)
        placed = self.variable(
            "constants", "kernel_points", lambda: place_kernel(self.make_rng("params"), size, RADIUS * self.grid)
        )
        kernel, shifts = placed.value[None] / sigma, None
        if self.deformable:
            rigid = KPConv(3 * size, self.grid, size, self.mode, name="shift")(x, offsets, neighbors)[0]
            bias = self.param("shift_bias", nn.initializers.zeros, (3 * size,), jnp.float32)
            shifts = (rigid + bias[None, None]).reshape(*rigid.shape[:2], size, 3)
        source = flatten(x).astype(self.mode.dtype)

        def convolve(_: nn.Module, rows: tuple) -> Array:
            offsets, shifts, near, valid = rows
            moved = kernel if shifts is None else kernel + shifts
            gaps = _squared_gaps(moved, offsets / sigma)
            influence = jnp.where(valid[:, None], jax.nn.relu(1 - _root(gaps)), 0).astype(source.dtype)
            gathered = row_products(influence, gather(source, near))
            y = project(gathered.reshape(len(near), -1), weight, self.mode)
            return y if shifts is None else jnp.concatenate([y, _regulariser(moved, gaps, valid)[:, None]], axis=1)

        rows = (offsets, shifts, *neighbor_rows(neighbors, x.shape[1]))
        values_per_row = max(offsets.shape[2], size) * max(channels, size)
        y = over_neighborhoods(self, convolve, rows, mode=self.mode, values_per_row=values_per_row // 2)
        return (y, jnp.zeros(y.shape[:2], y.dtype)) if shifts is None else (y[..., :-1], y[..., -1])


def _regulariser(
    moved: Float[Array, "n p 3"], gaps: Float[Array, "n p k"], valid: Bool[Array, "n k"]
) -> Float[Array, " n"]:
    """Pulls each moved kernel point towards the surface, and pushes it away from the others."""
    fit = -masked_max(-gaps.swapaxes(1, 2), valid)
    crowding = jax.nn.relu(_REPULSION_REACH - _root(_squared_gaps(moved, jax.lax.stop_gradient(moved))))
    repulsion = jnp.where(jnp.eye(moved.shape[1], dtype=bool)[None], 0, jnp.square(crowding)).sum(axis=2)
    return jnp.where(valid.any(axis=1), (2 * fit + repulsion).mean(axis=1), 0)
