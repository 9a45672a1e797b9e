"""The lean network's keys and recipes. docs/performance.md has the experiments behind them."""

from functools import partial
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from iaf_jax.settings.fields import Count, Natural, NonNegative, Positive, Rate
from iaf_jax.settings.networks import NetworkOptions, check_levels
from iaf_jax.settings.registry import Recipe
from iaf_jax.settings.schema import Augment, Cropping, Eval, Ipbm, Optimizer, Settings, Train


class LeanOptions(NetworkOptions, frozen=True):
    kind: str = "lean"
    voxel: Positive = 0.04  # The first level's grid, doubling at each level.
    widths: tuple[Count, ...] = (64, 128, 256, 384, 512)
    blocks: tuple[Natural, ...] = (2, 4, 4, 8, 4)
    neighbors: tuple[Annotated[int, Meta(ge=2, le=27)], ...] = (16, 18, 18, 18, 18)
    flatness: bool = False  # Each level also reads the logarithms of its neighbourhoods' spreads.
    drop_path: Rate = 0.0  # The chance that a training crop skips a block.
    focalisation: bool = False  # This and the rest are IAF-Net's.
    reach: Positive | None = None  # Of attention to the mined points, in metres. None: the paper's own block.
    mu: tuple[NonNegative, NonNegative, NonNegative] = (0.0, 0.0, 1.0)
    tau: Annotated[float, Meta(ge=1)] = 64.0
    random_fraction: Rate = 0.2
    aux_weights: tuple[NonNegative, ...] = ()  # From the finest level up. Levels left out have no loss of their own.
    dropout: Rate = 0.0

    def __post_init__(self) -> None:
        check_levels(self.widths, blocks=self.blocks, neighbors=self.neighbors)
        if len(self.aux_weights) > len(self.widths):
            raise ValueError(f"`aux_weights` has more entries than the {len(self.widths)} widths")


def _recipe(dataset: str, small: bool, with_iaf: bool) -> Settings:
    settings = _for_a_cpu() if small else _for_a_gpu(dataset == "scannet")
    model = settings.model
    if with_iaf:
        stages = (0.0, *[0.2] * (len(model.widths) - 1))
        model = replace(model, focalisation=True, reach=1.1, aux_weights=stages, tau=16 if small else 32)
    return replace(settings, model=model)


def _for_a_cpu() -> Settings:
    model = LeanOptions(voxel=0.05, widths=(32, 48, 80, 96, 96), blocks=(1, 2, 2, 2, 2), neighbors=(11, 13, 13, 13, 13))
    crop = Cropping(size=5.0, voxel=model.voxel, spacings=1.5, points=8192, keep="nearest", origin="floor")
    sites = Augment(mix=0.6, storeys=0.3, slope=0.6, density=0.5, strays=0.2)
    return Settings(
        model=replace(model, flatness=True),
        crop=replace(crop, scenes="by_size", buckets=1, align=True, colors="chroma", rare=0.25),
        augment=replace(sites, askew=0.1, repaint=0.7, flip=True, scale=0.1, color_jitter=0.2, channel_drop=0.1),
        optimizer=Optimizer(kind="muon", rate=0.007, schedule="poly", warmup=0.05, weight_decay=0.1),
        train=Train(
            batch_size=2,
            minutes=10,
            checkpoint_every=500,
            validations=1,
            curve_points=8,
            label_smoothing=0.1,
            class_balance=0.5,
            unbiased=True,
            dice=1,
        ),
        eval=Eval(paper="whole", window=8.0, augmentations=2),
    )


def _for_a_gpu(scannet: bool) -> Settings:
    """The CPU recipe at DeLA's scale of points and steps, with the stronger augmentation that long runs need."""
    small, voxel, points = _for_a_cpu(), 0.02 if scannet else 0.04, 80_000 if scannet else 30_000
    augment = replace(small.augment, scale=0.2, auto_contrast=0.2, channel_drop=0.2)
    return replace(
        small,
        model=LeanOptions(voxel=voxel, flatness=True, drop_path=0.1),
        crop=replace(small.crop, size=8.0, voxel=voxel, points=points, buckets=2),
        augment=replace(augment, elastic=((0.2, 0.4), (0.8, 1.6))) if scannet else augment,
        optimizer=replace(small.optimizer, rate=0.002),
        train=replace(
            small.train,
            batch_size=8,
            minutes=None,
            steps=90_000 if scannet else 60_000,
            checkpoint_every=1000,
            validations=10,
            curve_points=0,
        ),
    )


def _for_the_air(_: str) -> Settings:
    """Its lengths are those of airborne surveys, whatever their density."""
    small = _for_a_cpu()
    model = LeanOptions(
        voxel=0.5, widths=(32, 64, 64, 96, 128), blocks=(1, 2, 2, 2, 4), neighbors=small.model.neighbors
    )
    return replace(
        small,
        model=model,
        crop=Cropping(size=88.0, voxel=model.voxel, spacings=1.5, keep="nearest", extras=("relief",), scenes="by_size"),
        augment=Augment(flip=True, scale=0.1, color_jitter=0.2, channel_drop=0.25),
        optimizer=replace(
            small.optimizer, schedule="cosine", rate=0.003, momentum=0.95, warmup=0.02, weight_decay=0.05, clip_norm=3.0
        ),
        train=replace(small.train, batch_size=1, label_smoothing=0.02, class_balance=0.3, dice=0),
        eval=Eval(paper="whole", window=128.0, margin=0.04, ipbm=Ipbm(enabled=False)),
    )


RECIPES: dict[str, Recipe] = {
    name + size: partial(_recipe, small=bool(size), with_iaf=name == "lean_iaf")
    for name in ("lean", "lean_iaf")
    for size in ("", "_small")
} | {"lean_aerial": _for_the_air}
