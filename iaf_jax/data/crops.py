"""Cutting the network's input out of a scene."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float32, Int64

from iaf_jax.data import augment as augmentation
from iaf_jax.data.scene import Scene
from iaf_jax.settings.schema import Augment, Crop

CHANNEL_WIDTHS = {"rgb": 3}


class Inputs(NamedTuple):
    xyz: Float32[np.ndarray, "n 3"]
    features: Float32[np.ndarray, "n channels"]


def draw(scene: Scene, center: Float[np.ndarray, " d"], crop: Crop, rng: np.random.Generator) -> Int64[np.ndarray, " n"]:
    """Up to `crop.points` random points of the column at `center`, which must hold one."""
    rows = scene.column(center, crop.size)
    return rng.choice(rows, crop.points if crop.replace else min(crop.points, len(rows)), replace=crop.replace)


def to_inputs(
    points: np.ndarray, crop: Crop, channels: tuple[str, ...], change: tuple[Augment, np.random.Generator] | None = None
) -> Inputs:
    """Centres records of a `Scene`, augments them if asked, and scales their channels to ±0.5."""
    xyz, features = points["xyz"], [np.zeros((len(points), 0))]
    origin = xyz.mean(axis=0)
    if crop.origin == "floor":
        origin[2] = np.quantile(xyz[:, 2], 0.01)  # Not the minimum, which one stray point would move.
    xyz = augmentation.move(xyz - origin, *change) if change else xyz - origin
    if "rgb" in channels:
        rgb = points["rgb"] / np.float32(255)
        features.append((augmentation.recolor(rgb, *change) if change else rgb) - 0.5)
    return Inputs(xyz.astype(np.float32), np.concatenate(features, axis=1, dtype=np.float32))
