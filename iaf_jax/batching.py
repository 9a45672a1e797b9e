"""From crops to the fixed-size batches that compiled programs take."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float32, Int, Int32, UInt32

from iaf_jax.data.classes import IGNORED
from iaf_jax.data.crops import CHANNEL_WIDTHS, Inputs
from iaf_jax.models.contract import Geometry, Network
from iaf_jax.ops.arrays import AnyArray, on_cpu
from iaf_jax.settings.schema import Settings


class Batch(NamedTuple):
    xyz: Float32[AnyArray, "*batch points 3"]
    features: Float32[AnyArray, "*batch points channels"]
    valid: Bool[AnyArray, "*batch points"]
    labels: Int32[AnyArray, "*batch points"]
    key: UInt32[AnyArray, "*batch 2"]
    geometry: Geometry | None = None  # None leaves the searches to the device.


def geometry_of(network: Network, batch: Batch) -> Geometry:
    """Inside a compiled program: the geometry that came with the batch, or else a search for it."""
    if batch.geometry is not None:
        return batch.geometry
    search = partial(network.geometry, capacities=network.capacities(batch.valid.shape[-1]))
    return jax.vmap(search)(batch.xyz, batch.valid, batch.key)


def initial_variables(network: Network, batch: Batch, seed: int | Int[Array, ""]) -> Any:
    # XLA's own generator compiles several times faster than threefry.
    key = jax.random.key(seed, impl="unsafe_rbg")
    return network.init(key, batch.features, geometry_of(network, batch), False)


class Batcher:
    def __init__(self, network: Network, settings: Settings, channels: tuple[str, ...]) -> None:
        self._network, self._points = network, settings.crop.points
        self._on_host = on_cpu() if settings.geometry == "auto" else settings.geometry == "host"
        width = sum(CHANNEL_WIDTHS[name] for name in channels)
        self.empty = self.pad(Inputs(np.zeros((0, 3), np.float32), np.zeros((0, width), np.float32)))

    def pad(self, inputs: Inputs, labels: np.ndarray | None = None, key: np.ndarray | None = None) -> Batch:
        """One cloud, with no batch axis yet."""
        count = len(inputs.xyz)
        xyz, features = (np.pad(values, ((0, self._points - count), (0, 0))) for values in inputs)
        valid, padded_labels = np.arange(self._points) < count, np.full(self._points, IGNORED, np.int32)
        padded_labels[:count] = IGNORED if labels is None else labels
        key = np.zeros(2, np.uint32) if key is None else key
        capacities = self._network.capacities(self._points)
        geometry = self._network.geometry(xyz, valid, key, capacities) if self._on_host else None
        return Batch(xyz, features, valid, padded_labels, key, geometry)

    def stack(self, clouds: Sequence[Batch], size: int) -> Batch:
        """A batch of `size`, filled up with empty clouds."""
        return jax.tree.map(lambda *parts: np.stack(parts), *clouds, *[self.empty] * (size - len(clouds)))
