"""The stages of a run. A model with the region module has two; any other has one."""

from msgspec.structs import replace

from iaf_jax.settings.networks import RegionOptions
from iaf_jax.settings.schema import Settings


def stage_settings(settings: Settings, stage: str) -> Settings:
    """The settings with `model`, `optimizer`, `augment` and `train.batch_size` as "backbone" or "final" uses them."""
    joint = settings.joint
    if joint is None or not isinstance(settings.model, RegionOptions):
        return settings
    if stage == "backbone":
        return replace(settings, model=settings.model.backbone, joint=None)
    train = replace(settings.train, batch_size=joint.batch_size)
    return replace(settings, optimizer=joint.optimizer, augment=joint.augment, train=train)


def backbone_share(settings: Settings) -> float:
    """The share of the run that trains the backbone alone."""
    return 0.0 if settings.joint is None or settings.joint.backbone_run else 1 - settings.joint.share
