"""Optax optimisers and schedules. Schedules read the run's progress, so they fit a limit in steps or in minutes."""

import math
from functools import partial
from typing import Any

import jax
import optax

from iaf_jax.settings.schema import Optimizer
from iaf_jax.training.progress import TICKS


def build_schedule(settings: Optimizer) -> optax.Schedule:
    """The learning rate by progress in ticks."""
    rate, period = settings.rate, max(1, round(settings.decay_every * TICKS))
    milestones = {round(share * TICKS): settings.decay for share in settings.milestones}
    decay = {
        "step": optax.exponential_decay(rate, period, settings.decay, staircase=True),
        "smooth": optax.exponential_decay(rate, period, settings.decay),
        "milestones": optax.piecewise_constant_schedule(rate, milestones),
        "poly": optax.polynomial_schedule(rate, 0.0, 0.9, TICKS),
        "cosine": optax.cosine_decay_schedule(rate, TICKS, alpha=0.001),
    }[settings.schedule]
    if not (warmup := round(settings.warmup * TICKS)):
        return decay
    ramp = optax.linear_schedule(1e-6, 1.0, warmup)
    return lambda ticks: decay(ticks) * ramp(ticks)


def build_optimizer(settings: Optimizer) -> optax.GradientTransformation:
    """Turns gradients into the direction to descend. The step multiplies it by the rate."""

    def scale_group(path: tuple, update: jax.Array) -> jax.Array:
        name = jax.tree_util.keystr(path)
        return update * math.prod(factor for part, factor in settings.rate_scales if part in name)

    def clip(gradients: Any, _: Any) -> Any:
        """Both kinds in one transformation, so that the optimiser's state has one structure."""
        for limit, clipping in ((settings.clip, optax.clip), (settings.clip_norm, optax.clip_by_global_norm)):
            gradients = clipping(limit).update(gradients, optax.EmptyState())[0] if limit else gradients
        return gradients

    groups = optax.stateless(lambda updates, _: jax.tree.map_with_path(scale_group, updates))
    return optax.chain(optax.stateless(clip), _direction(settings), groups)


def _direction(settings: Optimizer) -> optax.GradientTransformation:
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
