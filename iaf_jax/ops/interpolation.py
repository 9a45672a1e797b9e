"""Carrying values from a coarse cloud to a fine one."""

from typing import NamedTuple

from jaxtyping import Bool, Float, Int

from iaf_jax.ops.arrays import AnyArray, namespace
from iaf_jax.ops.checks import check
from iaf_jax.ops.indices import gather
from iaf_jax.ops.knn import knn, offsets_by_axis


class Interpolation(NamedTuple):
    index: Int[AnyArray, "*fine k"]
    weight: Float[AnyArray, "*fine k"]  # Sums to 1, or is all zero for padding rows.


def three_nearest(
    coarse: Float[AnyArray, "m 3"],
    coarse_valid: Bool[AnyArray, " m"],
    fine: Float[AnyArray, "n 3"],
    fine_valid: Bool[AnyArray, " n"],
    *,
    squared: bool = True,
) -> Interpolation:
    """Weights each fine point's three nearest coarse points by their inverse distance, squared or plain."""
    xp = namespace(coarse)
    index, found = near = knn(coarse, coarse_valid, k=3, queries=fine, query_valid=fine_valid)
    gaps = sum(map(xp.square, offsets_by_axis(coarse, fine, near)))
    weight = xp.where(found, 1 / (xp.maximum(gaps, 1e-10) if squared else xp.sqrt(gaps) + 1e-8), 0)
    return Interpolation(index, weight / xp.where(found[:, :1], weight[:, :1] + weight[:, 1:2] + weight[:, 2:], 1))


def interpolate(values: Float[AnyArray, "m c"], link: Interpolation) -> Float[AnyArray, "n c"]:
    """The weighted mean of coarse values at each fine point."""
    axes = " ".join([*(f"n{axis}" for axis in range(link.index.ndim - 1)), "k"])
    check(values=(values, "float m c"), index=(link.index, f"int {axes}"), weight=(link.weight, f"float {axes}"))
    xp = namespace(values)
    # Slot by slot, XLA makes this one loop with no [n, k, c] array.
    slots = zip(xp.moveaxis(link.index, -1, 0), xp.moveaxis(link.weight, -1, 0)[..., None], strict=True)
    return sum(xp.where(weight > 0, gather(values, index), 0) * weight for index, weight in slots)
