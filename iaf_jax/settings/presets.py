"""Each model name's network, cropping, augmentation, optimiser and test protocol. docs/models.md has the sources."""

from math import pi

from msgspec.structs import replace

from iaf_jax.errors import UserError
from iaf_jax.settings.lean import lean_recipe
from iaf_jax.settings.networks import (
    BackboneOptions,
    IafNetOptions,
    KPConvOptions,
    LeanOptions,
    MinkUNetOptions,
    PointTransformerOptions,
    RegionOptions,
)
from iaf_jax.settings.schema import Augment, Cropping, Data, Eval, Joint, Optimizer, Settings, Train

BACKBONES = (
    "iaf_net",
    "lean",
    "lean_iaf",
    "minkunet18",
    "minkunet18_wide",
    "minkunet34c",
    "point_transformer",
    "kpconv",
    "kpconv_deformable",
)
MODEL_NAMES = tuple(
    f"{prefix}{name}{size}" for name in BACKBONES for prefix in ("", "refl_") for size in ("", "_small")
)

_WHOLE_ROOM = 1000.0  # A column wider than any room.


def preset(name: str, dataset: str = "s3dis") -> Settings:
    """The papers have one recipe for "s3dis" and one for "scannet"."""
    if name not in MODEL_NAMES:
        raise UserError(
            f"There is no model `{name}`. Choose from {', '.join(BACKBONES)}; refl_NAME adds the region module, "
            "and NAME_small, such as iaf_net_small, trains on a laptop."
        )
    backbone, small = name.removeprefix("refl_").removesuffix("_small"), name.endswith("_small")
    if backbone.startswith("lean"):
        settings = lean_recipe(small, dataset == "scannet", with_iaf=backbone == "lean_iaf")
    else:
        settings = _small(backbone) if small else _paper(backbone, dataset == "scannet")
    if name.startswith("refl_"):
        ours = small or backbone.startswith("lean")
        settings = _with_own_regions(settings, small) if ours else _with_regions(settings)
    return replace(settings, name=name)


def _paper(name: str, scannet: bool) -> Settings:
    if name == "iaf_net":
        return _iaf_net_on_scannet() if scannet else _iaf_net()
    if name == "point_transformer":
        return _point_transformer(scannet)
    return _kpconv(name, scannet) if name.startswith("kpconv") else _minkunet(name, scannet)


def _iaf_net() -> Settings:
    """200 epochs of 1000 steps, with the rate halved every 20. The schema's defaults are this recipe."""
    return Settings(name="", model=IafNetOptions(), train=Train(steps=200_000), eval=Eval(protocol="paper"))


def _iaf_net_on_scannet() -> Settings:
    return replace(
        _iaf_net(),
        data=Data(channels=()),
        crop=Cropping(size=1.5, replace="if_short", scenes="by_size", min_labelled=0.7, min_occupied=0.02),
        augment=Augment(rotate=False, color_jitter=0),
        optimizer=Optimizer(kind="sgd", decay=0.1, decay_every=0.25, weight_decay=1e-4),
        train=Train(steps=550_000),  # 200 passes over 1201 scans, reckoned at 150,000 points each.
        eval=Eval(protocol="paper", paper="blocks", stride=0.75, accuracy_voxel=0.0484),
    )


def _minkunet(name: str, scannet: bool) -> Settings:
    model = MinkUNetOptions(voxel=0.02 if scannet else 0.05)
    if name != "minkunet34c":
        model = replace(model, blocks=(2,) * 8)
    if name == "minkunet18_wide":
        model = replace(model, widths=(32, 64, 128, 256, 256, 256, 256, 256))
    crop = Cropping(size=_WHOLE_ROOM, voxel=model.voxel, points=250_000, keep="nearest")
    augment = Augment(flip=True, scale=0.1, point_drop=0.2, color_jitter=0, auto_contrast=0.2)
    if scannet:
        elastic = ((0.2, 0.4), (0.8, 1.6))
        augment = replace(augment, tilt=pi / 64, elastic=elastic, color_shift=0.1, color_noise=0.05)
    else:
        crop = replace(crop, size=8.0, extras=("xyz",), origin="floor")
        augment = replace(augment, tilt=pi / 32, color_shift=0.05, color_noise=0.005)
    return Settings(
        name="",
        model=model,
        crop=crop,
        augment=augment,
        optimizer=Optimizer(kind="sgd", rate=0.1, schedule="poly", weight_decay=1e-4),
        train=Train(steps=120_000, batch_size=9) if scannet else Train(steps=60_000, batch_size=6),
        eval=Eval(protocol="paper", paper="whole", votes=1),
    )


def _point_transformer(scannet: bool) -> Settings:
    colors = {"auto_contrast": 0.2, "color_shift": 0.05, "color_noise": 0.005, "hue": 0.5, "saturation": 0.2}
    return Settings(
        name="",
        model=PointTransformerOptions(),
        crop=Cropping(
            size=_WHOLE_ROOM, voxel=0.02 if scannet else 0.04, points=80_000, keep="nearest", origin="corner"
        ),
        augment=replace(Augment(rotate=False, scale=0.1, color_jitter=0), **colors),
        optimizer=Optimizer(kind="sgd", rate=0.5, schedule="milestones", decay=0.1, weight_decay=1e-4),
        train=Train(steps=38_250, batch_size=16),  # 100 epochs of 30 passes over 204 rooms.
        eval=Eval(protocol="paper", paper="passes", votes=1),
    )


