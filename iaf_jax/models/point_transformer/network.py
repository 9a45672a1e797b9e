"""Vector attention among nearest neighbours."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt32

from iaf_jax.models.contract import Geometry, Level, Network, Output
from iaf_jax.models.layers import Head, Linear, Unit, flatten, masked_max, neighbor_rows, project, take, weight_init
from iaf_jax.models.memory import over_neighborhoods
from iaf_jax.models.norm import BatchNorm, Mode
from iaf_jax.models.point_transformer.recipes import PointTransformerOptions
from iaf_jax.models.pyramid import fps_capacities, fps_overflow, fps_pyramid
from iaf_jax.ops import Indices, gather, interpolate, knn, three_nearest
from iaf_jax.ops.arrays import AnyArray
from iaf_jax.ops.softmax_pool import softmax_pool


class AttentionBlock(nn.Module):
    share: int
    mode: Mode

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch n c"], offsets: Float[Array, "batch n k 3"], level: Level
    ) -> Float[Array, "batch n c"]:
        mode, (count, k), width = self.mode, offsets.shape[1:3], x.shape[-1]
        groups = width // self.share
        y = Unit(width, mode, name="in")(x, level.valid)
        queries, keys, values = (Linear(width, mode, name=name)(y) for name in ("query", "key", "value"))

        def attend(module: nn.Module, rows: tuple[Array, ...]) -> Array:
            queries, offsets, near, valid = rows
            position = Unit(3, mode, bias=True, name="position1", parent=module)(offsets, valid)
            position = Linear(width, mode, name="position2", parent=module)(position)
            scores = gather(flatten(keys), near) - queries[:, None] + position
            scores = BatchNorm(mode, slope=0, name="relation", parent=module)(scores, valid)
            scores = Unit(groups, mode, bias=True, name="score1", parent=module)(scores, valid)
            scores = Linear(groups, mode, name="score2", parent=module)(scores)
            return softmax_pool(scores, gather(flatten(values), near) + position, valid)

        rows = (queries, offsets, *neighbor_rows(level.neighbors, count))
        y = over_neighborhoods(self, attend, rows, mode=mode, values_per_row=k * width)
        y = BatchNorm(mode, slope=0, name="attended")(y, level.valid)
        return jax.nn.relu(x + Unit(width, mode, slope=1, name="out")(y, level.valid))


class TransitionDown(nn.Module):
    """A max over each coarse point's neighbours in the finer level."""

    width: int
    mode: Mode

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch fine c"], offsets: Float[Array, "batch n k 3"], down: Indices
    ) -> Float[Array, "batch n width"]:
        weight = self.param("weight", weight_init, (3 + x.shape[-1], self.width), jnp.float32)
        projected = flatten(project(x, weight[3:], self.mode))  # Once per point, not once per edge.

        def pool(module: nn.Module, rows: tuple[Array, ...]) -> Array:
            offsets, near, valid = rows
            edges = gather(projected, near) + project(offsets, weight[:3], self.mode)
            return masked_max(BatchNorm(self.mode, slope=0, name="norm", parent=module)(edges, valid), valid)

        rows = (offsets, *neighbor_rows(down, x.shape[1]))
        return over_neighborhoods(self, pool, rows, mode=self.mode, values_per_row=offsets.shape[2] * self.width)


class PointTransformer(Network):
    options: PointTransformerOptions

    @nn.nowrap
    def level_sizes(self, xyz: Float[np.ndarray, "points 3"], key: UInt32[np.ndarray, " 2"]) -> tuple[int, ...]:
        return fps_capacities(len(xyz), len(self.options.widths))

    @nn.nowrap
    def geometry(
        self,
        xyz: Float[AnyArray, "points 3"],
        valid: Bool[AnyArray, " points"],
        key: UInt32[AnyArray, " 2"],
        capacities: tuple[int, ...],
    ) -> Geometry:
        pyramid, levels = fps_pyramid(xyz, valid, capacities), []
        for depth, ((points, kept, source), k) in enumerate(zip(pyramid, self.options.neighbors, strict=True)):
            down = knn(*pyramid[depth - 1][:2], k=k, queries=points, query_valid=kept) if depth else None
            coarser = pyramid[depth + 1][:2] if depth + 1 < len(pyramid) else None
            up = three_nearest(*coarser, points, kept, squared=False) if coarser else None
            levels.append(Level(points, kept, source, knn(points, kept, k=k), down, up))
        return Geometry(tuple(levels), levels[0].source, fps_overflow(valid, capacities), key)

    @nn.compact
    def __call__(self, features: Float[Array, "batch points channels"], geometry: Geometry, train: bool) -> Output:
        options, levels, mode = self.options, geometry.levels, Mode(train, self.dtype, self.axis_name)

        def offsets(depth: int, among: Level, neighbors: Indices) -> Array:
            unit = options.spacing * 2**depth if options.spacing else 1
            return (take(among.xyz, neighbors.index) - levels[depth].xyz[:, :, None]) / unit

        inside = [offsets(depth, level, level.neighbors) for depth, level in enumerate(levels)]
        x = jnp.where(levels[0].valid[..., None], jnp.concatenate([levels[0].xyz, features], axis=-1), 0)
        skips = []
        for depth, (level, width) in enumerate(zip(levels, options.widths, strict=True)):
            name = f"enc{depth + 1}"
            if level.down is None:
                x = Unit(width, mode, name=f"{name}_down")(x, level.valid)
            else:
                across = offsets(depth, levels[depth - 1], level.down)
                x = TransitionDown(width, mode, name=f"{name}_down")(x, across, level.down)
            for number in range(1, options.blocks[depth] + 1):
                x = AttentionBlock(options.share, mode, name=f"{name}_block{number}")(x, inside[depth], level)
            skips.append(x)
        for depth in reversed(range(len(levels))):
            level, width, name = levels[depth], options.widths[depth], f"dec{depth + 1}"
            if level.up is None:
                count = jnp.maximum(level.valid.sum(axis=1), 1)[:, None, None]
                mean = jnp.where(level.valid[..., None], x, 0).sum(axis=1, keepdims=True) / count
                mean = jax.nn.relu(Linear(width, mode, name=f"{name}_mean")(mean))
                x = jnp.concatenate([x, jnp.broadcast_to(mean, x.shape)], axis=-1)
                x = Unit(width, mode, bias=True, name=f"{name}_join")(x, level.valid)
            else:
                coarse = Unit(width, mode, bias=True, name=f"{name}_coarse")(x, levels[depth + 1].valid)
                skip = Unit(width, mode, bias=True, name=f"{name}_skip")(skips[depth], level.valid)
                x = skip + jax.vmap(interpolate)(coarse, level.up)
            x = AttentionBlock(options.share, mode, name=f"{name}_block1")(x, inside[depth], level)
        logits = Head(self.classes, mode, options.widths[0], name="head")(x, levels[0].valid, geometry.key)
        return Output(logits, x, {}, jnp.zeros(()), {})
