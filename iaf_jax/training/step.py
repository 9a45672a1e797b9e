"""One training step, as a pure function that computes the same on any number of devices."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from iaf_jax.data.classes import Groups
from iaf_jax.inputs.batches import Batch, geometry_of, initial_variables
from iaf_jax.models.contract import Network
from iaf_jax.runtime import devices
from iaf_jax.settings.schema import Settings
from iaf_jax.training.losses import likeliest, loss_share, right_classes, tilted, total
from iaf_jax.training.optimizer import build_optimizer, build_schedule


class State(NamedTuple):
    variables: Any  # Flax's `params` and `batch_stats`.
    optimizer: Any


class StepMetrics(NamedTuple):
    loss: Float[Array, ""]
    points: Int[Array, ""]
    overlap: Int[Array, "3 classes"]  # Of the labelled rows: those rightly given each class, given it, and truly of it.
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


def update(
    network: Network,
    settings: Settings,
    state: State,
    batch: Batch,
    class_weights: Float[Array, " classes"],
    ticks: Int[Array, ""],
    groups: Groups = (),
) -> tuple[State, StepMetrics]:
    geometry, params, optimizer = geometry_of(network, batch), state.variables["params"], state.optimizer
    if average := settings.optimizer.average:  # The stored weights are the average, which the trained ones lead.
        optimizer, lead = optimizer
        params = optax.tree.add(params, lead)

    def objective(params: Any) -> tuple[Array, tuple[Array, Any]]:
        variables = state.variables | {"params": params}
        output, statistics = network.apply(variables, batch.features, geometry, True, mutable="batch_stats")
        scored = tilted(output, class_weights) if settings.train.unbiased else output
        loss = loss_share(network, scored, geometry, batch.labels, class_weights, settings.train, groups)
        return loss, (output.logits, statistics)

    (loss, (logits, statistics)), gradients = jax.value_and_grad(objective, has_aux=True)(params)
    overlap = _overlap(logits, right_classes(geometry, batch.labels, 0, network.classes, groups))
    loss, gradients, points, overlap = total(network, (loss, gradients, batch.valid.sum(), overlap))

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
    return state, StepMetrics(loss, points, overlap, rate, norm, finite)


def compile_update(
    network: Network, settings: Settings, groups: Groups = ()
) -> Callable[..., tuple[State, StepMetrics]]:
    """`update` over all devices, for batches from `devices.shard`."""
    return devices.map_update(partial(update, network.across_devices(devices.AXIS), settings, groups=groups))


def _overlap(logits: Float[Array, "batch n classes"], right: Bool[Array, "batch n classes"]) -> Int[Array, "3 classes"]:
    predicted, truth, labelled, classes = (
        logits.argmax(axis=-1),
        likeliest(logits, right),
        right.any(axis=-1),
        right.shape[-1],
    )
    counted = (labelled & (predicted == truth), truth), (labelled, predicted), (labelled, truth)
    return jnp.stack([jnp.bincount(jnp.where(kept, x, classes).ravel(), length=classes) for kept, x in counted])
