"""Mining indistinguishable points and attending to them: the paper's equations 4 to 9."""

from collections.abc import Sequence
from fractions import Fraction

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from iaf_jax.models.iaf_net.encoder import SLOPE
from iaf_jax.models.layers import Linear, Unit, take
from iaf_jax.models.norm import Mode
from iaf_jax.ops import Indices, attention, gather, top_k


def local_difference(x: Float[Array, "n c"], valid: Bool[Array, " n"], neighbors: Indices) -> Float[Array, " n"]:
    """The summed squared distance to each point's neighbours, scaled to [0, 1] over the cloud."""
    x = jax.lax.stop_gradient(x).astype(jnp.promote_types(x.dtype, jnp.float32))

    def add_slot(total: Array, slot: Indices) -> tuple[Array, None]:
        return total + jnp.where(slot.valid, jnp.square(gather(x, slot.index) - x).sum(axis=-1), 0), None

    total, _ = jax.lax.scan(add_slot, jnp.zeros(len(x), x.dtype), jax.tree.map(jnp.transpose, neighbors))
    above_lowest = jnp.where(valid, total - jnp.min(total, where=valid, initial=jnp.inf), 0)
    return above_lowest / jnp.maximum(above_lowest.max(), jnp.finfo(x.dtype).tiny)


def mined_capacity(rows: int, tau: float) -> int:
    return max(1, int(_share_of(rows, 1 / tau)))


def mine(
    signals: Sequence[Float[Array, "n _"]],
    valid: Bool[Array, " n"],
    neighbors: Indices,
    draws: Float[Array, " slots"],
    *,
    mu: Sequence[float],
    tau: float,
    random_fraction: float,
) -> Indices:
    """Chooses one valid point in `tau`: those whose signals differ most from their neighbours', then random ones.

    `draws` has one uniform number for each of the `mined_capacity` slots.
    """
    terms = [weight * local_difference(x, valid, neighbors) for weight, x in zip(mu, signals, strict=True) if weight]
    hardest = top_k(sum(terms, jnp.zeros(len(valid))), valid, k=len(draws))
    count = valid.sum()
    mined = _share_of(count, 1 / tau)
    top, random = jnp.maximum(_share_of(mined, 1 - random_fraction), 1), _share_of(mined, random_fraction)
    drawn = jnp.flatnonzero(valid, size=len(valid))[jnp.minimum((draws * count).astype(jnp.int32), count - 1)]
    slot = jnp.arange(len(draws))
    return Indices(jnp.where(slot < top, hardest.index, drawn), hardest.valid & (slot < top + random))


def _share_of(count: int | Int[Array, ""], share: float) -> int | Int[Array, ""]:
    """⌊count · share⌋ in integers, as in floats 0.7 · 10 may round below 7."""
    ratio = Fraction(share).limit_denominator(1000)
    return count * ratio.numerator // ratio.denominator


class NonLocal(nn.Module):
    """Single-head, unscaled attention. Its output starts at zero, so training phases it in."""

    mode: Mode

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch n c"],
        valid: Bool[Array, "batch n"],
        context: Float[Array, "batch m c"],
        context_valid: Bool[Array, "batch m"],
    ) -> Float[Array, "batch n c"]:
        width, dtype = x.shape[-1], self.mode.dtype
        inputs = {"query": x, "key": context, "value": context}
        projected = [Linear(width, self.mode, name=name)(rows).astype(dtype) for name, rows in inputs.items()]
        attended = jax.lax.map(lambda cloud: attention(*cloud), (*projected, context_valid))
        return Unit(width, self.mode, slope=1, bias=True, initial_scale=0, name="project")(attended, valid)


class Focalisation(nn.Module):
    """Updates every point from the mined ones."""

    mode: Mode

    @nn.compact
    def __call__(
        self,
        y: Float[Array, "batch n c"],
        log_probabilities: Float[Array, "batch n classes"],
        valid: Bool[Array, "batch n"],
        mined: Indices,
    ) -> Float[Array, "batch n c"]:
        width = y.shape[-1]
        hard = jnp.concatenate([take(y, mined.index), take(log_probabilities, mined.index)], axis=-1)
        hard = Unit(width, self.mode, SLOPE, name="mined")(hard, mined.valid)
        y += NonLocal(self.mode, name="attention")(y, valid, hard, mined.valid)
        return Unit(width, self.mode, SLOPE, name="out")(y, valid)
