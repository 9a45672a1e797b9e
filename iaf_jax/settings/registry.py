"""The networks by name: ours, and those that users register."""

import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module

from iaf_jax.errors import UserError
from iaf_jax.runtime.plugins import load_installed_plugins
from iaf_jax.settings.networks import NetworkOptions
from iaf_jax.settings.schema import Settings

Recipe = Callable[[str], Settings]  # Is given the benchmark to suit: "s3dis" or "scannet".

_BUILT_IN = "iaf_jax.models"  # Found by name like any plugin, because networks build on settings.
_registered: dict[str, "NetworkSpec"] = {}


@dataclass(frozen=True)
class NetworkSpec:
    name: str  # Run folders store it as `model.kind`.
    module: type  # A subclass of `Network`.
    options: type[NetworkOptions]
    recipes: Mapping[str, Recipe]  # By model name, as in --config=custom:NAME.
    second_stage: Callable[[Settings], Settings] | None = (
        None  # Makes refl_NAME's recipe, if the usual way will not do.
    )

    def __post_init__(self) -> None:
        if not self.recipes:
            raise UserError(f"The network `{self.name}` has no recipe. Give it at least one, by model name.")
        if not issubclass(self.options, NetworkOptions):
            raise UserError(f"The options of the network `{self.name}` must be a subclass of NetworkOptions.")
        for name in (self.name, *self.recipes):
            if not re.fullmatch(r"(?!refl(_|$))[\w.-]+", name):
                raise UserError(f"`{name}` cannot name a network. Use letters, digits and _, and no leading `refl_`.")


def register_network(spec: NetworkSpec) -> None:
    """Registering a name again replaces it, so that a file or a notebook's cell can run twice."""
    others = [*_built_in().values(), *(each for each in _registered.values() if each.name != spec.name)]
    for other in others:
        if taken := sorted({spec.name} & {other.name} | set(spec.recipes) & set(other.recipes)):
            raise UserError(f"The name `{taken[0]}` belongs to the network `{other.name}`. Choose another.")
    _registered[spec.name] = spec


def find_network(name: str) -> NetworkSpec:
    if name not in _known() and name not in (known := all_networks()):
        raise UserError(
            f"There is no network `{name}`; these are known: {', '.join(known)}. If it is your own, pass the file that "
            "registers it as --plugin=FILE, or import that file first."
        )
    return _known()[name]


def find_model(name: str) -> NetworkSpec | None:
    """The network that has a recipe of this name."""
    searches = (_known, all_networks)
    return next((spec for search in searches for spec in search().values() if name in spec.recipes), None)


def all_networks() -> dict[str, NetworkSpec]:
    """Reads every installed package's metadata, so the other functions call it last."""
    load_installed_plugins()
    return _known()


def _known() -> dict[str, NetworkSpec]:
    return _built_in() | _registered


@cache
def _built_in() -> dict[str, NetworkSpec]:
    """Each file or folder of ours that defines a `SPEC`."""
    found = pkgutil.iter_modules(import_module(_BUILT_IN).__path__, f"{_BUILT_IN}.")
    return {spec.name: spec for each in found if (spec := getattr(import_module(each.name), "SPEC", None))}
