"""Levels made by farthest point sampling."""

from jaxtyping import Bool, Float, Int

from iaf_jax.ops import fps, gather
from iaf_jax.ops.arrays import AnyArray, namespace

STRIDE = 4


def fps_capacities(points: int, levels: int) -> tuple[int, ...]:
    return tuple(max(1, points // STRIDE**level) for level in range(levels))


def fps_overflow(valid: Bool[AnyArray, " points"], capacities: tuple[int, ...]) -> Bool[AnyArray, ""]:
    most = min((capacity + 1) * STRIDE**level - 1 for level, capacity in enumerate(capacities))
    return namespace(valid).asarray(valid.sum() > most)


def fps_pyramid(
    xyz: Float[AnyArray, "points 3"], valid: Bool[AnyArray, " points"], capacities: tuple[int, ...]
) -> list[tuple[Float[AnyArray, "_ 3"], Bool[AnyArray, " _"], Int[AnyArray, " _"]]]:
    """Positions, validity and input rows of each level, which keeps a quarter of the valid points before it.

    Sampling a sample again returns its first rows, so one pass serves all the levels.
    """
    xp = namespace(xyz)
    picked, count = fps(xyz, valid, count=capacities[1]).index, valid.sum()
    levels = [(valid, xp.arange(len(xyz), dtype=xp.int32))]
    for capacity in capacities[1:]:
        count = xp.maximum(count // STRIDE, xp.minimum(count, 1))
        levels.append((xp.arange(capacity) < count, picked[:capacity]))
    return [(xp.where(kept[:, None], gather(xyz, source), 0), kept, source) for kept, source in levels]
