"""What the user leaves unsaid comes from the run that is resumed or built on, however the presets have changed."""

from typing import Any

from msgspec.structs import replace

from iaf_jax.settings.configs import LIMITS, load_settings, with_values
from iaf_jax.settings.presets import has_preset, preset
from iaf_jax.settings.schema import Settings, flatten_keys, to_plain

# How a network reads and learns. The data, the limits and the logging belong to the new run.
_RECIPE = (
    *("model.", "crop.", "augment.", "optimizer.", "joint.augment.", "joint.optimizer.", "eval.window", "eval.margin"),
    *(f"train.{key}" for key in ("label_smoothing", "focal", "cross_entropy", "dice", "lovasz", "own_loss")),
    *("train.class_balance", "train.unbiased"),
)


def with_model(settings: Settings, name: str) -> Settings:
    """Puts this model in the place of a config's default one, and keeps whatever the user changed."""
    if not settings.open_config or name == settings.name or not has_preset(name):
        return settings
    default, adopted, keys = (*(load_settings(settings.open_config + end) for end in ("", f":{name}")), _keys(settings))
    said = differences(settings, default) | {key: keys[key] for key in settings.chosen}
    said, known = _backbone_keys(said, adopted) if adopted.joint else said, _keys(adopted)
    if not said.keys() <= known.keys():  # They are the default model's, which was then meant.
        return settings
    return replace(with_values(adopted, said), chosen=tuple(sorted(said)))


def as_resumed(settings: Settings, stored: Settings) -> Settings:
    """Another model's run lends nothing, and is refused later with the differences."""
    if settings.name != stored.name:
        return settings
    return with_defaults(settings, _keys(stored))


def with_defaults(settings: Settings, values: dict[str, Any]) -> Settings:
    """Sets those of these dotted keys that the user has left unsaid."""
    return with_values(settings, {key: values[key] for key in _unsaid(settings) if key in values})


def as_fine_tuned(settings: Settings, donor: Settings) -> Settings:
    """Takes the donor's recipe, except for the keys in which the two models' presets differ."""
    if not has_preset(donor.name):
        return settings
    # The presets of one data set, or a donor from another would not lend the inputs that its weights expect.
    like_ours = preset(donor.name, _nearest_recipe(settings if has_preset(settings.name) else donor))
    theirs, their_preset = (_backbone_keys(_keys(each), settings) for each in (donor, like_ours))
    if theirs.get("model.backbone.kind", theirs.get("model.kind")) != _backbone_kind(settings):
        return settings
    shared = [key for key, value in _unsaid(settings).items() if their_preset.get(key, ...) == value]
    return with_values(settings, {key: theirs[key] for key in shared if key in theirs and key.startswith(_RECIPE)})


def differences(settings: Settings, other: Settings) -> dict[str, Any]:
    """The keys of `settings` that `other` does not have the same."""
    theirs = _keys(other)
    return {key: value for key, value in _keys(settings).items() if theirs.get(key, ...) != value}


def _keys(settings: Settings) -> dict[str, Any]:
    return flatten_keys(to_plain(settings))


def _backbone_kind(settings: Settings) -> str:
    return _keys(settings)["model.backbone.kind" if settings.joint else "model.kind"]


def _backbone_keys(keys: dict[str, Any], target: Settings) -> dict[str, Any]:
    """Moves a backbone's keys to where the target has them, with the region module or without."""
    if ("model.backbone.kind" in keys) == bool(target.joint):
        return keys
    old, new = ("model.", "model.backbone.") if target.joint else ("model.backbone.", "model.")
    moved = {new + key.removeprefix(old): value for key, value in keys.items() if key.startswith(old)}
    return {key: value for key, value in keys.items() if not key.startswith("model.")} | moved


def _nearest_recipe(settings: Settings) -> str:
    return min(("s3dis", "scannet"), key=lambda recipe: len(differences(settings, preset(settings.name, recipe))))


def _unsaid(settings: Settings) -> dict[str, Any]:
    """The keys that no flag names, and that no config file or program has changed from the preset."""
    if not has_preset(settings.name):
        return {}
    keys, usual = _keys(settings), _keys(preset(settings.name, _nearest_recipe(settings)))
    said = {key for key in keys if usual.get(key, ...) != keys[key]}
    if settings.data.scale is None:  # To be worked out, which the run has done.
        said.remove("data.scale")
    said |= {*settings.chosen, *(LIMITS if said.intersection(LIMITS) else ())}
    return {key: value for key, value in keys.items() if key not in said}
