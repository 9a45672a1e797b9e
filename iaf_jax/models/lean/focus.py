"""IAF-Net's block in the lean network's own terms. docs/models.md says how it differs from the paper's, and why."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from iaf_jax.models.contract import Level
from iaf_jax.models.iaf_net.supervision import Supervision, stage_weights
from iaf_jax.models.layers import take
from iaf_jax.models.lean.blocks import Dense, Mlp, in_two_parts, normalise
from iaf_jax.models.norm import Mode
from iaf_jax.ops import Indices, attention

# Each head's reach along x, y and z, as shares of `model.reach`: one looks up and down, the other around. Reaches
# that were left free to learn settled near these.
_SHAPES = np.array([[0.35, 0.35, 1.1], [1.0, 1.0, 0.2]], np.float32)
_PAPERS_TAU = 4


def nearby_attention(
    queries: Float[Array, "n d"],
    at: Float[Array, "n 3"],
    keys: Float[Array, "m d"],
    values: Float[Array, "m c"],
    places: Float[Array, "m 3"],
    valid: Bool[Array, " m"],
) -> Float[Array, "n c_and_3"]:
    """Attention whose logits fall by the squared distance from `at` to `places`. The mean offset follows the values.

    Of -|a - p|² = 2a·p - |p|² - |a|², softmax ignores the last term, and the others join the product as columns.
    """
    (a, a_rest), (p, p_rest) = in_two_parts(at), in_two_parts(places)
    squares = in_two_parts(-jnp.square(places).sum(axis=-1, keepdims=True))
    dtype, width = queries.dtype, values.shape[1]
    joined = (
        [queries, 2 * a, 2 * a_rest, 2 * a, 2 * a_rest, jnp.ones((len(at), 2))],
        [keys, p, p, p_rest, p_rest, *squares],
        [values, p, p_rest],
    )
    attended = attention(*(jnp.concatenate(parts, axis=-1, dtype=dtype) for parts in joined), valid)
    offsets = attended[:, width:-3] + attended[:, -3:] - at
    return jnp.concatenate([attended[:, :width], jnp.where(valid.any(), offsets, 0)], axis=-1)


class Focus(nn.Module):
    """Updates every point from the mined ones near it."""

    reach: float
    mode: Mode

    @nn.compact
    def __call__(
        self, y: Float[Array, "batch n c"], coarse: Float[Array, "batch n classes"], level: Level, mined: Indices
    ) -> Float[Array, "batch n c"]:
        width, mode, heads = y.shape[-1], self.mode, len(_SHAPES)
        each = max(16, width // 8)
        hard = jnp.concatenate([take(y, mined.index), 2 * take(coarse, mined.index)], axis=-1)
        hard = normalise(Dense(width, mode, name="mined")(hard, rectified=True))
        queries, keys, values = (
            jnp.split(Dense(heads * each, mode, name=name)(rows).astype(mode.dtype), heads, axis=-1)
            for name, rows in (("query", y), ("key", hard), ("value", hard))
        )
        attended = []
        for head, shape in enumerate(_SHAPES):
            at = level.xyz / (self.reach * shape[None, None])
            clouds = queries[head] * each**-0.5, at, keys[head], values[head], take(at, mined.index), mined.valid
            attended.append(jax.lax.map(lambda cloud: nearby_attention(*cloud), clouds))
        gain = self.param("gain", nn.initializers.constant(0.3), (width,), jnp.float32)
        y += gain[None, None] * Dense(width, mode, name="project")(jnp.concatenate(attended, axis=-1))
        return normalise(y + Mlp(width, width, mode, normalised=True, name="out")(y))


class LeanSupervision(Supervision):
    """It leaves out the finest level, which would cost more than all the others, unless there is no other."""

    @property
    def _finest(self) -> int:
        return min(1, len(self.geometry.levels) - 2)

    def predict(self, y: Float[Array, "batch n c"], depth: int) -> None:
        if (self.options.focalisation and depth > self._finest) or depth in stage_weights(self.options):
            self.logits[depth] = Dense(self.classes, self.mode, name=f"head{depth + 1}")(y)

    def focalise(
        self, y: Float[Array, "batch n c"], inputs: Float[Array, "batch n _"], neighbors: Indices, depth: int
    ) -> Float[Array, "batch n c"]:
        options, level = self.options, self.geometry.levels[depth]
        if not options.focalisation or depth < self._finest:
            return y
        assert level.up is not None
        coarse = take(jax.nn.softmax(self.logits[depth + 1]), level.up.index[..., 0])
        # A level has a quarter of the last one's points, so each mines about as many.
        tau = max(options.tau / 4 ** (depth - self._finest), min(options.tau, _PAPERS_TAU))
        mined = self.mined((inputs, coarse, y), neighbors, depth, tau)
        if depth == 1 and level.down:  # Pictures show the finest level.
            self.views["mined1"] = Indices(take(level.down.index[..., 0], mined.index), mined.valid)
        return Focus(options.reach, self.mode, name=f"dec{depth + 1}_focus")(y, coarse, level, mined)
