"""The IAF block and the multi-stage loss's heads, for any decoder that works from coarse to fine."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
from jaxtyping import Array, Float

from iaf_jax.models.contract import Geometry, example_uniform
from iaf_jax.models.iaf_net.focalisation import Focalisation, mine, mined_capacity
from iaf_jax.models.layers import Head
from iaf_jax.models.norm import Mode
from iaf_jax.ops import Indices, interpolate


def stage_weights(options: Any) -> dict[int, float]:
    return {depth: weight for depth, weight in enumerate(options.aux_weights) if weight}


@dataclass
class Supervision:
    """Lives for one call of a network, in whose scope it makes its layers."""

    options: Any  # With IAF-Net's `focalisation`, `mu`, `tau`, `random_fraction`, `aux_weights` and `dropout`.
    classes: int
    mode: Mode
    geometry: Geometry
    logits: dict[int, Float[Array, "batch _ classes"]] = field(default_factory=dict)
    views: dict[str, Indices] = field(default_factory=dict)

    def predict(self, y: Float[Array, "batch n c"], depth: int) -> None:
        """Gives a level its own classifier, if the loss or the next IAF block reads it."""
        if self.options.focalisation or depth in stage_weights(self.options):
            head = Head(self.classes, self.mode, dropout=self.options.dropout, name=f"head{depth + 1}")
            self.logits[depth] = head(y, self.geometry.levels[depth].valid, self.geometry.key)

    def focalise(
        self, y: Float[Array, "batch n c"], inputs: Float[Array, "batch n _"], neighbors: Indices, depth: int
    ) -> Float[Array, "batch n c"]:
        """Mines a level's hard points with the help of the coarser level's prediction, and attends to them."""
        options, level = self.options, self.geometry.levels[depth]
        if not options.focalisation:
            return y
        assert level.up is not None
        coarse = jax.vmap(interpolate)(jax.nn.log_softmax(self.logits[depth + 1]), level.up)
        mined = self.mined((inputs, coarse, y), neighbors, depth, options.tau)
        return Focalisation(self.mode, name=f"dec{depth + 1}")(y, coarse, level.valid, mined)

    def mined(
        self, signals: tuple[Float[Array, "batch n _"], ...], neighbors: Indices, depth: int, tau: float
    ) -> Indices:
        options, valid = self.options, self.geometry.levels[depth].valid
        draws = example_uniform(self.geometry.key, depth, (mined_capacity(valid.shape[1], tau),))
        choose: Callable[..., Indices] = partial(mine, mu=options.mu, tau=tau, random_fraction=options.random_fraction)
        self.views[f"mined{depth + 1}"] = mined = jax.vmap(choose)(signals, valid, neighbors, draws)
        return mined
