"""Choosing where to paint next."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from iaf_jax.completion.dabs import RADIUS
from iaf_jax.completion.graph import nearest

PATCHES = 10
_AROUND = 32  # Nodes, about a dab's worth.
_REACH = 4 * RADIUS  # Within it, a dab settles even what lies in other segments.


def uncertainty(
    odds: Float[np.ndarray, "n classes"], votes: Float[np.ndarray, "n classes"], extents: Float[np.ndarray, " classes"]
) -> Float[np.ndarray, " n"]:
    """High where the two best classes are close, and the trees disagree. A small class counts for more, as in mIoU."""
    second, first = np.partition(odds, -2, axis=1)[:, -2:].T
    numbers = odds.argmax(axis=1)
    sizes = np.bincount(numbers, minlength=len(extents)) * extents
    return ((1 - first + second) * (1 - votes.max(axis=1))) ** 2 / np.sqrt(sizes[numbers])


def patch_centers(
    xyz: Float[np.ndarray, "n 3"],
    doubt: Float[np.ndarray, " n"],
    free: Bool[np.ndarray, " n"],
    segmentations: Sequence[Int[np.ndarray, " n"]],
) -> list[int]:
    """Each is the node whose segments hold the most doubt that the earlier ones would not settle."""
    near, doubt, free, centers = nearest(xyz, _AROUND), doubt * free, free.copy(), list[int]()
    roots = [np.sqrt(np.bincount(segments)) for segments in segmentations]
    while len(centers) < PATCHES and free.any():
        stakes = sum((np.bincount(each, doubt) / root)[each] for each, root in zip(segmentations, roots, strict=True))
        centers.append(center := int(np.where(free, stakes * doubt[near].mean(axis=1), -1).argmax()))
        distance = np.linalg.norm(xyz - xyz[center], axis=1)
        together = np.mean([each == each[center] for each in segmentations], axis=0)
        doubt = doubt * (1 - together) * -np.expm1(-((distance / _REACH) ** 2))
        free &= distance > 2 * RADIUS
    return centers


def numbered_patches(xyz: Float[np.ndarray, "n 3"], centers: Sequence[int]) -> UInt8[np.ndarray, " n"]:
    numbers = np.zeros(len(xyz), np.uint8)
    for number, center in enumerate(centers, 1):
        numbers[np.linalg.norm(xyz - xyz[center], axis=1) < RADIUS] = number
    return numbers
