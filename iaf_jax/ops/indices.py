"""Choosing rows and fetching them."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from iaf_jax.ops.arrays import AnyArray
from iaf_jax.ops.checks import check, check_counts
from iaf_jax.ops.cpu.choice import on_cpu_use


class Indices(NamedTuple):
    """Chosen rows, in a fixed number of slots."""

    index: Int[AnyArray, "*slots"]  # Always in range, so gathering is safe. Empty slots hold 0.
    valid: Bool[AnyArray, "*slots"]  # False for slots that a small cloud cannot fill.


def gather(rows: Shaped[AnyArray, "n *rest"], index: Int[AnyArray, "*slots"]) -> Shaped[AnyArray, "..."]:
    """`rows[index]`, for indices known to be in range."""
    if isinstance(rows, np.ndarray) and isinstance(index, np.ndarray):
        return rows.take(index, axis=0)
    return jnp.asarray(rows).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


@partial(jax.jit, static_argnames="k")
def top_k(scores: Float[Array, " n"], valid: Bool[Array, " n"], *, k: int) -> Indices:
    """The `k` valid rows with the largest scores, largest first. Ties go to the lower index."""
    check(scores=(scores, "float n"), valid=(valid, "bool n"))
    check_counts(k=k)
    lowest = jnp.finfo(scores.dtype).min  # Even a score of -inf must outrank padding.
    ranked = jnp.where(valid, jnp.fmax(scores, lowest), -jnp.inf)
    ranked = jnp.pad(ranked, (0, max(0, k - len(scores))), constant_values=-jnp.inf)
    filled = jnp.arange(k) < valid.sum()
    return Indices(jnp.where(filled, _largest(jax.lax.stop_gradient(ranked), k=k), 0), filled)


@on_cpu_use("ranking.largest")
def _largest(scores: Float[Array, " n"], *, k: int) -> Int[Array, " k"]:
    return jax.lax.top_k(scores, k)[1]
