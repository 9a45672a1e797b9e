"""The direction in which a crop's walls run."""

import numpy as np
from jaxtyping import Float

from iaf_jax.host.compiling import kernel

_SAMPLE = 2048
_ROUGH = np.radians(np.arange(-44, 46, 2.0))
_FINE = np.radians(np.arange(-1.5, 1.6, 0.25))
_STANDS_OUT = 2.5  # Times the sharpness of the usual direction.


def wall_heading(xyz: Float[np.ndarray, "n 3"], detail: float) -> float | None:
    """The angle from x to one of the walls, or None if no direction stands out. `detail` is the finest length to heed.

    Seen from above, the points of a wall pile up on one line. It is the direction along which they pile most sharply.
    """
    plan = xyz[:: len(xyz) // _SAMPLE + 1, :2] / detail
    plan = np.ascontiguousarray(plan - np.median(plan, axis=0), np.float32)
    rough = _sharpness(plan / 2, _ROUGH)
    if rough.max() <= _STANDS_OUT * np.median(rough):
        return None
    headings = _ROUGH[rough.argmax()] + _FINE
    return float(headings[_sharpness(plan, headings).argmax()])


@kernel
def _sharpness(plan: np.ndarray, headings: np.ndarray) -> np.ndarray:
    """The squared steps of the histograms along and across each heading. They wrap, so strays cost no memory."""
    size, scores = 512, np.zeros(len(headings))
    for number, heading in enumerate(headings):
        for cos, sin in ((np.cos(heading), np.sin(heading)), (-np.sin(heading), np.cos(heading))):
            counts = np.zeros(size)
            for row in range(len(plan)):
                place = plan[row, 0] * cos + plan[row, 1] * sin
                cell = int(np.floor(place))
                # Shared between two cells, so that it matters little where their edges fall.
                counts[cell & (size - 1)] += cell + 1 - place
                counts[(cell + 1) & (size - 1)] += place - cell
            for cell in range(size):
                scores[number] += (counts[cell] - counts[cell - 2]) ** 2
    return scores
