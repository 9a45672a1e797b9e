"""The losses. Each device computes a share, and the shares add up to the loss of the global batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from iaf_jax.data.classes import IGNORED, Groups, membership
from iaf_jax.errors import UserError
from iaf_jax.models.contract import Geometry, Network, Output
from iaf_jax.models.layers import flatten, take
from iaf_jax.runtime.plugins import load_installed_plugins
from iaf_jax.settings.schema import Train

# Of the whole batch's logits, class numbers and labelled rows. The other rows hold zeros.
Loss = Callable[[Float[Array, "n classes"], Int[Array, " n"], Bool[Array, " n"]], Float[Array, ""]]

_PLAIN = Train(steps=1)
_registered: dict[str, Loss] = {}


def register_loss(name: str, loss: Loss) -> None:
    """Offers it to `train.own_loss`."""
    _registered[name] = loss


def find_loss(name: str) -> Loss:
    load_installed_plugins()
    if name not in _registered:
        raise UserError(f"`train.own_loss` is `{name}`, which nothing has registered. Pass its file as --plugin=FILE.")
    return _registered[name]


def loss_share(
    network: Network,
    output: Output,
    geometry: Geometry,
    labels: Int[Array, "batch points"],
    class_weights: Float[Array, " classes"],
    recipe: Train = _PLAIN,
    groups: Groups = (),
) -> Float[Array, ""]:
    """The cross-entropy of every head, the other losses of the last, and the network's penalty."""

    def cross_entropy(logits: Array, depth: int) -> Array:
        right = right_classes(geometry, labels, depth, network.classes, groups)
        return _cross_entropy_share(network, logits, right, class_weights, recipe, bool(groups))

    stages = (weight * cross_entropy(output.aux_logits[depth], depth) for depth, weight in network.aux_weights.items())
    initial = 0 if output.initial_logits is None else cross_entropy(output.initial_logits, 0)
    loss = recipe.cross_entropy * (cross_entropy(output.logits, 0) + initial + sum(stages))
    right = right_classes(geometry, labels, 0, network.classes, groups)
    if recipe.dice:
        loss += recipe.dice * _dice_share(network, output.logits, right, bool(groups))
    if recipe.lovasz:
        loss += recipe.lovasz * _whole_batch_share(network, lovasz_softmax, output.logits, right)
    if recipe.own_loss:
        loss += _whole_batch_share(network, find_loss(recipe.own_loss), output.logits, right)
    return loss + output.penalty


def right_classes(
    geometry: Geometry, labels: Int[Array, "batch points"], depth: int, classes: int, groups: Groups
) -> Bool[Array, "batch n classes"]:
    """For each row of a level: one class, several, or none if it has no label."""
    level = geometry.levels[depth]
    targets = jnp.where(level.valid, take(labels, level.source), IGNORED)[..., None]
    if not groups:
        return targets == jnp.arange(classes)[None, None]
    return jnp.asarray(membership(classes, groups))[targets[..., 0]] & (targets != IGNORED)


def likeliest(logits: Float[Array, "*rows classes"], right: Bool[Array, "*rows classes"]) -> Int[Array, "*rows"]:
    """Of the right classes, or 0 if there is none."""
    return jnp.where(right, logits, -jnp.inf).argmax(axis=-1)


def tilted(output: Output, class_weights: Float[Array, " classes"]) -> Output:
    """A weighted loss wants each probability multiplied by its weight. Done here, the network need not learn it."""
    tilt = partial(jax.tree.map, lambda logits: logits + jnp.log(class_weights)[None, None])
    return output._replace(
        logits=tilt(output.logits), aux_logits=tilt(output.aux_logits), initial_logits=tilt(output.initial_logits)
    )


def lovasz_softmax(
    logits: Float[Array, "n classes"], labels: Int[Array, " n"], labelled: Bool[Array, " n"]
) -> Float[Array, ""]:
    """Berman et al.'s (2018) extension of 1 - IoU to probabilities, averaged over the classes that are present."""
    actual = (labels[None] == jnp.arange(logits.shape[1])[:, None]) & labelled[None]
    errors = jnp.where(labelled[None], jnp.abs(actual - jax.nn.softmax(logits).T), 0)
    order = jnp.argsort(-jax.lax.stop_gradient(errors), axis=1)
    errors, actual = (jnp.take_along_axis(x, order, axis=1) for x in (errors, actual))
    sizes = actual.sum(axis=1, keepdims=True)
    lost = 1 - (sizes - actual.cumsum(axis=1)) / jnp.maximum(sizes + (~actual).cumsum(axis=1), 1)
    losses = (errors * jnp.diff(lost, axis=1, prepend=0)).sum(axis=1, keepdims=True)
    return jnp.where(sizes > 0, losses, 0).sum() / jnp.maximum((sizes > 0).sum(), 1)


def _cross_entropy_share(
    network: Network, logits: Array, right: Array, class_weights: Array, recipe: Train, grouped: bool
) -> Float[Array, ""]:
    """For a group, it is minus the logarithm of its classes' summed probability."""
    logits, targets = _targets(logits, right, grouped)
    weights = (right * class_weights[None, None]).sum(axis=-1) / jnp.maximum(right.sum(axis=-1), 1)
    losses = optax.softmax_cross_entropy(logits, optax.smooth_labels(targets, recipe.label_smoothing))
    if grouped:
        losses -= (1 - recipe.label_smoothing) * jax.scipy.special.entr(targets).sum(axis=-1)
    if recipe.focal:
        losses *= jnp.maximum(jnp.where(right, 0, jax.nn.softmax(logits)).sum(axis=-1), 1e-7) ** recipe.focal
    return (weights * losses).sum() / jnp.maximum(total(network, weights.sum()), 1e-6)


def _targets(logits: Array, right: Array, grouped: bool) -> tuple[Array, Array]:
    """The logits with zeros where there is no label, and each row's truth, shared out as the network would."""
    logits = jnp.where(right.any(axis=-1, keepdims=True), logits, 0)
    if not grouped:
        return logits, right.astype(logits.dtype)
    return logits, jax.lax.stop_gradient(jnp.where(right, jax.nn.softmax(jnp.where(right, logits, -1e30)), 0))


def _dice_share(network: Network, logits: Array, right: Array, grouped: bool) -> Float[Array, ""]:
    """One less the soft Dice score, averaged over the classes in the global batch. Like mIoU, it ignores their size."""
    logits, actual = _targets(logits, right, grouped)
    predicted = jnp.where(right.any(axis=-1, keepdims=True), jax.nn.softmax(logits), 0)
    both, claimed, present = total(network, [x.sum(axis=(0, 1)) for x in (predicted * right, predicted, actual)])
    counted = present > 0.5  # A group's points leave a trace in each of its classes.
    losses = jnp.where(counted, 1 - 2 * both / jnp.maximum(claimed + present, 1), 0)
    return losses.sum() / jnp.maximum(counted.sum(), 1) / total(network, 1)


def _whole_batch_share(network: Network, loss: Loss, logits: Array, right: Array) -> Float[Array, ""]:
    """Every device sees the global batch, so the loss need know nothing of devices."""
    labelled = right.any(axis=-1)
    rows = [flatten(x) for x in (jnp.where(labelled[..., None], logits, 0), likeliest(logits, right), labelled)]
    if network.axis_name is not None:
        rows = jax.lax.all_gather(rows, network.axis_name, tiled=True)
    return loss(*rows) / total(network, 1)


def total(network: Network, values: Any) -> Any:
    """Sums over devices."""
    return values if network.axis_name is None else jax.lax.psum(values, network.axis_name)
