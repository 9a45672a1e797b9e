"""Farthest point sampling."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from iaf_jax.host import kdtree
from iaf_jax.ops.arrays import AnyArray
from iaf_jax.ops.checks import check, check_counts
from iaf_jax.ops.indices import Indices
from iaf_jax.ops.packet_sampling import sample_groups


def fps(points: Float[AnyArray, "n 3"], valid: Bool[AnyArray, " n"], *, count: int) -> Indices:
    """Picks `count` distinct valid points, each the farthest from those before it.

    It starts at the first valid point, and ties go to the lower index. Every prefix is a sample too.
    """
    check(points=(points, "float n 3"), valid=(valid, "bool n"))
    check_counts(count=count)
    if not isinstance(points, np.ndarray):
        return _fps_on_device(points, valid, count)
    rows, index = np.flatnonzero(valid), np.zeros(count, np.int32)
    if len(rows):
        index[: len(rows)] = rows[kdtree.farthest(kdtree.build(points[rows]), min(count, len(rows)))]
    return Indices(index, np.arange(count) < len(rows))


@partial(jax.jit, static_argnames="count")
def _fps_on_device(points: Float[Array, "n 3"], valid: Bool[Array, " n"], count: int) -> Indices:
    found = jnp.minimum(valid.sum(), count)
    picks, _ = sample_groups(jax.lax.stop_gradient(points), jnp.where(valid, 0, 1), found[None], capacity=count)
    return Indices(picks, jnp.arange(count) < found)
