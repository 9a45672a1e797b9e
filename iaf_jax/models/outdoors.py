"""Stretching any model's recipe, which is made for rooms, to a benchmark of outdoor lidar."""

from math import ceil
from typing import NamedTuple

from ml_collections import ConfigDict

from iaf_jax.data.scale import resolution
from iaf_jax.settings.configs import base_config, from_plain

# These prepare a model for other sites and scanners. A benchmark is tested on scans like its training scans.
_UNWANTED = ("storeys", "slope", "density", "strays", "tilt")


class View(NamedTuple):
    """What a network sees at once, in metres. All but `detail` are for those that read columns of voxels."""

    detail: float  # The spacing of its points. Every length of the recipe grows to match.
    width: float  # Of a training crop, at most.
    window: float  # Of the squares in which a scan is labelled.
    points: int | None = None  # In a training crop, at most. None: as in the recipe.


def outdoor_config(model: str, *, full: View, small: View) -> ConfigDict:
    """A recipe counts as small if it is limited by minutes, as those for a laptop are."""
    config = base_config(model)
    crop, view = config.crop, full if config.train.steps else small
    scale = max(1, round(4 * view.detail / resolution(from_plain(config.to_dict()).crop))) / 4
    config.data.scale = scale
    crop.scenes, crop.align = "by_size", False
    if crop.voxel and crop.shape == "column" and crop.origin != "corner":
        crop.size, config.eval.window = float(ceil(view.width / scale)), float(ceil(view.window / scale))
        crop.points, crop.origin = view.points or crop.points, "mean"
        if {"height", "xyz"} & set(crop.extras):  # Outdoors there is no one floor to measure from.
            crop.extras = ("one", "elevation")
    for stage in filter(None, (config, config.joint)):
        stage.augment.update(dict.fromkeys(_UNWANTED, 0.0))
    config.train.class_balance = config.train.class_balance or 0.5  # Poles and people are under 1% of the points.
    config.train.validations = min(config.train.validations, 4)
    config.eval.protocol = "coverage"
    config.eval.augmentations = 1
    config.eval.ipbm.enabled = False  # It would search among hundreds of millions of points.
    config.eval.checkpoint = "latest"  # Papers report on these scans, so they must not choose the checkpoint.
    return config
