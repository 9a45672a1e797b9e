"""The lean network: an encoder of neighbour exchanges on nested grids, and a decoder that sums its levels."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from iaf_jax.models.contract import Geometry, Level, Output, example_uniform
from iaf_jax.models.grid import GridNetwork
from iaf_jax.models.iaf_net.supervision import Supervision, stage_weights
from iaf_jax.models.layers import purpose_of, take
from iaf_jax.models.lean.blocks import Dense, Exchange, Mlp, local_shape, normalise, pool, with_flatness
from iaf_jax.models.lean.focus import LeanSupervision
from iaf_jax.models.lean.recipes import LeanOptions
from iaf_jax.models.norm import Mode

_INPUT_GAIN = 4  # Channels come with a spread of about a quarter.


class LeanNet(GridNetwork):
    options: LeanOptions

    @property
    def aux_weights(self) -> dict[int, float]:
        return stage_weights(self.options)

    @property
    def mines(self) -> bool:
        return self.options.focalisation

    @nn.compact
    def __call__(self, features: Float[Array, "batch points channels"], geometry: Geometry, train: bool) -> Output:
        options, levels, mode = self.options, geometry.levels, Mode(train, self.dtype, self.axis_name)
        inputs = [jnp.where(level.valid[..., None], take(features, level.source), 0) for level in levels]
        stages = (LeanSupervision if options.reach else Supervision)(options, self.classes, mode, geometry)
        skips = self._encode(inputs[0], geometry, mode)
        stages.predict(y := skips.pop(), len(skips))
        for depth, level in reversed(list(enumerate(levels[:-1]))):
            assert level.up is not None
            name, width = f"dec{depth + 1}", options.widths[depth]
            coarse = take(Dense(width, mode, name=f"{name}_coarse")(y), level.up.index[..., 0])
            y = jax.nn.relu(coarse + Dense(width, mode, bias=False, name=f"{name}_skip")(skips.pop()))
            if depth:  # It smooths the coarse voxels' edges. At the finest level that costs more than it gains.
                y = normalise(y + Exchange(options.voxel * 2**depth, mode, name=f"{name}_exchange")(y, level))
            y = stages.focalise(y, jnp.concatenate([level.xyz, inputs[depth]], axis=-1), level.neighbors, depth)
            stages.predict(y, depth)
        return Output(Dense(self.classes, mode, name="head")(y), y, stages.logits, jnp.zeros(()), stages.views)

    @nn.nowrap
    def _encode(self, x: Float[Array, "batch n c"], geometry: Geometry, mode: Mode) -> list[Float[Array, "batch _ _"]]:
        options, encoded = self.options, []

        def add(x: Array, block: nn.Module, *inputs: Array | Level) -> Array:
            """In training, each crop goes without the block now and then."""
            if not (mode.train and options.drop_path):
                return x + block(*inputs)
            kept = example_uniform(geometry.key, purpose_of(block), (1, 1)) >= options.drop_path
            return x + block(*inputs) * (kept / (1 - options.drop_path))

        for depth, (level, width) in enumerate(zip(geometry.levels, options.widths, strict=True)):
            name, unit = f"enc{depth + 1}", options.voxel * 2**depth
            shape = with_flatness(local_shape(level, unit)) if options.flatness else local_shape(level, unit)
            if level.down is None:
                x = Mlp(width, width, mode, name=f"{name}_embed")(jnp.concatenate([_INPUT_GAIN * x, shape], axis=-1))
            else:
                shape = Dense(options.widths[0], mode, name=f"{name}_shape")(shape, rectified=True)
                x = Dense(width, mode, name=f"{name}_embed")(jnp.concatenate([pool(x, level.down), shape], axis=-1))
            for number in range(1, options.blocks[depth] + 1):
                x = add(x, Exchange(unit, mode, name=f"{name}_exchange{number}"), x, level)
                if number % 2 == 0:
                    x = add(x, Mlp(width, 2 * width, mode, normalised=True, name=f"{name}_mlp{number}"), x)
            encoded.append(x := normalise(x))
        return encoded
