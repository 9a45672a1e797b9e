"""How far each point stands above its surroundings, at several scales. It tells a crop what lies beyond its edge."""

import numpy as np
from jaxtyping import Float, Float32

from iaf_jax.data.scene import Scene
from iaf_jax.host.compiling import kernel

# The side of a cell in metres, and those of the windows in cells. The ground under a window is the highest level
# that it can be pushed up to from below, which is a morphological opening.
_FINE, _FINE_WINDOWS = 1.0, (1, 5, 13)
_COARSE, _COARSE_WINDOWS = 4.0, (9, 21, 49)
REACH = 128.0  # Points further from a crop have no say.
WIDTH = len(_FINE_WINDOWS) + len(_COARSE_WINDOWS) + 1


def relief(scene: Scene, xyz: Float[np.ndarray, "n 3"], scale: float) -> Float32[np.ndarray, "n width"]:
    """For some of the scene's points: the height over each opening, and the depth under the highest point nearby."""
    corners, columns = np.array([xyz[:, :2].min(axis=0), xyz[:, :2].max(axis=0)]), []
    for cell, windows in ((_FINE * scale, _FINE_WINDOWS), (_COARSE * scale, _COARSE_WINDOWS)):
        margin = min(cell * windows[-1], REACH * scale)
        # The cells lie on the map's own grid, so that a tile has the same ones alone as in a larger scan.
        start = np.floor((corners[0] - margin + scene.origin[:2]) / cell) * cell - scene.origin[:2] - cell / 997
        shape = ((corners[1] + margin - start) / cell).astype(int) + 1
        rows = scene.index.near(corners.mean(axis=0), np.ptp(corners, axis=0).max() / 2 + margin + cell)
        lows, highs = _extremes(scene.points["xyz"], rows, start, cell, shape)
        own = np.ravel_multi_index(tuple(((xyz[:, axis] - start[axis]) / cell).astype(int) for axis in (0, 1)), shape)
        columns += [xyz[:, 2] - _opening(lows, window).take(own) for window in windows]
        columns += [highs.take(own) - xyz[:, 2]] * (windows is _FINE_WINDOWS)
    return np.log1p(np.array(columns, np.float32).clip(0, 100 * scale).T * np.float32(4 / scale)) / 4 - 0.4


@kernel
def _extremes(xyz: np.ndarray, rows: np.ndarray, start: np.ndarray, cell: float, shape: np.ndarray) -> tuple:
    lows, highs = np.full((shape[0], shape[1]), np.inf, np.float32), np.full((shape[0], shape[1]), -np.inf, np.float32)
    for row in rows:
        x, y, z = (xyz[row, 0] - start[0]) / cell, (xyz[row, 1] - start[1]) / cell, np.float32(xyz[row, 2])
        if 0 <= x < shape[0] and 0 <= y < shape[1]:
            lows[int(x), int(y)], highs[int(x), int(y)] = min(lows[int(x), int(y)], z), max(highs[int(x), int(y)], z)
    return lows, highs


def _opening(lows: Float32[np.ndarray, "x y"], window: int) -> Float32[np.ndarray, "x y"]:
    """Empty cells neither hold a window down nor are its middle."""
    floors = np.where(np.isfinite(lows), _least_around(lows, window), -np.inf)
    return -_least_around(-floors, window)


def _least_around(grid: Float32[np.ndarray, "x y"], window: int) -> Float32[np.ndarray, "x y"]:
    """The width covered doubles with each pass."""
    grid = np.pad(grid, window // 2, constant_values=np.inf)
    for _ in range(2):
        covered = 1
        while step := min(covered, window - covered):
            grid, covered = np.minimum(grid[:-step], grid[step:]), covered + step
        grid = grid.T
    return grid
