"""IAF-Net's encoder, decoder and heads, put together."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt32

from iaf_jax.models.contract import Geometry, Level, Network, Output
from iaf_jax.models.iaf_net.correlations import Correlations
from iaf_jax.models.iaf_net.encoder import Aggregation, GlobalBranch, eigen_scale, nearest_few
from iaf_jax.models.iaf_net.recipes import IafNetOptions
from iaf_jax.models.iaf_net.supervision import Supervision, stage_weights
from iaf_jax.models.layers import Head, Unit, take
from iaf_jax.models.norm import Mode
from iaf_jax.models.pyramid import fps_capacities, fps_overflow, fps_pyramid
from iaf_jax.ops import Indices, interpolate, knn, three_nearest
from iaf_jax.ops.arrays import AnyArray


class IafNet(Network):
    """Layer names count levels from 1, the finest, as the paper does."""

    options: IafNetOptions

    @property
    def aux_weights(self) -> dict[int, float]:
        return stage_weights(self.options)

    @property
    def mines(self) -> bool:
        return self.options.focalisation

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
        for depth, ((points, kept, source), sizes) in enumerate(zip(pyramid, self.options.scales, strict=True)):
            neighbors = knn(points, kept, k=max(sizes))
            up = three_nearest(*pyramid[depth + 1][:2], points, kept) if depth + 1 < len(pyramid) else None
            scales = tuple(eigen_scale(points, kept, neighbors, k, self.options.sort_eigenvalues) for k in sizes)
            levels.append(Level(points, kept, source, neighbors, up=up, extra=scales))
        return Geometry(tuple(levels), levels[0].source, fps_overflow(valid, capacities), key)

    @nn.compact
    def __call__(self, features: Float[Array, "batch points channels"], geometry: Geometry, train: bool) -> Output:
        options, levels, mode = self.options, geometry.levels, Mode(train, self.dtype, self.axis_name)
        channels = [jnp.where(level.valid[..., None], take(features, level.source), 0) for level in levels]
        inputs = [jnp.concatenate([level.xyz, own], axis=-1) for level, own in zip(levels, channels, strict=True)]
        encoded = self._encode(channels, levels, mode)
        stages, top = Supervision(options, self.classes, mode, geometry), len(levels) - 1
        stages.predict(encoded[top], top)
        y = jnp.concatenate([inputs[top], encoded[top]], axis=-1)
        summary = GlobalBranch(options.widths[top], mode, name="global")(y, levels[top].valid)
        y = jnp.concatenate([jnp.repeat(summary[:, None], y.shape[1], axis=1), y], axis=-1)
        for depth in reversed(range(top)):
            level, name = levels[depth], f"dec{depth + 1}"
            assert level.up is not None
            y = jnp.concatenate([inputs[depth], encoded[depth], jax.vmap(interpolate)(y, level.up)], axis=-1)
            y = Unit(options.widths[depth + 1], mode, bias=True, name=f"{name}_mlp1")(y, level.valid)
            y = Unit(options.widths[depth], mode, bias=True, name=f"{name}_mlp2")(y, level.valid)
            y = stages.focalise(y, inputs[depth], self._first_scale(geometry, depth), depth)
            stages.predict(y, depth)
        if options.correlations:
            sampled = levels[options.context_level - 1]
            context = Indices(sampled.source, sampled.valid)
            y = Correlations(mode, name="correlations")(y, levels[0].valid, self._first_scale(geometry, 0), context)
        logits = Head(self.classes, mode, dropout=options.dropout, name="head")(y, levels[0].valid, geometry.key)
        return Output(logits, y, stages.logits, jnp.zeros(()), stages.views)

    @nn.nowrap
    def _encode(self, channels: list[Array], levels: tuple[Level, ...], mode: Mode) -> list[Array]:
        encoded: list[Array] = []
        for depth, (level, width) in enumerate(zip(levels, self.options.widths, strict=True)):
            x = encoded[-1] if encoded else None
            if x is not None:
                x = take(x, level.source) if depth == 1 else x[:, : level.valid.shape[1]]  # See `fps_pyramid`.
            unit = self.options.spacing and self.options.spacing * 2**depth
            block = partial(Aggregation, width, self.options.pooling == "attentive", unit, mode)
            scales = [
                block(name=f"enc{depth + 1}_scale{number}")(x, channels[depth], level, scale)
                for number, scale in enumerate(level.extra, 1)
            ]
            encoded.append(sum(scales[1:], scales[0]))
        return encoded

    @nn.nowrap
    def _first_scale(self, geometry: Geometry, depth: int) -> Indices:
        return nearest_few(geometry.levels[depth].neighbors, self.options.neighbors[depth][0])
