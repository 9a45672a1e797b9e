"""A residual U-Net of sparse convolutions."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from iaf_jax import ops
from iaf_jax.models.contract import Geometry, Level, Output
from iaf_jax.models.grid import GridNetwork
from iaf_jax.models.layers import Linear, Unit, flat_index, flatten, take
from iaf_jax.models.memory import call_sparingly
from iaf_jax.models.minkunet.recipes import MinkUNetOptions
from iaf_jax.models.norm import BatchNorm, Mode
from iaf_jax.ops.arrays import AnyArray, namespace
from iaf_jax.ops.voxels import Pyramid, sorted_kernel_map

_weight_init = nn.initializers.he_normal()


class KernelMaps(NamedTuple):
    """Built once per level and shared by all its convolutions. An index past the end means no voxel."""

    taps: Int[AnyArray, "*batch n 27"]
    stem_taps: Int[AnyArray, "*batch n taps"] | None  # Only at the first level, and only if its kernel differs.
    nesting: ops.Nesting | None  # With the finer level.


def _across_batch(index: Int[Array, "batch n *taps"], rows: int) -> Int[Array, "rows *taps"]:
    """Makes one map of the clouds' maps, so that a batch is one large convolution."""
    return flatten(jnp.where(index < rows, flat_index(index, rows), len(index) * rows))


class ConvUnit(nn.Module):
    """A sparse convolution, BatchNorm and, if `slope` is 0, a ReLU."""

    width: int
    taps: int
    convolve: Callable[..., Array]
    mode: Mode
    slope: float = 0.0

    @nn.compact
    def __call__(
        self, x: Float[Array, "m a"], links: Array | ops.Nesting, valid: Bool[Array, " n"]
    ) -> Float[Array, "n width"]:
        weight = self.param("weight", _weight_init, (self.taps * x.shape[-1], self.width), jnp.float32)
        norm = BatchNorm(self.mode, self.slope)
        nn.share_scope(self, norm)
        return norm(self.convolve(x.astype(self.mode.dtype), weight, links), valid)


class ResidualBlock(nn.Module):
    width: int
    mode: Mode

    @nn.compact
    def __call__(
        self, x: Float[Array, "n a"], taps: Int[Array, "n 27"], valid: Bool[Array, " n"]
    ) -> Float[Array, "n width"]:
        y = ConvUnit(self.width, 27, ops.submanifold_conv, self.mode, name="conv1")(x, taps, valid)
        y = ConvUnit(self.width, 27, ops.submanifold_conv, self.mode, slope=1, name="conv2")(y, taps, valid)
        if x.shape[-1] != self.width:
            x = Unit(self.width, self.mode, slope=1, name="shortcut")(x, valid)
        return jax.nn.relu(x + y)


class MinkUNet(GridNetwork):
    options: MinkUNetOptions

    @property
    def depth(self) -> int:
        return len(self.options.widths) // 2 + 1

    @nn.nowrap
    def link(self, xyz: Float[AnyArray, "points 3"], pyramid: Pyramid) -> list[Level]:
        xp, options, levels = namespace(xyz), self.options, list[Level]()
        for depth, (voxels, nesting) in enumerate(pyramid):
            source = ops.gather(levels[-1].source, voxels.first) if depth else voxels.first
            wide_stem = depth == 0 and options.stem_kernel != 3
            stem_taps = sorted_kernel_map(voxels.cells, voxels.valid, size=options.stem_kernel) if wide_stem else None
            maps = KernelMaps(sorted_kernel_map(voxels.cells, voxels.valid, size=3), stem_taps, nesting)
            centers = (voxels.cells.astype(xyz.dtype) + 0.5) * (options.voxel * 2**depth)
            centers, no_slots = xp.where(voxels.valid[:, None], centers, 0), xp.zeros((len(source), 0), xp.int32)
            levels.append(Level(centers, voxels.valid, source, ops.Indices(no_slots, no_slots > 0), extra=maps))
        return levels

    @nn.compact
    def __call__(self, features: Float[Array, "batch points channels"], geometry: Geometry, train: bool) -> Output:
        options, levels = self.options, geometry.levels
        mode, top = Mode(train, self.dtype, self.axis_name, options.momentum), len(levels) - 1
        rows = [level.valid.shape[1] for level in levels]
        valid = [flatten(level.valid) for level in levels]
        taps = [_across_batch(level.extra.taps, count) for level, count in zip(levels, rows, strict=True)]

        def nesting(depth: int) -> ops.Nesting:
            children, octants = levels[depth].extra.nesting
            return ops.Nesting(_across_batch(children, rows[depth - 1]), _across_batch(octants, 8 * rows[depth]))

        def blocks(x: Array, stage: int, depth: int, name: str) -> Array:
            for number in range(1, options.blocks[stage] + 1):
                block = ResidualBlock(options.widths[stage], mode, name=f"{name}_block{number}")
                x = call_sparingly(block, x, taps[depth], valid[depth], mode=mode, values=len(x) * block.width)
            return x

        x = jnp.where(valid[0][:, None], flatten(take(features, levels[0].source)), 0)
        stem_taps = taps[0] if options.stem_kernel == 3 else _across_batch(levels[0].extra.stem_taps, rows[0])
        stem = ConvUnit(options.stem_width, options.stem_kernel**3, ops.submanifold_conv, mode, name="stem_conv")
        x, skips = stem(x, stem_taps, valid[0]), []
        for depth in range(1, top + 1):
            skips.append(x)
            down = ConvUnit(x.shape[-1], 8, ops.strided_conv, mode, name=f"enc{depth + 1}_down")
            x = blocks(down(x, nesting(depth), valid[depth]), depth - 1, depth, f"enc{depth + 1}")
        for stage, depth in enumerate(reversed(range(top)), top):
            up = ConvUnit(options.widths[stage], 8, ops.transposed_conv, mode, name=f"dec{depth + 1}_up")
            x = jnp.concatenate([up(x, nesting(depth + 1), valid[depth]), skips.pop()], axis=-1)
            x = blocks(x, stage, depth, f"dec{depth + 1}")
        x = x.reshape(*levels[0].valid.shape, -1)
        return Output(Linear(self.classes, mode, name="head_out")(x), x)
