"""What the recipes of the papers' networks share. docs/models.md has the sources."""

from typing import Any

from msgspec.structs import replace

from iaf_jax.settings.networks import RegionOptions
from iaf_jax.settings.presets import usual_second_stage
from iaf_jax.settings.schema import Augment, Cropping, Eval, Joint, Optimizer, Settings, Train

WHOLE_ROOM = 1000.0  # A column wider than any room.
SMALL_CROPPING = Cropping(
    size=4.0, voxel=0.07, points=3072, keep="nearest", origin="floor", scenes="by_size", buckets=1
)


def small_recipe(model: Any, crop: Cropping, paper: str, rate_scales: tuple[tuple[str, float], ...] = ()) -> Settings:
    """One recipe of our own for the papers' networks at laptop size."""
    return Settings(
        model=model,
        crop=crop,
        augment=Augment(flip=True, scale=0.1, color_jitter=0.2, channel_drop=0.1),
        optimizer=Optimizer(
            kind="muon", rate=0.015, rate_scales=rate_scales, schedule="cosine", warmup=0.05, weight_decay=0.02
        ),
        train=Train(
            batch_size=4, minutes=20, checkpoint_every=200, validations=2, label_smoothing=0.1, class_balance=0.5
        ),
        eval=Eval(paper=paper),
    )


def papers_second_stage(settings: Settings) -> Settings:
    """REFL-Net's: 60,000 more steps, of which 3000 warm up. A small recipe has no such limit to extend."""
    if not settings.train.steps:
        return usual_second_stage(settings)
    steps, scales = settings.train.steps + 60_000, (("regions", 0.1), *settings.optimizer.rate_scales)
    sgd = Optimizer(kind="sgd", rate=5e-3, rate_scales=scales, weight_decay=1e-4, clip=settings.optimizer.clip)
    optimizer = replace(sgd, schedule="milestones", decay=0.1, warmup=0.05)
    joint = Joint(optimizer=optimizer, augment=settings.augment, share=60_000 / steps)
    model = RegionOptions(backbone=settings.model)
    return replace(settings, model=model, train=replace(settings.train, steps=steps), joint=joint)
