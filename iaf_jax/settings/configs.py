"""From a config file and command-line overrides to checked `Settings`."""

import ast
import difflib
from collections.abc import Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict
from msgspec.structs import replace

from iaf_jax.errors import UserError
from iaf_jax.runtime.plugins import blamed_on, run_file
from iaf_jax.settings.networks import NetworkOptions, RegionOptions
from iaf_jax.settings.presets import preset
from iaf_jax.settings.registry import find_network
from iaf_jax.settings.schema import Settings, checked, flatten_keys, to_plain

_PACKAGE = Path(__file__).resolve().parent.parent
LIMITS = ("train.steps", "train.minutes")
_VOXELS = ("crop.voxel", "model.voxel", "model.backbone.voxel")
# Keys that change with another unless they are given too.
_FOLLOWERS = {"train.batch_size": ("joint.batch_size",), **dict.fromkeys(_VOXELS, _VOXELS)}
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def base_config(model: str, recipe: str = "s3dis") -> ConfigDict:
    """A model's preset, with the recipe for "s3dis" or "scannet", for a config file to adjust and return."""
    return ConfigDict(to_plain(preset(model, recipe)), type_safe=False)


def _shipped_configs() -> dict[str, Path]:
    folders = (_PACKAGE / "configs", _PACKAGE.parent / "configs")  # In a wheel, and in a checkout.
    return {path.stem: path for folder in reversed(folders) for path in sorted(folder.glob("*.py"))}


def find_config(name: str) -> Path:
    """A config file by its path, or a shipped one by its bare name."""
    if name in (shipped := _shipped_configs()):
        return shipped[name]
    if Path(name).is_file():
        return Path(name)
    raise UserError(f"There is no config `{name}`. Give the path of a config file, or one of: {', '.join(shipped)}.")


def split_spec(spec: str) -> tuple[str, str]:
    """The config and the model of `config:model`. The model is empty if there is none."""
    name, colon, model = spec.rpartition(":")
    return (name, model) if colon and not set(model) & set("/\\") else (spec, "")


def load_settings(spec: str, overrides: Mapping[str, Any] | None = None) -> Settings:
    """Reads `config` or `config:model`, then applies overrides by dotted key."""
    name, model = split_spec(spec)
    path = find_config(name)
    with blamed_on(f"{path} must define get_config(model), returning a ConfigDict, but"):
        values = run_file(path).get_config(*filter(None, [model])).to_dict()
    is_open = not model and path.resolve() in _shipped_configs().values()
    return override(replace(from_plain(values, str(path)), open_config=path.stem * is_open), overrides or {})


def from_plain(values: dict[str, Any], origin: str = "The config") -> Settings:
    return checked(values | {"model": _network_options(values.get("model"), origin, "model")}, Settings, origin)


def _network_options(values: Any, origin: str, key: str) -> NetworkOptions:
    if not isinstance(values, dict) or not isinstance(kind := values.get("kind"), str):
        raise UserError(f"{origin} is not valid at `{key}`: it needs a `kind`. Start from base_config(MODEL).")
    if kind == "refl" and key == "model":
        backbone = _network_options(values.get("backbone"), origin, "model.backbone")
        return checked(values | {"backbone": backbone}, RegionOptions, origin, key)
    return checked(values, find_network(kind).options, origin, key)


def override(settings: Settings, overrides: Mapping[str, Any]) -> Settings:
    """Changes keys. Text is read as a Python literal unless the key holds text."""
    known = flatten_keys(to_plain(settings))
    if any(key in overrides for key in LIMITS):  # A limit replaces the preset's, whichever kind that is.
        overrides = dict.fromkeys(LIMITS) | dict(overrides)
    for leader, followers in _FOLLOWERS.items():
        if leader in overrides:
            overrides = {key: overrides[leader] for key in followers if key in known} | dict(overrides)
    parsed = {}
    for key, value in overrides.items():
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            hint = f"Did you mean `{close[0]}`?" if close else "docs/configuration.md lists the keys."
            raise UserError(f"The config has no key `{key}`. {hint}")
        value = () if key == "data.channels" and str(value).lower() == "none" else value
        parsed[key] = _parse(value, known[key]) if isinstance(value, str) else value
    return replace(with_values(settings, parsed), chosen=tuple(sorted({*settings.chosen, *parsed})))


def with_values(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """Sets exactly these dotted keys, and checks the result."""
    values = to_plain(settings)
    for key, value in changes.items():
        *sections, leaf = key.split(".")
        reduce(getitem, sections, values)[leaf] = value
    return replace(from_plain(values), chosen=settings.chosen, open_config=settings.open_config)


def _parse(text: str, current: Any) -> Any:
    if isinstance(current, str):
        return text
    if text.lower() == "auto":
        return None
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return [word.strip() for word in text.strip("()[]").split(",") if word.strip()]  # Names need no quotes.
    return int(value) if isinstance(value, float) and value.is_integer() else value  # Counts may be typed as 2e5.
