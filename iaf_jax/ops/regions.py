"""Splitting a cloud into regions: REFL-Net's semantic-spatial region extraction."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from iaf_jax.ops.checks import check, check_counts
from iaf_jax.ops.packet_sampling import sample_groups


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
    check(xyz=(xyz, "float n 3"), group=(group, "int n"), valid=(valid, "bool n"))
    check_counts(size=size, groups=groups)
    group = jnp.where(valid, group.astype(jnp.int32), groups)
    members = (group == jnp.arange(groups)[:, None]).sum(axis=1)
    counts = jnp.maximum(members // size if size else 0, members > 0).astype(jnp.int32)
    return sample_groups(jax.lax.stop_gradient(xyz), group, counts, capacity=region_capacity(len(xyz), size, groups))[1]
