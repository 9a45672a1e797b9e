"""Splitting a cloud into regions: REFL-Net's semantic-spatial region extraction."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


def region_capacity(points: int, size: int | None, groups: int) -> int:
    """Each group has at most one region more than its share of the points."""
    return groups + (points // size if size else 0)


@partial(jax.jit, static_argnames=("size", "groups"))
def extract_regions(
    xyz: Float[Array, "n 3"], group: Int[Array, " n"], valid: Bool[Array, " n"], *, size: int | None, groups: int
) -> Int[Array, " n"]:
    """Numbers each point's region, in O(n) memory. Padding gets `region_capacity`.

    A group of c points gets max(1, ⌊c / size⌋) centres by farthest point sampling from its first point, or just
    one if `size` is None. Each point joins the nearest centre of its own group; ties go to the earlier one.
    """
    capacity = region_capacity(len(xyz), size, groups)
    group, axes = jnp.where(valid, group, groups), jnp.where(valid, jax.lax.stop_gradient(xyz).T, 0)
    members = (group == jnp.arange(groups)[:, None]).sum(axis=1)
    ends = jnp.cumsum(jnp.maximum(members // size if size else 0, members > 0))

    def add_centre(region: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        gaps, regions = state
        own = group == (ends <= region).sum()
        centre = jnp.argmax(jnp.where(own, gaps, -1))
        to_centre = sum(jnp.square(axis - axis[centre]) for axis in axes)
        nearer = own & (to_centre < gaps)
        return jnp.where(nearer, to_centre, gaps), jnp.where(nearer, region, regions).astype(jnp.int32)

    start = jnp.full(len(xyz), jnp.inf, xyz.dtype), jnp.full(len(xyz), capacity, jnp.int32)
    return jax.lax.fori_loop(0, ends[-1], add_centre, start)[1]
