"""From a model's name to its settings. Each network brings its recipes, and `refl_` adds the region module to any."""

from msgspec.structs import replace

from iaf_jax.errors import UserError
from iaf_jax.settings.networks import RegionOptions
from iaf_jax.settings.registry import all_networks, find_model
from iaf_jax.settings.schema import Joint, Settings


def model_names() -> list[str]:
    return [prefix + name for spec in all_networks().values() for name in spec.recipes for prefix in ("", "refl_")]


def has_preset(name: str) -> bool:
    return find_model(name.removeprefix("refl_")) is not None


def preset(name: str, dataset: str = "s3dis") -> Settings:
    """The papers have one recipe for "s3dis" and one for "scannet"."""
    if not (spec := find_model(backbone := name.removeprefix("refl_"))):
        names = dict.fromkeys(each for each in model_names() if not each.startswith("refl_"))
        raise UserError(
            f"There is no model `{name}`. Choose from {', '.join(names)}. Those named _small train on a laptop, and "
            "refl_NAME adds the region module. For a network of your own, pass its file as --plugin=FILE."
        )
    settings = spec.recipes[backbone](dataset)
    if not isinstance(settings.model, spec.options):
        raise UserError(f"The recipe `{backbone}` must have a {spec.options.__name__} as its `model`.")
    settings = replace(settings, name=name, model=replace(settings.model, kind=spec.name))
    return settings if name == backbone else (spec.second_stage or usual_second_stage)(settings)


def usual_second_stage(settings: Settings) -> Settings:
    """Adds the region module for the last part of the limit, with the backbone's own optimiser, on whole rooms."""
    small, batch_size = settings.name.endswith("_small"), settings.train.batch_size
    scales = (("backbone", 0.4), ("regions", 3.0), *settings.optimizer.rate_scales)  # The module has to catch up.
    optimizer = replace(settings.optimizer, rate_scales=scales)
    # Overlaid rooms would teach it a context that no scan has.
    augment = replace(settings.augment, mix=0.0, storeys=settings.augment.storeys / 2)
    joint = Joint(
        optimizer, augment, share=0.25, batch_size=max(batch_size // 2, min(batch_size, 2)), widen=4 if small else 2
    )
    model = RegionOptions(backbone=settings.model, shapes=True, fuse_norm=False, position_range=6, position_step=0.06)
    if small:
        model = replace(model, size=80, layers=2, width=64, heads=4, position_step=0.2)
    return replace(settings, model=model, joint=joint, train=replace(settings.train, validations=1))
