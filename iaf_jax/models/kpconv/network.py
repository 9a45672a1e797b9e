"""KP-FCNN: the segmentation network of kernel point convolutions."""

from collections.abc import Iterator
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt32

from iaf_jax import ops
from iaf_jax.models.contract import Geometry, Level, Network, Output
from iaf_jax.models.kpconv.convolution import DEFORMED_RADIUS, RADIUS, KPConv
from iaf_jax.models.kpconv.recipes import KPConvOptions
from iaf_jax.models.layers import Linear, Unit, flatten, neighbor_rows, take
from iaf_jax.models.norm import BatchNorm, Mode, leaky_relu
from iaf_jax.ops.arrays import AnyArray, namespace, segment_mean, with_zero_row
from iaf_jax.ops.knn import offsets_by_axis

SLOPE = 0.1


class Bottleneck(nn.Module):
    width: int
    grid: float
    kernel_size: int
    deformable: bool
    mode: Mode
    strided: bool = False

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch m c"], among: Level, level: Level
    ) -> tuple[Float[Array, "batch n width"], Float[Array, ""]]:
        """Goes from the rows of `among` to those of `level`. Also returns this device's share of the regulariser."""
        mode, neighbors = self.mode, level.down if self.strided else level.neighbors
        assert neighbors is not None
        y = Unit(self.width // 4, mode, SLOPE, name="in")(x, among.valid)
        convolve = KPConv(self.width // 4, self.grid, self.kernel_size, mode, self.deformable, name="conv")
        y, strain = convolve(y, _offsets(among, level, neighbors), neighbors)
        y = BatchNorm(mode, SLOPE, name="conv_norm")(y, level.valid)
        y = Unit(self.width, mode, slope=1, name="out")(y, level.valid)
        if self.strided:
            # An empty slot counts as 0, as in the authors' code.
            source, (near, found) = with_zero_row(flatten(x)), neighbor_rows(neighbors, x.shape[1])
            x = ops.neighbor_max(source, flatten(jnp.where(found, near, len(source) - 1))).reshape(*y.shape[:2], -1)
        if x.shape[-1] != self.width:
            x = Unit(self.width, mode, slope=1, name="shortcut")(x, level.valid)
        rows = mode.total(level.valid.sum()) if self.deformable and mode.train else level.valid.sum()
        return leaky_relu(x + y, SLOPE), strain.sum() / jnp.maximum(rows, 1)


def _offsets(among: Level, level: Level, neighbors: ops.Indices) -> Float[Array, "batch n k 3"]:
    return take(among.xyz, neighbors.index) - level.xyz[:, :, None]


class KPConvNet(Network):
    options: KPConvOptions

    @nn.nowrap
    def level_sizes(self, xyz: Float[np.ndarray, "points 3"], key: UInt32[np.ndarray, " 2"]) -> tuple[int, ...]:
        roomy = (len(xyz),) * len(self.options.widths)
        return tuple(int(needed) for *_, needed in self._pyramid(xyz, np.ones(len(xyz), bool), key, roomy))

    @nn.nowrap
    def geometry(
        self,
        xyz: Float[AnyArray, "points 3"],
        valid: Bool[AnyArray, " points"],
        key: UInt32[AnyArray, " 2"],
        capacities: tuple[int, ...],
    ) -> Geometry:
        xp, pyramid, levels = namespace(xyz), list(self._pyramid(xyz, valid, key, capacities)), []

        def within_radius(depth: int, queries: AnyArray | None = None, asking: AnyArray | None = None) -> ops.Indices:
            points, kept = pyramid[depth][:2]
            near = ops.knn(points, kept, k=self.options.neighbors[depth], queries=queries, query_valid=asking)
            gaps = sum(map(xp.square, offsets_by_axis(points, points if queries is None else queries, near)))
            radius = (DEFORMED_RADIUS if self._is_deformable(depth) else RADIUS) * self._grid(depth)
            return ops.Indices(near.index, near.valid & (gaps < radius**2))

        for depth, (points, kept, source, _) in enumerate(pyramid):
            down, up = within_radius(depth - 1, points, kept) if depth else None, None
            if depth + 1 < len(pyramid):
                nearest, found = ops.knn(*pyramid[depth + 1][:2], k=1, queries=points, query_valid=kept)
                up = ops.Interpolation(nearest, found.astype(xyz.dtype))
            levels.append(Level(points, kept, source, within_radius(depth), down, up))
        overflow = (xp.stack([needed for *_, needed in pyramid]) > xp.asarray(capacities)).any()
        return Geometry(tuple(levels), levels[0].source, overflow, key)

    @nn.compact
    def __call__(self, features: Float[Array, "batch points channels"], geometry: Geometry, train: bool) -> Output:
        options, levels = self.options, geometry.levels
        mode, first = Mode(train, self.dtype, self.axis_name, options.momentum), levels[0]
        stem = KPConv(options.widths[0] // 2, options.voxel, options.kernel_points, mode, name="stem_conv")
        x, _ = stem(
            jnp.where(first.valid[..., None], features, 0), _offsets(first, first, first.neighbors), first.neighbors
        )
        x = BatchNorm(mode, SLOPE, name="stem_conv_norm")(x, first.valid)
        skips, penalty = [], jnp.zeros(())
        for depth, (level, width) in enumerate(zip(levels, options.widths, strict=True)):
            block = partial(
                Bottleneck, width, self._grid(depth), options.kernel_points, self._is_deformable(depth), mode
            )
            for number in range(1, options.blocks[depth] + 1):
                x, strain = block(name=f"enc{depth + 1}_block{number}")(x, level, level)
                penalty += strain
            if level.up is not None:
                skips.append(x)
                x, strain = block(strided=True, name=f"enc{depth + 1}_strided")(x, level, levels[depth + 1])
                penalty += strain
        for depth, level in reversed(list(enumerate(levels[:-1]))):
            assert level.up is not None
            x = jnp.concatenate([take(x, level.up.index[..., 0]), skips.pop()], axis=-1)
            x = Unit(options.widths[depth], mode, SLOPE, name=f"dec{depth + 1}_unary")(x, level.valid)
        hidden = leaky_relu(Linear(options.widths[0], mode, name="head_hidden")(x), SLOPE)
        return Output(Linear(self.classes, mode, name="head_out")(hidden), x, {}, penalty, {})

    @nn.nowrap
    def _grid(self, depth: int) -> float:
        return self.options.voxel * 2**depth

    @nn.nowrap
    def _is_deformable(self, depth: int) -> bool:
        return depth >= len(self.options.widths) - self.options.deformable_levels

    @nn.nowrap
    def _pyramid(
        self, xyz: AnyArray, valid: AnyArray, key: AnyArray, capacities: tuple[int, ...]
    ) -> Iterator[tuple[AnyArray, AnyArray, AnyArray, AnyArray]]:
        """Positions, validity, input rows and needed capacity. Each level holds the last one's barycentres."""
        xp = namespace(xyz)
        points, source = xp.where(valid[:, None], xyz, 0), xp.arange(len(xyz), dtype=xp.int32)
        yield points, valid, source, valid.sum()
        turn = _rotation(key).astype(xyz.dtype)
        for depth, capacity in enumerate(capacities[1:], 1):
            turned = sum(points[:, axis, None] * turn[axis, None] for axis in range(3))
            voxels = ops.voxelize(ops.cells_at(turned, valid, self._grid(depth)), valid, capacity=capacity)
            (points, valid), source = segment_mean(points, voxels.rows, capacity), ops.gather(source, voxels.first)
            yield points, valid, source, voxels.needed


def _rotation(key: UInt32[AnyArray, " 2"]) -> Float[AnyArray, "3 3"]:
    """Turns the subsampling grid, by the quaternion in a key's four halves. The zero key leaves it unturned."""
    xp = namespace(key)
    w, x, y, z = xp.concatenate([key >> 16, key & 0xFFFF]).astype(xp.int16).astype(xp.float32)
    w = w + 0.5
    rows = [
        [w * w + x * x - y * y - z * z, 2 * (x * y - w * z), 2 * (x * z + w * y)],
        [2 * (x * y + w * z), w * w - x * x + y * y - z * z, 2 * (y * z - w * x)],
        [2 * (x * z - w * y), 2 * (y * z + w * x), w * w - x * x - y * y + z * z],
    ]
    return xp.asarray(rows) / (w * w + x * x + y * y + z * z)
