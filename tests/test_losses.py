"""Each loss against its definition, written out in NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from iaf_jax import UserError
from iaf_jax.models import Geometry, Level, Network, Output
from iaf_jax.settings.configs import load_settings
from iaf_jax.settings.schema import Optimizer, Train
from iaf_jax.training.losses import loss_share, register_loss
from iaf_jax.training.optimizer import build_optimizer
from tests.helpers import assert_trees_close, normal

(LOGITS,), WEIGHTS = normal((4, 30, 4)), np.array([1, 2, 0.5, 3], "f4")
LABELS = np.random.default_rng(0).integers(-1, 3, (4, 30), "i4")
LABELS[3] = -1  # A device with nothing to learn from. No point is of the last class.
KEPT, TRUTH = LOGITS[LABELS >= 0].astype(float), LABELS[LABELS >= 0]
GROUPS, GROUPED = ((0, 2), (1, 2, 3)), np.where(LABELS > 0, LABELS + 3, LABELS)

register_loss(
    "hinge",
    lambda logits, labels, kept: (
        (kept * (logits.max(axis=1) - logits[jnp.arange(len(labels)), labels])).sum() / kept.sum()
    ),
)


def loss(logits, labels, groups=(), axis_name=None, **keys):
    level = Level(None, np.ones(labels.shape, bool), np.indices(labels.shape, "i4")[1], None)
    network, geometry = Network(None, 4, axis_name=axis_name), Geometry((level,), None, None, None)
    logits = jnp.where((labels >= 0)[..., None], logits, np.nan)
    return loss_share(network, Output(logits, None), geometry, labels, WEIGHTS, Train(steps=1, **keys), groups)


@pytest.mark.parametrize("focal", [0, 0.5, 2])
def test_weighted_smoothed_and_focal_cross_entropy(focal):
    logs = log_softmax(KEPT, axis=1)
    own = logs[np.arange(len(TRUTH)), TRUTH]
    want = np.average(-(0.8 * own + 0.2 * logs.mean(axis=1)) * (1 - np.exp(own)) ** focal, weights=WEIGHTS[TRUTH])
    assert loss(LOGITS, LABELS, focal=focal, label_smoothing=0.2) == pytest.approx(want, rel=1e-5)


def test_lovasz_is_the_integral_of_the_iou_lost_at_each_threshold():
    def of_class(number):
        actual = number == TRUTH
        errors = np.abs(actual - softmax(KEPT, axis=1)[:, number])
        wrong = errors > np.linspace(0, 1, 20_001)[:, None]
        return np.mean(wrong.sum(axis=1) / (actual | wrong).sum(axis=1))

    want = 3 * np.mean([of_class(number) for number in range(3)])
    assert loss(LOGITS, LABELS, cross_entropy=0, lovasz=3) == pytest.approx(want, abs=1e-3)


def test_a_loss_of_ones_own():
    want = np.mean(KEPT.max(axis=1) - KEPT[np.arange(len(TRUTH)), TRUTH])
    assert loss(LOGITS, LABELS, own_loss="hinge") - loss(LOGITS, LABELS) == pytest.approx(want, rel=1e-5)
    with pytest.raises(UserError, match=r"absent.*--plugin"):
        loss(LOGITS, LABELS, own_loss="absent")
    with pytest.raises(UserError, match="every loss is off"):
        load_settings("s3dis", {"train.cross_entropy": 0})


def test_any_of_these_costs_the_logarithm_of_their_summed_probability():
    right = np.array([[1, 0, 0, 0], [1, 0, 1, 0], [0, 1, 1, 1]])[TRUTH]

    def formula(logits):
        summed = (jax.nn.softmax(logits[LABELS >= 0]) * right).sum(axis=1)
        return jnp.average(-jnp.log(summed), weights=right @ WEIGHTS / right.sum(axis=1))

    got = jax.value_and_grad(loss)(LOGITS, GROUPED, GROUPS)
    assert_trees_close(got, jax.value_and_grad(formula)(LOGITS), atol=1e-5)
    for winner in (0, 2):
        sure = np.broadcast_to(40 * np.eye(4, dtype="f4")[winner], LOGITS.shape)
        assert loss(sure, np.full_like(LABELS, 4), GROUPS, dice=1, lovasz=1) == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize(("labels", "groups"), [(LABELS, ()), (GROUPED, GROUPS)])
def test_the_devices_shares_add_up_to_the_loss_of_the_whole_batch(labels, groups):
    every = partial(loss, groups=groups, focal=0.5, dice=1, lovasz=1, own_loss="hinge")
    on_each = jax.pmap(jax.value_and_grad(partial(every, axis_name="devices")), "devices")
    shares, gradients = on_each(LOGITS[:, None], labels[:, None])
    want = jax.jit(jax.value_and_grad(every))(LOGITS, labels)
    assert_trees_close((np.sum(shares), np.asarray(gradients)[:, 0]), want, atol=1e-5)


@pytest.mark.parametrize(
    ("limits", "want"),
    [({"clip_norm": 1}, (0.6, 0.8)), ({"clip_norm": 9}, (3, 4)), ({"clip": 3, "clip_norm": 2**0.5}, (1, 1))],
)
def test_clipping(limits, want):
    optimizer, gradients = build_optimizer(Optimizer(kind="sgd", **limits)), (np.float32(3), np.float32(4))
    assert_trees_close(optimizer.update(gradients, optimizer.init(gradients), gradients)[0], want, rtol=1e-6)
