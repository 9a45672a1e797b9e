"""A backbone, then regions from its prediction, attention among them, and fusion with its features."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from iaf_jax.models.contract import Geometry, Level, Network, Output, Survey
from iaf_jax.models.layers import Linear, take
from iaf_jax.models.memory import call_sparingly
from iaf_jax.models.norm import BatchNorm, Mode
from iaf_jax.models.regions.attention import RegionBlock, layer_norm, table_rows
from iaf_jax.ops.arrays import AnyArray, segment_mean
from iaf_jax.ops.regions import extract_regions, region_capacity
from iaf_jax.settings.networks import RegionOptions


def region_shapes(
    offsets: Float[Array, "n 3"], logits: Float[Array, "n classes"], regions: Int[Array, " n"], count: int
) -> Float[Array, "count nine_and_classes"]:
    """Each region's covariance, its mean probabilities, and the logarithms of its variances, all of about unit size."""
    left, right = np.array([[0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]])
    columns = 10 * offsets[:, left] * offsets[:, right], 2 * jax.nn.softmax(jax.lax.stop_gradient(logits))
    means = segment_mean(jnp.concatenate(columns, axis=-1), regions, count)[0]
    return jnp.concatenate([means, 0.3 * jnp.log(means[:, :3] + 1e-3)], axis=-1)


class RegionModule(nn.Module):
    options: RegionOptions
    mode: Mode

    @nn.compact
    def __call__(
        self,
        features: Float[Array, "batch n c"],
        logits: Float[Array, "batch n classes"],
        level: Level,
        given: Int[Array, "batch n"] | None = None,
    ) -> tuple[Float[Array, "batch n classes"], Float[Array, "batch n width"], dict[str, Any]]:
        """Returns the final logits, the fused features, and views of the regions."""
        options, mode, views = self.options, self.mode, dict[str, Any]()
        # One linear layer on [point, region], with the region's half applied before it is copied to its points.
        fused = Linear(options.width, mode, name="fuse_point")(features)
        if options.context:
            context, views = self._context(features, logits, level, given)
            fused += context
        fused = BatchNorm(mode, slope=0, name="fuse_norm")(fused, level.valid) if options.fuse_norm else nn.relu(fused)
        # The correction starts at zero, so the second stage starts from the backbone's accuracy.
        correction = Linear(logits.shape[-1], mode, initializer=nn.initializers.zeros, name="out")(fused)
        return logits + correction, fused, views

    @nn.nowrap
    def _context(
        self, features: Array, logits: Array, level: Level, given: Array | None
    ) -> tuple[Float[Array, "batch n width"], dict[str, Any]]:
        """What each point's region has learned from the others."""
        options, mode = self.options, self.mode
        regions, capacity = self._regions(logits, level, given)
        points = jnp.concatenate([level.xyz, jnp.where(level.valid[..., None], features, 0)], axis=-1)
        means, occupied = jax.vmap(partial(segment_mean, count=capacity))(points, regions)
        x, views = Linear(options.width, mode, name="embed")(means[..., 3:]), {"regions": regions}
        own = jnp.minimum(regions, capacity - 1)
        if options.shapes:
            offsets = jnp.where(level.valid[..., None], level.xyz - take(means[..., :3], own), 0)
            shapes = jax.vmap(partial(region_shapes, count=capacity))(offsets, logits, regions)
            x += Linear(options.width, mode, name="shape2")(nn.relu(Linear(options.width, mode, name="shape1")(shapes)))

        rows = round(2 * options.position_range / options.position_step)
        look_up = jax.vmap(partial(table_rows, rows=rows, step=options.position_step))
        pair_rows = look_up(means[..., :3]) if options.positions else None
        pairs = occupied.size * capacity * options.heads
        for number in range(1, options.layers + 1):
            block = RegionBlock(options.heads, rows, options.position_step, mode, name=f"block{number}")
            x, views["region_attention"] = call_sparingly(block, x, occupied, pair_rows, mode=mode, values=pairs)

        context = Linear(options.width, mode, bias=False, name="fuse_region")(layer_norm("norm")(x))
        context = take(context, own)
        if options.shapes:
            places = 3 * jnp.concatenate([offsets, jnp.abs(offsets)], axis=-1)
            context += Linear(options.width, mode, bias=False, name="fuse_place")(places)
        return context, views

    @nn.nowrap
    def _regions(self, logits: Array, level: Level, given: Array | None) -> tuple[Int[Array, "batch n"], int]:
        options, (rows, classes) = self.options, logits.shape[1:]
        if given is not None:
            # Crops number their regions from the largest, so only the smallest can end up sharing the last slot.
            capacity, most = (region_capacity(count, options.size, classes) for count in (rows, level.valid.sum(1)))
            return jnp.where(level.valid, jnp.minimum(given, jnp.asarray(most)[:, None] - 1), capacity), capacity
        groups, size = classes if options.semantic else 1, options.size if options.spatial else None
        group = logits[..., :groups].argmax(axis=-1)
        regions = jax.vmap(partial(extract_regions, size=size, groups=groups))(level.xyz, group, level.valid)
        return regions, region_capacity(rows, size, groups)


class RegionNetwork(Network, kw_only=True):
    """Its variables are the backbone's under `backbone` and the module's under `regions`."""

    backbone: Network

    @property
    def aux_weights(self) -> dict[int, float]:
        return self.backbone.aux_weights

    @property
    def mines(self) -> bool:
        return self.backbone.mines

    @property
    def reads_regions(self) -> bool:
        return self.options.given

    @nn.nowrap
    def across_devices(self, axis_name: str) -> Network:
        return self.clone(axis_name=axis_name, backbone=self.backbone.across_devices(axis_name))

    @nn.nowrap
    def survey(self, xyz: Float[np.ndarray, "points 3"], key: UInt32[np.ndarray, " 2"]) -> Survey:
        return self.backbone.survey(xyz, key)

    @nn.nowrap
    def level_sizes(self, xyz: Float[np.ndarray, "points 3"], key: UInt32[np.ndarray, " 2"]) -> tuple[int, ...]:
        return self.backbone.level_sizes(xyz, key)

    @nn.nowrap
    def geometry(
        self,
        xyz: Float[AnyArray, "points 3"],
        valid: Bool[AnyArray, " points"],
        key: UInt32[AnyArray, " 2"],
        capacities: tuple[int, ...],
    ) -> Geometry:
        return self.backbone.geometry(xyz, valid, key, capacities)

    @nn.compact
    def __call__(self, features: Float[Array, "batch points channels"], geometry: Geometry, train: bool) -> Output:
        level = geometry.levels[0]
        given = None if geometry.regions is None else take(geometry.regions, level.source)
        inner = self.backbone(features, geometry, train)
        module = RegionModule(self.options, Mode(train, self.dtype, self.axis_name), name="regions")
        logits, fused, views = module(inner.features, inner.logits, level, given)
        return inner._replace(logits=logits, features=fused, views=inner.views | views, initial_logits=inner.logits)
