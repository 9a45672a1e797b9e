"""Geometry-based attentive aggregation (GBAA), the paper's section 3.1."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from iaf_jax.models.contract import Level
from iaf_jax.models.layers import Unit, flat_index, flatten, masked_max, project, weight_init
from iaf_jax.models.memory import over_neighborhoods
from iaf_jax.models.norm import BatchNorm, Mode
from iaf_jax.ops import Indices, gather, knn, neighborhood_eigenvalues
from iaf_jax.ops.arrays import AnyArray, namespace
from iaf_jax.ops.knn import offsets_by_axis
from iaf_jax.ops.softmax_pool import softmax_pool

SLOPE = 0.2


class EigenScale(NamedTuple):
    """The shapes of one neighbourhood size."""

    eigenvalues: Float[AnyArray, "*batch n 3"]
    alike: Int[AnyArray, "*batch n k"]  # Nearest in eigenvalue space; paired by rank with the nearest in xyz.


def eigen_scale(
    xyz: Float[AnyArray, "n 3"], valid: Bool[AnyArray, " n"], neighbors: Indices, k: int, sort: bool = True
) -> EigenScale:
    eigenvalues = (neighborhood_eigenvalues if sort else _unsorted_eigenvalues)(xyz, nearest_few(neighbors, k))
    return EigenScale(eigenvalues, knn(eigenvalues, valid, k=k).index)


def _unsorted_eigenvalues(xyz: Float[AnyArray, "n 3"], neighbors: Indices) -> Float[AnyArray, "n 3"]:
    """Only NumPy's general solver gives the order that the authors' weights were trained on, so it runs on the host."""

    def solve(offsets: Float[AnyArray, "n k 3"]) -> Float[np.ndarray, "n 3"]:
        return np.linalg.eig(np.einsum("nka,nkb->nab", offsets, offsets, optimize=True)).eigenvalues.real.copy()

    offsets = namespace(xyz).stack(offsets_by_axis(xyz, xyz, neighbors), axis=-1)
    if isinstance(offsets, np.ndarray):
        return solve(offsets)
    return jax.pure_callback(solve, jax.ShapeDtypeStruct(xyz.shape, xyz.dtype), offsets, vmap_method="sequential")


def nearest_few(neighbors: Indices, k: int) -> Indices:
    return Indices(neighbors.index[..., :k], neighbors.valid[..., :k])


class Aggregation(nn.Module):
    """One scale of one level: a two-layer MLP on each edge, pooled over the neighbourhood."""

    width: int
    attentive: bool
    unit: float | None  # Measuring offsets in this brings them to the size of the other inputs.
    mode: Mode

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch n d"] | None,
        channels: Float[Array, "batch n a"],
        level: Level,
        scale: EigenScale,
    ) -> Float[Array, "batch n width"]:
        """`x` is the finer level's output. The first level has none, and reads eigenvalues in its place."""
        count, k = scale.alike.shape[1:]
        near, valid = nearest_few(level.neighbors, k)
        local = level.xyz / (self.unit or 1)
        # An edge is own[i] + near[j] + alike[e], and `embed` finishes the first linear layer on that sum.
        if x is None:
            eigenvalues = scale.eigenvalues / (k * self.unit**2 if self.unit else 1)
            own, near_table, alike_table = _input_terms(level.xyz, local, channels, eigenvalues)
            weight = self.param("edge1_weight", weight_init, (own.shape[-1], self.width // 2), jnp.float32)
        else:
            shape = (6 + channels.shape[-1] + 4 * x.shape[-1], self.width // 2)
            weight = self.param("edge1_weight", weight_init, shape, jnp.float32)
            own, near_table, alike_table = _projected_terms(level.xyz, local, channels, x, weight, self.mode)

        def pool(module: nn.Module, rows: tuple[Array, ...]) -> Array:
            own, near, alike, valid = rows
            edges = own[:, None] + gather(flatten(near_table), near) + gather(flatten(alike_table), alike)
            edges = project(edges, weight, self.mode) if x is None else edges
            edges = BatchNorm(self.mode, SLOPE, name="edge1", parent=module)(edges, valid)
            edges = Unit(self.width, self.mode, SLOPE, name="edge2", parent=module)(edges, valid)
            if not self.attentive:
                return masked_max(edges, valid)
            scores = Unit(self.width, self.mode, SLOPE, name="score", parent=module)(edges, valid)
            return softmax_pool(scores, edges, valid)

        rows = (own, flat_index(near, count), flat_index(scale.alike, count), valid)
        return over_neighborhoods(self, pool, rows, mode=self.mode, values_per_row=k * self.width)


def _input_terms(xyz: Array, local: Array, channels: Array, eigenvalues: Array) -> tuple[Array, Array, Array]:
    """Terms that sum to [p_j - p_i, p_i, λ_e - λ_i, λ_e, rgb_j], which is narrower than its projection."""
    no_point, no_channels = jnp.zeros_like(xyz), jnp.zeros_like(channels)
    return (
        jnp.concatenate([-local, xyz, -eigenvalues, no_point, no_channels], axis=-1),
        jnp.concatenate([local, no_point, no_point, no_point, channels], axis=-1),
        jnp.concatenate([no_point, no_point, eigenvalues, eigenvalues, no_channels], axis=-1),
    )


def _projected_terms(
    xyz: Array, local: Array, channels: Array, x: Array, weight: Array, mode: Mode
) -> tuple[Array, Array, Array]:
    """Terms that sum to [p_j - p_i, p_i, rgb_j - rgb_i, x_j - x_i, x_j, x_e - x_i, x_e] @ weight.

    Projecting each point once takes 1/k of the work of projecting each edge.
    """
    of_offset, of_position, of_channels, rest = jnp.split(weight, [3, 6, 6 + channels.shape[-1]])
    of_near_change, of_near, of_alike_change, of_alike = jnp.split(rest, 4)
    of_x = [-of_near_change - of_alike_change, of_near_change + of_near, of_alike_change + of_alike]
    own, near, alike = jnp.split(project(x, jnp.concatenate(of_x, axis=1), mode), 3, axis=-1)
    # At full precision whatever the dtype, or small offsets would be lost between two rounded positions.
    place = jnp.dot(jnp.concatenate([local, channels], -1), jnp.vstack([of_offset, of_channels]), precision="highest")
    return own - place + project(xyz, of_position, mode), near + place, alike


class GlobalBranch(nn.Module):
    """One vector for the whole cloud."""

    width: int
    mode: Mode

    @nn.compact
    def __call__(self, x: Float[Array, "batch n c"], valid: Bool[Array, "batch n"]) -> Float[Array, "batch half"]:
        x = Unit(self.width, self.mode, SLOPE, name="mlp1")(x, valid)
        return masked_max(Unit(self.width // 2, self.mode, SLOPE, name="mlp2")(x, valid), valid)
