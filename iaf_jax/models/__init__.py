"""The networks, each behind the contract in `contract.py`, and all that a network of one's own needs."""

from typing import Any

from jax.typing import DTypeLike

from iaf_jax.models.contract import Geometry, Level, Network, Output
from iaf_jax.models.grid import GridNetwork
from iaf_jax.models.regions.network import RegionNetwork
from iaf_jax.settings.networks import NetworkOptions, RegionOptions
from iaf_jax.settings.registry import NetworkSpec, find_network, register_network

__all__ = [
    "Geometry",
    "GridNetwork",
    "Level",
    "Network",
    "NetworkOptions",
    "NetworkSpec",
    "Output",
    "build_network",
    "register_network",
]


def build_network(options: Any, classes: int, dtype: DTypeLike = "float32") -> Network:
    """The registered network that a config's `model` section describes."""
    if isinstance(options, RegionOptions):
        return RegionNetwork(options, classes, dtype, backbone=build_network(options.backbone, classes, dtype))
    return find_network(options.kind).module(options, classes, dtype)
