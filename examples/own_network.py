"""A network of your own, in one file outside the package. docs/extending.md explains it.

iaf-jax --config=examples/own_network.py --config.data.root=DIR --workdir=RUN
iaf-jax predict --plugin=examples/own_network.py --workdir=RUN --output=labelled.ply SCAN
"""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float
from ml_collections import ConfigDict
from msgspec.structs import replace

from iaf_jax.models import Geometry, GridNetwork, NetworkOptions, NetworkSpec, Output, register_network
from iaf_jax.models.layers import take
from iaf_jax.settings.configs import base_config
from iaf_jax.settings.presets import preset
from iaf_jax.settings.schema import Settings


class EdgeOptions(NetworkOptions, frozen=True):
    """Each is a key, as in --config.model.width=64."""

    voxel: float = 0.05
    neighbors: tuple[int, ...] = (9, 13, 13, 13, 13)  # One entry for each level.
    width: int = 32


class EdgeNet(GridNetwork):
    """A U-Net in which each voxel averages what its neighbours tell it. `GridNetwork` brings the geometry."""

    @nn.compact
    def __call__(self, features: Float[Array, "batch points channels"], geometry: Geometry, train: bool) -> Output:
        def layer(x: Array) -> Array:
            return nn.relu(nn.LayerNorm()(nn.Dense(self.options.width, dtype=self.dtype)(x)))

        def mean(x: Array, valid: Array) -> Array:
            """Over the slots that are filled. Padding may hold NaN, so it is selected away and never multiplied."""
            return jnp.where(valid[..., None], x, 0).sum(axis=2) / jnp.maximum(valid.sum(axis=2, keepdims=True), 1)

        finest, skips = geometry.levels[0], []
        x = jnp.where(finest.valid[..., None], take(features, finest.source), 0)
        for depth, level in enumerate(geometry.levels):
            if level.down is not None:
                x = mean(take(x, level.down.index), level.down.valid)
            near, filled = level.neighbors
            offsets = (take(level.xyz, near) - level.xyz[:, :, None]) / (self.options.voxel * 2**depth)
            x = layer(x)
            messages = nn.relu(take(x, near) + nn.Dense(self.options.width)(offsets))
            skips.append(x := layer(jnp.concatenate([x, mean(messages, filled)], axis=-1)))
        for level, skip in zip(geometry.levels[-2::-1], skips[-2::-1], strict=True):
            x = layer(jnp.concatenate([take(x, level.up.index[..., 0]), skip], axis=-1))
        return Output(logits=nn.Dense(self.classes)(x), features=x)


def recipe(dataset: str) -> Settings:
    """The default model's crops, augmentation and optimiser."""
    return replace(preset("lean_small", dataset), model=EdgeOptions())


register_network(NetworkSpec("edge_net", EdgeNet, EdgeOptions, recipes={"edge_net": recipe, "edge_net_small": recipe}))


def get_config(model: str = "edge_net") -> ConfigDict:
    """Add `:refl_edge_net` to the file's name for the region module."""
    config = base_config(model)
    config.data.scale = None  # From the point spacing.
    return config
