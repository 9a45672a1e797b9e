"""MinkUNet's keys, whose defaults are MinkUNet34C, and its recipes."""

from functools import partial
from math import pi
from typing import Literal

from msgspec.structs import replace

from iaf_jax.models.recipes import SMALL_CROPPING, WHOLE_ROOM, papers_second_stage, small_recipe
from iaf_jax.settings.fields import Count, Natural, Positive, Rate
from iaf_jax.settings.networks import NetworkOptions
from iaf_jax.settings.registry import Recipe
from iaf_jax.settings.schema import Augment, Cropping, Eval, Optimizer, Settings, Train


class MinkUNetOptions(NetworkOptions, frozen=True):
    kind: str = "minkunet"
    voxel: Positive = 0.05
    widths: tuple[Count, ...] = (32, 64, 128, 256, 256, 128, 96, 96)  # The stages down, then the stages up.
    blocks: tuple[Natural, ...] = (2, 3, 4, 6, 2, 2, 2, 2)
    stem_width: Count = 32
    stem_kernel: Literal[3, 5] = 5
    momentum: Rate = 0.98  # BatchNorm's.

    def __post_init__(self) -> None:
        if not self.widths or len(self.widths) % 2 or len(self.blocks) != len(self.widths):
            raise ValueError("`widths` and `blocks` need one entry for each stage down, and as many for the stages up")


def _paper(dataset: str, name: str) -> Settings:
    scannet = dataset == "scannet"
    model = MinkUNetOptions(voxel=0.02 if scannet else 0.05)
    if name != "minkunet34c":
        model = replace(model, blocks=(2,) * 8)
    if name == "minkunet18_wide":
        model = replace(model, widths=(32, 64, 128, 256, 256, 256, 256, 256))
    crop = Cropping(size=WHOLE_ROOM, voxel=model.voxel, points=250_000, keep="nearest")
    augment = Augment(flip=True, scale=0.1, point_drop=0.2, color_jitter=0, auto_contrast=0.2)
    if scannet:
        elastic = ((0.2, 0.4), (0.8, 1.6))
        augment = replace(augment, tilt=pi / 64, elastic=elastic, color_shift=0.1, color_noise=0.05)
    else:
        crop = replace(crop, size=8.0, extras=("xyz",), origin="floor")
        augment = replace(augment, tilt=pi / 32, color_shift=0.05, color_noise=0.005)
    return Settings(
        model=model,
        crop=crop,
        augment=augment,
        optimizer=Optimizer(kind="sgd", rate=0.1, schedule="poly", weight_decay=1e-4),
        train=Train(steps=120_000, batch_size=9) if scannet else Train(steps=60_000, batch_size=6),
        eval=Eval(protocol="paper", paper="whole", votes=1),
    )


def _small(_: str, name: str) -> Settings:
    widths = (24, 40, 64, 64, 64, 64) if name == "minkunet18_wide" else (24, 40, 64, 48, 32, 24)
    blocks = (1, 2, 3, 1, 1, 0) if name == "minkunet34c" else (1, 1, 1, 1, 1, 0)
    model = MinkUNetOptions(voxel=0.07, widths=widths, blocks=blocks, stem_width=16, stem_kernel=3, momentum=0.9)
    return small_recipe(model, replace(SMALL_CROPPING, extras=("one", "height")), "whole")


def second_stage(settings: Settings) -> Settings:
    """REFL-Net's, whose paper gives this backbone its own batch size and augmentation."""
    staged, augment = papers_second_stage(settings), settings.augment
    if not (settings.train.steps and staged.joint):
        return staged
    noise, batch_size = (0.0, 10) if augment.elastic else (0.005, settings.train.batch_size)
    augment = replace(augment, scale=0.2, channel_drop=0.2, noise=noise, tilt=0.0, elastic=(), point_drop=0.0)
    train = replace(staged.train, batch_size=batch_size)
    return replace(staged, train=train, joint=replace(staged.joint, augment=augment))


RECIPES: dict[str, Recipe] = {
    name + size: partial(recipe, name=name)
    for name in ("minkunet18", "minkunet18_wide", "minkunet34c")
    for size, recipe in (("", _paper), ("_small", _small))
}
