"""Optax optimisers and schedules. Schedules read the run's progress, so they fit a limit in steps or in minutes."""

from functools import partial

import jax
import optax

from iaf_jax.settings.schema import Optimizer

TICKS = 1_000_000  # A whole run. Progress is an integer so that a decay falls on exactly the paper's step.


def build_schedule(settings: Optimizer) -> optax.Schedule:
    """The learning rate by progress in ticks."""
    rate, warmup = settings.rate, round(settings.warmup * TICKS)
    if settings.schedule == "cosine":
        decay = optax.cosine_decay_schedule(rate, TICKS, alpha=0.001)
    else:
        decay = optax.exponential_decay(rate, max(1, round(settings.decay_every * TICKS)), settings.decay, staircase=True)
    if not warmup:
        return decay
    ramp = optax.linear_schedule(0.01, 1.0, warmup)
    return lambda ticks: decay(ticks) * ramp(ticks)


def build_optimizer(settings: Optimizer) -> optax.GradientTransformation:
    """Turns gradients into the direction to descend. The step multiplies it by the rate."""
    if settings.kind == "sgd":
        return optax.chain(optax.add_decayed_weights(settings.weight_decay), optax.trace(settings.momentum))
    decay = optax.add_decayed_weights(settings.weight_decay, lambda params: jax.tree.map(lambda x: x.ndim > 1, params))
    adam = optax.scale_by_adam(b1=settings.momentum)
    if settings.kind == "adam":
        return optax.chain(adam, decay)
    as_matrices = partial(jax.tree.map, lambda _: optax.contrib.MuonDimensionNumbers())
    orthogonal = optax.contrib.scale_by_muon(beta=settings.momentum, weight_dimension_numbers=as_matrices)
    muon = optax.chain(orthogonal, _scale_to_adam())
    by_shape = partial(jax.tree.map, lambda x: "muon" if x.ndim == 2 and min(x.shape) >= 8 else "adam")
    return optax.chain(optax.partition({"muon": muon, "adam": adam}, by_shape), decay)


def _scale_to_adam() -> optax.GradientTransformation:
    """Gives an orthogonal update about the size of Adam's, so that one rate serves both."""
    return optax.stateless_with_tree_map(lambda update, _: update * 0.2 * max(update.shape) ** 0.5)
