"""Settling ASPRS classes by each point's height above the ground, which is finer than the network's voxels."""

import numpy as np

from iaf_jax.data.classes import Classes
from iaf_jax.data.ground_surface import heights_above_ground
from iaf_jax.data.scene import Scene
from iaf_jax.errors import UserError
from iaf_jax.host.compiling import kernel
from iaf_jax.inference.sheets import mistaken
from iaf_jax.inference.voting import Poll
from iaf_jax.io.conventions import VEGETATION, VEGETATION_BORDERS, Asprs

# In metres above the ground. The surface's own doubt lowers these two limits, and raises the ground's.
_TURF = 0.25  # A plant below this is ground.
_FOOT = 0.15  # So is a wall or a car below this.


def layered(poll: Poll, scene: Scene, classes: Classes) -> Poll:
    """Moves each point's odds to the classes that its height allows, and adds the heights."""
    if not {Asprs.GROUND, *VEGETATION} <= set(classes.codes):
        raise UserError("`eval.by_height` needs a model with the ASPRS classes 2, 3, 4 and 5.")
    columns = tuple(classes.codes.index(code) for code in (Asprs.GROUND, *VEGETATION))
    xyz, is_ground = scene.points["xyz"], (poll.numbers == columns[0]) & (poll.probability > 0)
    if Asprs.BUILDING in classes.codes:
        pair = [columns[0], classes.codes.index(Asprs.BUILDING)]
        rows = np.flatnonzero(mistaken(xyz, is_ground, poll.numbers == pair[1], scene.origin))[:, None]
        poll.odds[rows, pair], is_ground[rows] = poll.odds[rows, pair[::-1]], ~is_ground[rows]
    heights = heights_above_ground(xyz, is_ground, scene.origin)
    standing = np.flatnonzero(np.isin(classes.codes, (Asprs.UNCLASSIFIED, Asprs.BUILDING)))
    _move_odds(poll.odds, *heights, columns, standing, VEGETATION_BORDERS)
    return Poll.of(poll.odds)._replace(heights=heights.above)


@kernel
def _move_odds(
    odds: np.ndarray, above: np.ndarray, doubt: np.ndarray, columns: tuple, standing: np.ndarray, borders: tuple
) -> None:
    ground, low, medium, high = columns
    for row, height in enumerate(above):
        if np.isnan(height):
            continue
        if height < _TURF:  # The network agrees that it is low, so the surface's doubt does not count.
            odds[row, ground], odds[row, low] = odds[row, ground] + odds[row, low], 0
        plants = odds[row, low] + odds[row, medium] + odds[row, high]
        odds[row, low] = odds[row, medium] = odds[row, high] = 0
        layer = low if height < borders[0] else medium if height < borders[1] else high
        odds[row, ground if height < _TURF - doubt[row] else layer] += plants
        if height < _FOOT - doubt[row]:
            for column in standing:
                odds[row, ground], odds[row, column] = odds[row, ground] + odds[row, column], 0
        elif height > _TURF + 2 * doubt[row]:  # It shares a voxel with the ground, and no more.
            best = layer
            for column in standing:
                best = column if odds[row, column] > odds[row, best] else best
            odds[row, best], odds[row, ground] = odds[row, best] + odds[row, ground], 0
