"""KPConv's keys, whose defaults are the authors' model, and its recipes."""

from functools import partial
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from iaf_jax.models.recipes import SMALL_CROPPING, small_recipe
from iaf_jax.settings.fields import Count, Natural, Positive, Rate
from iaf_jax.settings.networks import NetworkOptions, check_levels
from iaf_jax.settings.registry import Recipe
from iaf_jax.settings.schema import Augment, Cropping, Data, Eval, Optimizer, Settings, Train


class KPConvOptions(NetworkOptions, frozen=True):
    kind: str = "kpconv"
    voxel: Positive = 0.03  # The first level's grid, doubling at each level.
    widths: tuple[Count, ...] = (128, 256, 512, 1024, 2048)
    blocks: tuple[Count, ...] = (1, 2, 2, 2, 2)  # Besides each level's strided block.
    neighbors: tuple[Count, ...] = (28, 28, 32, 32, 32)  # The nearest few within the radius are read.
    deformable_levels: Natural = 0  # The coarsest few.
    kernel_points: Annotated[int, Meta(ge=2)] = 15
    momentum: Rate = 0.98  # BatchNorm's.

    def __post_init__(self) -> None:
        check_levels(self.widths, blocks=self.blocks, neighbors=self.neighbors)
        if min(self.widths) < 4:
            raise ValueError("`widths` must be at least 4, as a block's convolution has a quarter of the width")


def _paper(dataset: str, deformable: bool) -> Settings:
    model = KPConvOptions()
    if deformable:
        model = replace(model, deformable_levels=2, neighbors=(28, 28, 32, 128, 96))
    sgd = Optimizer(kind="sgd", rate=0.01, momentum=0.98, weight_decay=1e-3, clip=100, rate_scales=(("shift", 0.1),))
    return Settings(
        model=model,
        data=Data(merge_rooms=dataset != "scannet"),
        crop=Cropping(
            shape="sphere",
            size=2.4,
            voxel=0.03,
            points=40_000,
            keep="nearest",
            extras=("one", "height"),
            scenes="by_size",
        ),
        augment=Augment(flip=True, scale=0.1, stretch=True, noise=0.001, color_jitter=0, channel_drop=0.2),
        optimizer=replace(sgd, schedule="smooth", decay=0.1, decay_every=0.3),
        train=Train(steps=250_000, batch_size=6),  # 500 epochs of 500 steps, with a tenfold drop per 150.
        eval=Eval(protocol="paper", paper="spheres", votes=1),
    )


def _small(_: str, deformable: bool) -> Settings:
    model = KPConvOptions(
        voxel=0.07, widths=(48, 96, 160, 256), blocks=(1, 1, 1, 1), neighbors=(12, 16, 16, 16), momentum=0.9
    )
    if deformable:
        model = replace(model, deformable_levels=1, neighbors=(12, 16, 16, 40))
    crop = replace(SMALL_CROPPING, extras=("one", "height"))
    return small_recipe(model, crop, "spheres", (("shift", 0.1),) * deformable)


RECIPES: dict[str, Recipe] = {
    name + size: partial(recipe, deformable=name != "kpconv")
    for name in ("kpconv", "kpconv_deformable")
    for size, recipe in (("", _paper), ("_small", _small))
}
