"""From crops to the fixed-size batches that compiled programs take."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float32, Int, Int32, UInt32

from iaf_jax.data.classes import IGNORED
from iaf_jax.inputs.buckets import Bucket
from iaf_jax.models.contract import Geometry, Network, Survey
from iaf_jax.ops.arrays import AnyArray, on_cpu

NO_KEY = np.zeros(2, np.uint32)  # Inference draws with this, so that its results repeat.


class Batch(struct.PyTreeNode):
    xyz: Float32[AnyArray, "*batch points 3"]
    features: Float32[AnyArray, "*batch points channels"]
    valid: Bool[AnyArray, "*batch points"]
    labels: Int32[AnyArray, "*batch points"]
    key: UInt32[AnyArray, "*batch 2"]
    geometry: Geometry | None  # None leaves the searches to the device.
    capacities: Bucket = struct.field(pytree_node=False)
    regions: Int32[AnyArray, "*batch points"] | None = None


def geometry_of(network: Network, batch: Batch) -> Geometry:
    """Inside a compiled program: the geometry that came with the batch, or else a search for it."""
    search = jax.vmap(partial(network.geometry, capacities=batch.capacities))
    return (batch.geometry or search(batch.xyz, batch.valid, batch.key))._replace(regions=batch.regions)


def initial_variables(network: Network, batch: Batch, seed: int | Int[Array, ""]) -> Any:
    # XLA's own generator compiles several times faster than threefry.
    key = jax.random.key(seed, impl="unsafe_rbg")
    return network.init(key, batch.features, geometry_of(network, batch), False)


class Batcher:
    def __init__(self, network: Network, feature_width: int, geometry: str = "auto") -> None:
        self._network, self.feature_width = network, feature_width
        self._on_host = on_cpu() if geometry == "auto" else geometry == "host"
        self._empty = cache(self._pad_nothing)

    def sizes(self, xyz: Float32[np.ndarray, "n 3"], key: np.ndarray = NO_KEY) -> Bucket:
        """The smallest bucket for a cloud. A bucket's first capacity serves the input points too."""
        return (len(xyz), *self._network.level_sizes(xyz, key)[1:])

    def survey(self, xyz: Float32[np.ndarray, "n 3"], key: np.ndarray = NO_KEY) -> Survey:
        """`sizes`, and what was found on the way, which `pad` need not find again."""
        if not self._on_host:
            return Survey(self.sizes(xyz, key), self._network.geometry)
        sizes, geometry = self._network.survey(xyz, key)
        return Survey((len(xyz), *sizes[1:]), geometry)

    def pad(
        self,
        xyz: Float32[np.ndarray, "n 3"],
        features: Float32[np.ndarray, "n channels"],
        bucket: Bucket,
        labels: Int32[np.ndarray, " n"] | None = None,
        key: np.ndarray = NO_KEY,
        *,
        regions: Int[np.ndarray, " n"] | None = None,
        survey: Survey | None = None,
    ) -> Batch:
        """One cloud that fits the bucket, with no batch axis yet."""
        count, capacity = len(xyz), bucket[0]

        def padded(values: np.ndarray | None, filler: int) -> Int32[np.ndarray, " capacity"]:
            numbers = np.full(capacity, filler, np.int32)
            numbers[:count] = filler if values is None else values
            return numbers

        xyz, features = (np.pad(values, ((0, capacity - count), (0, 0))) for values in (xyz, features))
        valid, search = np.arange(capacity) < count, (survey or self._network).geometry
        geometry = search(xyz, valid, key, bucket) if self._on_host else None
        if geometry is not None and geometry.overflow:
            raise ValueError(f"A cloud of {self.sizes(xyz[:count], key)} rows does not fit the bucket {bucket}.")
        regions = padded(regions, 0) if self._network.reads_regions else None
        return Batch(xyz, features, valid, padded(labels, IGNORED), key, geometry, bucket, regions)

    def stack(self, clouds: Sequence[Batch], size: int, bucket: Bucket | None = None) -> Batch:
        """A batch of `size`, filled up with empty clouds. Only if it has no other does it need the `bucket`."""
        filling = [self._empty(bucket or clouds[0].capacities) for _ in range(size - len(clouds))]
        return jax.tree.map(lambda *parts: np.stack(parts), *clouds, *filling)

    def template(self) -> Batch:
        """A small batch, for finding the shapes of variables and initialising them."""
        return self.stack([self._empty(self.sizes(np.arange(192, dtype=np.float32).reshape(-1, 3)))], 1)

    def _pad_nothing(self, bucket: Bucket) -> Batch:
        return self.pad(np.zeros((0, 3), np.float32), np.zeros((0, self.feature_width), np.float32), bucket)