def _kpconv(name: str, scannet: bool) -> Settings:
    model = KPConvOptions()
    if name == "kpconv_deformable":
        model = replace(model, deformable_levels=2, neighbors=(28, 28, 32, 128, 96))
    sgd = Optimizer(kind="sgd", rate=0.01, momentum=0.98, weight_decay=1e-3, clip=100, rate_scales=(("shift", 0.1),))
    return Settings(
        name="",
        model=model,
        data=Data(merge_rooms=not scannet),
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


def _with_regions(settings: Settings) -> Settings:
    """60,000 more steps, of which 3000 warm up."""
    assert settings.train.steps and not isinstance(settings.model, RegionOptions)
    steps, train, augment = settings.train.steps + 60_000, settings.train, settings.augment
    if isinstance(settings.model, MinkUNetOptions):  # The other backbones keep their own augmentation.
        noise, batch_size = (0.0, 10) if augment.elastic else (0.005, train.batch_size)
        train = replace(train, batch_size=batch_size)
        augment = replace(augment, scale=0.2, channel_drop=0.2, noise=noise, tilt=0.0, elastic=(), point_drop=0.0)
    scales = (("regions", 0.1), *settings.optimizer.rate_scales)
    sgd = Optimizer(kind="sgd", rate=5e-3, rate_scales=scales, weight_decay=1e-4, clip=settings.optimizer.clip)
    optimizer = replace(sgd, schedule="milestones", decay=0.1, warmup=0.05)
    joint = Joint(optimizer=optimizer, augment=augment, share=60_000 / steps)
    return replace(
        settings, model=RegionOptions(backbone=settings.model), train=replace(train, steps=steps), joint=joint
    )


def _small(name: str) -> Settings:
    """One recipe of our own for the papers' networks at laptop size."""
    crop = Cropping(size=4.0, voxel=0.07, points=3072, keep="nearest", origin="floor", scenes="by_size", buckets=1)
    model: BackboneOptions
    scales: tuple[tuple[str, float], ...] = ()
    if name == "iaf_net":
        sizes = ((6, 12), (8, 16), (8, 16), (8,))
        model = IafNetOptions(
            widths=(24, 48, 96, 128),
            neighbors=sizes,
            aux_weights=(0.1,) * 4,
            context_level=3,
            tau=8,
            dropout=0,
            spacing=0.1,
        )
        crop = Cropping(points=2048, replace="never", origin="floor", scenes="by_size")
    elif name == "point_transformer":
        model = PointTransformerOptions(
            widths=(24, 48, 96, 128), blocks=(0, 1, 1, 1), neighbors=(6, 12, 12, 12), share=4, spacing=0.07
        )
    elif name.startswith("kpconv"):
        model = KPConvOptions(
            voxel=0.07, widths=(48, 96, 160, 256), blocks=(1, 1, 1, 1), neighbors=(12, 16, 16, 16), momentum=0.9
        )
        if name == "kpconv_deformable":
            model, scales = replace(model, deformable_levels=1, neighbors=(12, 16, 16, 40)), (("shift", 0.1),)
        crop = replace(crop, extras=("one", "height"))
    else:
        widths = (24, 40, 64, 64, 64, 64) if name == "minkunet18_wide" else (24, 40, 64, 48, 32, 24)
        blocks = (1, 2, 3, 1, 1, 0) if name == "minkunet34c" else (1, 1, 1, 1, 1, 0)
        model = MinkUNetOptions(voxel=0.07, widths=widths, blocks=blocks, stem_width=16, stem_kernel=3, momentum=0.9)
        crop = replace(crop, extras=("one", "height"))
    return Settings(
        name="",
        model=model,
        crop=crop,
        augment=Augment(flip=True, scale=0.1, color_jitter=0.2, channel_drop=0.1),
        optimizer=Optimizer(
            kind="muon", rate=0.015, rate_scales=scales, schedule="cosine", warmup=0.05, weight_decay=0.02
        ),
        train=Train(
            batch_size=4, minutes=20, checkpoint_every=200, validations=2, label_smoothing=0.1, class_balance=0.5
        ),
        eval=Eval(paper=_paper(name, scannet=False).eval.paper),
    )


def _with_own_regions(settings: Settings, small: bool) -> Settings:
    """For our own recipes, whose optimiser carries on into the second stage."""
    assert not isinstance(settings.model, RegionOptions)
    scales = (("backbone", 0.4), *settings.optimizer.rate_scales)
    joint = Joint(optimizer=replace(settings.optimizer, rate_scales=scales), augment=settings.augment, share=0.4)
    model = RegionOptions(backbone=settings.model)
    if small:
        model = replace(model, size=64, layers=2, width=48, heads=4, position_step=0.1)
    if isinstance(settings.model, LeanOptions):
        joint = replace(joint, batch_size=settings.train.batch_size)
        # Whole windows have ten times a crop's points, and attention grows with the square of the regions.
        model = replace(model, size=200)
    return replace(settings, model=model, joint=joint, train=replace(settings.train, validations=1))
