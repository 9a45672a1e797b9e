"""The recipes of our own network. docs/performance.md has the experiments behind them."""

from msgspec.structs import replace

from iaf_jax.settings.networks import LeanOptions
from iaf_jax.settings.schema import Augment, Cropping, Eval, Optimizer, Settings, Train


def lean_recipe(small: bool, scannet: bool, with_iaf: bool) -> Settings:
    settings = _for_a_cpu() if small else _for_a_gpu(scannet)
    model = settings.model
    assert isinstance(model, LeanOptions)
    if with_iaf:
        model = replace(model, focalisation=True, aux_weights=(0.1,) * len(model.widths), tau=64 if small else 256)
    return replace(settings, model=model)


def _for_a_cpu() -> Settings:
    model = LeanOptions(voxel=0.05, widths=(32, 48, 80, 96, 96), blocks=(1, 2, 2, 2, 2), neighbors=(11, 13, 13, 13, 13))
    crop = Cropping(size=5.0, voxel=model.voxel, spacings=1.5, points=8192, keep="nearest", origin="floor")
    sites = Augment(mix=0.6, storeys=0.3, slope=0.6, density=0.5, strays=0.2)
    return Settings(
        name="",
        model=model,
        crop=replace(crop, scenes="by_size", buckets=1),
        augment=replace(sites, flip=True, scale=0.1, color_jitter=0.2, channel_drop=0.1),
        optimizer=Optimizer(kind="muon", rate=0.007, schedule="cosine", warmup=0.05, weight_decay=0.1),
        train=Train(
            batch_size=2,
            minutes=10,
            checkpoint_every=500,
            validations=1,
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
        model=LeanOptions(voxel=voxel, drop_path=0.1),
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
        ),
    )
