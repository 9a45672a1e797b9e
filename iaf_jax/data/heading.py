"""The direction in which a crop's walls run. Turned to it, they lie along the voxel grid however the scan was taken."""

import numpy as np
from jaxtyping import Float

from iaf_jax.kdtree import kernel

_SAMPLE = 1500
_BINS = 1024  # Places further apart share a bin, so that a stray point costs nothing.
_COARSE, _FINE = np.radians(np.arange(0, 90, 3)), np.radians(np.linspace(-2, 2, 9))


def heading(xyz: Float[np.ndarray, "n 3"], voxel: float) -> float:
    """The angle from the x axis, up to a quarter turn, along and across which the most points line up."""
    sample = xyz[:: len(xyz) // _SAMPLE + 1]
    x, y = (np.ascontiguousarray(sample[:, axis] / voxel) for axis in range(2))
    angles = _COARSE[_pairs_in_line(x / 2, y / 2, _COARSE).argmax()] + _FINE
    return float(angles[_pairs_in_line(x, y, angles).argmax()])


@kernel
def _pairs_in_line(x: np.ndarray, y: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """For each angle, the pairs of points within about one unit of the same line."""
    pairs = np.empty(len(angles))
    for number, angle in enumerate(angles):
        cos, sin, counts = 2 * np.cos(angle), 2 * np.sin(angle), np.zeros((2, _BINS), np.int32)
        for row in range(len(x)):
            counts[0, int(np.floor(cos * x[row] + sin * y[row])) & (_BINS - 1)] += 1
            counts[1, int(np.floor(cos * y[row] - sin * x[row])) & (_BINS - 1)] += 1
        # Overlapping bins, so that a wall on the edge of one counts as much.
        pairs[number] = ((counts[:, 1:] + counts[:, :-1]) ** 2).sum()
    return pairs
