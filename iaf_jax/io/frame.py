"""From a file's coordinates to metres with z up."""

import numpy as np
from jaxtyping import Float, Float64

from iaf_jax.errors import UserError
from iaf_jax.io.cloud import Cloud

METRES_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001, "km": 1000.0, "in": 0.0254, "ft": 0.3048, "us-ft": 1200 / 3937}
_FARTHEST = 1e12
# Turns, never mirrors: for each new axis, the old axis and its sign.
UP_AXES = {"z": "+x+y+z", "y": "+x-z+y", "x": "+y+z+x", "-z": "+x-y-z", "-y": "+x+z-y", "-x": "+y-z-x"}


def turn_upright(vectors: Float[np.ndarray, "n 3"], up_axis: str) -> Float[np.ndarray, "n 3"]:
    if up_axis not in UP_AXES:
        raise UserError(f"The up axis `{up_axis}` is not one of {', '.join(UP_AXES)}.")
    if up_axis == "z":
        return vectors
    recipe = UP_AXES[up_axis]
    return vectors[:, ["xyz".index(axis) for axis in recipe[1::2]]] * [1 if sign == "+" else -1 for sign in recipe[::2]]


def unit_lengths(cloud: Cloud, unit: str | None) -> tuple[float, float]:
    """The metres in a unit, across and up."""
    return (METRES_PER_UNIT[unit], METRES_PER_UNIT[unit]) if unit else cloud.frame.metres or (1.0, 1.0)


def to_metres(cloud: Cloud, unit: str | None = None, up_axis: str = "z") -> Float64[np.ndarray, "n 3"]:
    """Uses `unit` if it is given, then what the file states, and otherwise takes the coordinates for metres."""
    if unit is not None and unit not in METRES_PER_UNIT:
        raise UserError(f"The unit `{unit}` is not one of {', '.join(METRES_PER_UNIT)}.")
    xyz, frame = cloud.xyz, cloud.frame
    if unit is None and _is_in_degrees(xyz, frame.angular, stated=frame.metres is not None):
        raise UserError(
            f"{cloud.name} is in degrees or Earth-centred, so its axes are not lengths with z up. Reproject it to a "
            "projected CRS such as UTM (with PDAL, las2las or QGIS), or pass --unit if they really are lengths."
        )
    across, up = unit_lengths(cloud, unit)
    if (absurd := np.abs(xyz) > _FARTHEST).any():  # A no-data value, such as the lowest float.
        xyz = np.where(absurd, np.nan, xyz)
    xyz = turn_upright(xyz, up_axis)
    return xyz if across == up == 1 else xyz * [across, across, up]


def from_metres(
    xyz: Float[np.ndarray, "n 3"], cloud: Cloud, unit: str | None, up_axis: str
) -> Float[np.ndarray, "n 3"]:
    """Undoes `to_metres`."""
    across, up = unit_lengths(cloud, unit)
    return (xyz / [across, across, up]) @ turn_upright(np.eye(3), up_axis).T


def _is_in_degrees(xyz: Float[np.ndarray, "n 3"], angular: bool, stated: bool) -> bool:
    if angular or stated:
        return angular
    sample = xyz[:: len(xyz) // 100_000 + 1]
    sample = sample[np.isfinite(sample).all(axis=1)]
    if len(sample) < 10:
        return False
    # Heights in metres over positions in degrees make a needle, hundreds of times taller than it is wide.
    low, high = np.quantile(sample, [0.1, 0.9], axis=0)  # No stray decides it.
    extent, farthest = high - low, np.maximum(-low, high)[:2]
    return bool(0 < 300 * extent[:2].max() < extent[2] and farthest.max() <= 360 and farthest.min() <= 90)
