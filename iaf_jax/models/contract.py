"""What every network offers. Training, evaluation and prediction know nothing else of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, UInt32

from iaf_jax.ops import Indices, Interpolation
from iaf_jax.ops.arrays import AnyArray


class Level(NamedTuple):
    """One resolution of a cloud. Padding rows are at the origin and all their indices are in range."""

    xyz: Float[AnyArray, "*batch n 3"]
    valid: Bool[AnyArray, "*batch n"]
    source: Int[AnyArray, "*batch n"]  # The input point that lends each row its features and label.
    neighbors: Indices  # Inside this level. Voxel networks have kernel maps instead, and leave this with no slots.
    down: Indices | None = None  # Into the finer level.
    up: Interpolation | None = None  # Into the coarser level.
    extra: Any = None  # Whatever else one network searches for.


class Geometry(NamedTuple):
    """Every choice that depends on positions alone. It has no parameters and takes no gradient."""

    levels: tuple[Level, ...]  # Finest first. The first level's rows are the output's rows.
    rows: Int[AnyArray, "*batch points"]  # The output row that labels each input point.
    overflow: Bool[AnyArray, "*batch"]  # Some level outgrew its capacity.
    key: UInt32[AnyArray, "*batch 2"]  # The example's own, so that its draws do not depend on its device.
    regions: Int[AnyArray, "*batch points"] | None = None  # Those that came with the scan, if the network reads them.


class Survey(NamedTuple):
    """What the host has found out about one cloud before its bucket is chosen."""

    sizes: tuple[int, ...]  # As `Network.level_sizes`.
    geometry: Callable[..., Geometry]  # As `Network.geometry`, for that cloud with its padding last.


class Output(NamedTuple):
    logits: Float[Array, "batch n classes"]
    features: Float[Array, "batch n width"]  # What the classifier reads.
    aux_logits: dict[int, Float[Array, "batch _ classes"]] = {}  # By index into `Geometry.levels`.  # noqa: RUF012
    penalty: Float[Array, ""] | float = 0.0  # This device's share of a term to add to the loss.
    views: dict[str, Any] = {}  # Named results for pictures, such as the mined points.  # noqa: RUF012
    initial_logits: Float[Array, "batch n classes"] | None = None  # A wrapped network's own, which is trained too.


class Network(nn.Module):
    """Two pure functions: `geometry` for one cloud, and Flax's `apply` for a batch of them."""

    options: Any
    classes: int
    dtype: DTypeLike = jnp.float32  # Of activations. Parameters, statistics and logits are float32.
    axis_name: str | None = None  # The device axis over which batch statistics are pooled.

    @property
    def aux_weights(self) -> dict[int, float]:
        """The loss weight of each of `Output.aux_logits`."""
        return {}

    @property
    def mines(self) -> bool:
        """Whether `Output.views` has mined points."""
        return False

    @property
    def reads_regions(self) -> bool:
        """Whether it needs `Geometry.regions`."""
        return False

    @nn.nowrap
    def across_devices(self, axis_name: str) -> "Network":
        """The same network, pooling its batch statistics over this axis of a `pmap`."""
        return self.clone(axis_name=axis_name)

    @nn.nowrap
    def survey(self, xyz: Float[np.ndarray, "points 3"], key: UInt32[np.ndarray, " 2"]) -> Survey:
        """For a network whose `level_sizes` does work that its `geometry` could keep."""
        return Survey(self.level_sizes(xyz, key), self.geometry)

    @nn.nowrap
    def level_sizes(self, xyz: Float[np.ndarray, "points 3"], key: UInt32[np.ndarray, " 2"]) -> tuple[int, ...]:
        """The capacities that `geometry` needs for a cloud with no padding, found on the host."""
        raise NotImplementedError

    @nn.nowrap
    def geometry(
        self,
        xyz: Float[AnyArray, "points 3"],
        valid: Bool[AnyArray, " points"],
        key: UInt32[AnyArray, " 2"],
        capacities: tuple[int, ...],
    ) -> Geometry:
        """Runs under `jit` on JAX arrays, and on the host on NumPy arrays."""
        raise NotImplementedError

    def __call__(self, features: Float[Array, "batch points channels"], geometry: Geometry, train: bool) -> Output:
        raise NotImplementedError


def example_uniform(keys: UInt32[Array, "batch 2"], purpose: int, shape: tuple[int, ...]) -> Float[Array, "batch ..."]:
    """Draws from each example's own key. A longer first axis leaves the earlier rows' draws as they were."""
    return jax.vmap(lambda key: jax.random.uniform(key ^ jnp.uint32(purpose), shape, jnp.float32))(keys)
