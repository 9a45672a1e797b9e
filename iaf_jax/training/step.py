"""One training step, as a pure function that computes the same on any number of devices."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from iaf_jax.data.classes import IGNORED
from iaf_jax.inputs.batches import Batch, geometry_of, initial_variables
from iaf_jax.models import build_network
from iaf_jax.models.contract import Geometry, Network, Output
from iaf_jax.models.layers import take
from iaf_jax.runtime import devices
from iaf_jax.settings.schema import Settings
from iaf_jax.training.optimizer import build_optimizer, build_schedule


class State(NamedTuple):
    variables: Any  # Flax's `params` and `batch_stats`.
    optimizer: Any


class StepMetrics(NamedTuple):
    loss: Float[Array, ""]
    correct: Int[Array, ""]
    labelled: Int[Array, ""]
    rate: Float[Array, ""]
    gradient_norm: Float[Array, ""]
    finite: Bool[Array, ""]  # Otherwise the step left the state as it was.


def initial_state(network: Network, settings: Settings, batch: Batch, seed: int | Int[Array, ""]) -> State:
    variables = initial_variables(network, batch, seed)
    optimizer = build_optimizer(settings.optimizer).init(params := variables["params"])
    return State(variables, (optimizer, optax.tree.zeros_like(params)) if settings.optimizer.average else optimizer)


def compile_initial_state(network: Network, settings: Settings) -> Callable[[Batch, int], State]:
    """`initial_state`, with a copy on each device."""
    return jax.jit(partial(initial_state, network, settings), out_shardings=devices.replicated())


def level_labels(geometry: Geometry, labels: Int[Array, "batch points"], depth: int) -> Int[Array, "batch n"]:
    level = geometry.levels[depth]
    return jnp.where(level.valid, take(labels, level.source), IGNORED)


def loss_share(
    network: Network,
    output: Output,
    geometry: Geometry,
    labels: Int[Array, "batch points"],
    class_weights: Float[Array, " classes"],
    smoothing: float = 0.0,
    dice: float = 0.0,
) -> Float[Array, ""]:
    """This device's part of the multi-stage loss: the parts of all devices add up to it."""

    def cross_entropy(logits: Array, depth: int) -> Array:
        truth = level_labels(geometry, labels, depth)
        labelled = truth != IGNORED
        weights = jnp.where(labelled, class_weights[truth], 0)
        targets = optax.smooth_labels(jax.nn.one_hot(truth, logits.shape[-1], dtype=logits.dtype), smoothing)
        losses = optax.softmax_cross_entropy(jnp.where(labelled[..., None], logits, 0), targets)
        return (weights * losses).sum() / jnp.maximum(_total(network, weights.sum()), 1e-6)

    stages = (weight * cross_entropy(output.aux_logits[depth], depth) for depth, weight in network.aux_weights.items())
    initial = 0 if output.initial_logits is None else cross_entropy(output.initial_logits, 0)
    overlap = dice and dice * _dice_share(network, output.logits, level_labels(geometry, labels, 0))
    return cross_entropy(output.logits, 0) + initial + sum(stages) + overlap + output.penalty


def tilted(output: Output, class_weights: Float[Array, " classes"]) -> Output:
    """A weighted loss wants each probability multiplied by its weight. Done here, the network need not learn it."""
    tilt = partial(jax.tree.map, lambda logits: logits + jnp.log(class_weights)[None, None])
    return output._replace(
        logits=tilt(output.logits), aux_logits=tilt(output.aux_logits), initial_logits=tilt(output.initial_logits)
    )


def _dice_share(network: Network, logits: Float[Array, "batch n classes"], truth: Int[Array, "batch n"]) -> Array:
    """One less the soft Dice score, averaged over the classes in the global batch. Like mIoU, it ignores their size."""
    labelled = (truth != IGNORED)[..., None]
    predicted = jnp.where(labelled, jax.nn.softmax(jnp.where(labelled, logits, 0)), 0)
    actual = jax.nn.one_hot(truth, logits.shape[-1], dtype=logits.dtype)
    both, claimed, present = _total(network, [x.sum(axis=(0, 1)) for x in (predicted * actual, predicted, actual)])
    losses = jnp.where(present > 0, 1 - 2 * both / jnp.maximum(claimed + present, 1), 0)
    return losses.sum() / jnp.maximum((present > 0).sum(), 1) / _total(network, 1)


def update(
    network: Network,
    settings: Settings,
    state: State,
    batch: Batch,
    class_weights: Float[Array, " classes"],
    ticks: Int[Array, ""],
) -> tuple[State, StepMetrics]:
    geometry, params, optimizer = geometry_of(network, batch), state.variables["params"], state.optimizer
    if average := settings.optimizer.average:  # The stored weights are the average, which the trained ones lead.
        optimizer, lead = optimizer
        params = optax.tree.add(params, lead)

    def objective(params: Any) -> tuple[Array, tuple[Array, Any]]:
        variables = state.variables | {"params": params}
        output, statistics = network.apply(variables, batch.features, geometry, True, mutable="batch_stats")
        smoothing, dice = settings.train.label_smoothing, settings.train.dice
        scored = tilted(output, class_weights) if settings.train.unbiased else output
        loss = loss_share(network, scored, geometry, batch.labels, class_weights, smoothing, dice)
        return loss, (output.logits, statistics)

    (loss, (logits, statistics)), gradients = jax.value_and_grad(objective, has_aux=True)(params)
    truth = level_labels(geometry, batch.labels, 0)
    counts = (logits.argmax(axis=-1) == truth).sum(), (truth != IGNORED).sum()
    loss, gradients, (correct, labelled) = _total(network, (loss, gradients, counts))

    rate, norm = jnp.asarray(build_schedule(settings.optimizer)(ticks)), optax.tree.norm(gradients)
    direction, optimizer = build_optimizer(settings.optimizer).update(gradients, optimizer, params)
    params = optax.apply_updates(params, optax.tree.scale(-rate, direction))
    if average:
        lead = optax.tree.scale(average, optax.tree.sub(params, state.variables["params"]))
        params, optimizer = optax.tree.sub(params, lead), (optimizer, lead)
    finite = jnp.isfinite(loss) & jnp.isfinite(norm)
    # Flax returns an empty `batch_stats` for a network that has none, which would change the state's structure.
    variables = {name: statistics.get(name, old) for name, old in state.variables.items()} | {"params": params}
    state = optax.tree.where(finite, State(variables, optimizer), state)
    return state, StepMetrics(loss, correct, labelled, rate, norm, finite)


def compile_update(network: Network, settings: Settings) -> Callable[..., tuple[State, StepMetrics]]:
    """`update` over all devices, for batches from `devices.shard`."""
    network = build_network(network.options, network.classes, network.dtype, devices.AXIS)
    return devices.map_update(partial(update, network, settings))


def _total(network: Network, values: Any) -> Any:
    return values if network.axis_name is None else jax.lax.psum(values, network.axis_name)
