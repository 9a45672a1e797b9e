import jax
import jax.numpy as jnp
import numpy as np
import pytest

from iaf_jax import ops
from iaf_jax.models.iaf_net.focalisation import mine, mined_capacity
from iaf_jax.models.layers import slot_max
from iaf_jax.models.norm import BatchNorm, Mode
from iaf_jax.ops.softmax_pool import softmax_pool
from tests.helpers import assert_same_with_gradients, assert_trees_close, normal, with_padding

pytestmark = pytest.mark.usefixtures("lowering")


def normalise(x, valid, axis_name=None):
    norm = BatchNorm(Mode(True, jnp.float32, axis_name), slope=0.2)
    variables = {
        "params": {"scale": jnp.full(x.shape[-1], 1.5), "offset": jnp.full(x.shape[-1], 0.3)},
        "batch_stats": {"mean": jnp.zeros(x.shape[-1]), "variance": jnp.ones(x.shape[-1])},
    }
    y, updated = norm.apply(variables, x, valid, mutable="batch_stats")
    return y, updated["batch_stats"]


def test_batch_norm_equals_the_formula_and_its_derivative():
    rng = np.random.default_rng(0)
    x, probe = (rng.normal(size=(2, 50, 4)) + [[[300]], [[0]]]).astype(np.float32)
    padded, valid = with_padding(x, 64, rng)

    def formula(x):
        return jax.nn.leaky_relu((x - x.mean(0)) / jnp.sqrt(x.var(0) + 1e-5) * 1.5 + 0.3, 0.2)

    got, pullback = jax.vjp(lambda x: normalise(x, valid)[0][valid], padded)
    want, true_pullback = jax.vjp(formula, x)
    assert_trees_close((got, pullback(probe)[0][valid]), (want, true_pullback(probe)[0]), atol=5e-4)
    assert not pullback(probe)[0][~valid].any()
    expected = {"mean": 0.1 * x.mean(0), "variance": 0.9 + 0.1 * x.var(0, ddof=1)}
    assert_trees_close(normalise(padded, valid)[1], expected, rtol=1e-4)


def test_batch_norm_weights_devices_by_their_counts():
    x = jnp.array([[0.0] * 8, [10.0] * 8, [np.nan] * 8])[..., None]
    valid = jnp.arange(8) < jnp.array([[8], [2], [0]])
    _, statistics = jax.pmap(lambda x, valid: normalise(x, valid, "d"), "d")(x, valid)
    np.testing.assert_allclose(statistics["mean"], 0.1 * 2, rtol=1e-6)
    np.testing.assert_allclose(statistics["variance"], 0.9 + 0.1 * 16 * 10 / 9, rtol=1e-6)


@pytest.mark.parametrize("rows", [0, 1])
def test_batch_norm_of_under_two_rows_keeps_its_statistics(rows):
    y, statistics = normalise(jnp.full((4, 2), 7.0), jnp.arange(4) < rows)
    assert np.isfinite(y).all()
    assert_trees_close(statistics, {"mean": np.zeros(2), "variance": np.ones(2)})


@pytest.mark.parametrize(("groups", "channels"), [(1, 1), (4, 32), (70, 70)])
def test_softmax_pool_shares_scores_among_channels(groups, channels):
    scores, x = normal((700, 5, groups), (700, 5, channels))
    valid = np.arange(5) < np.arange(700)[:, None] % 6

    def formula(scores, x):
        return (jax.nn.softmax(scores[..., np.arange(channels) % groups], axis=1, where=valid[..., None]) * x).sum(1)

    assert_same_with_gradients(lambda *given: softmax_pool(*given, valid), formula, (20 * scores, x), 1e-5)


def test_slot_max_sends_each_gradient_to_one_winner():
    x = jnp.array([[[1.0, 5], [3, 5], [2, 0]]])
    value, pullback = jax.vjp(slot_max, x)
    assert value.tolist() == [[3, 5]] and pullback(jnp.array([[7.0, 9]]))[0].tolist() == [[[0, 9], [7, 0], [0, 0]]]


@pytest.mark.parametrize("mu", [(1, 0, 0), (0, 1, 0), (0, 0, 1), (0.5, 0.5, 0), (1 / 3, 1 / 3, 1 / 3)])
@pytest.mark.parametrize(("tau", "fraction", "top", "random"), [(4, 0, 25, 0), (2, 0.3, 35, 15), (16, 0.2, 4, 1)])
def test_mining_follows_equations_4_to_7(mu, tau, fraction, top, random):
    rng = np.random.default_rng(2)
    table, valid = with_padding(rng.normal(size=(101, 12)).astype(np.float32), 128, rng)
    signals, neighbors = np.split(table, [3, 7], axis=1), ops.knn(table[:, :3], valid, k=6)
    draws = rng.random(mined_capacity(128, tau), np.float32)
    index, filled = map(np.asarray, mine(signals, valid, neighbors, draws, mu=mu, tau=tau, random_fraction=fraction))

    rows, score = np.flatnonzero(valid), 0
    for weight, signal in zip(mu, signals, strict=True):
        difference = np.array([np.sum((signal[neighbors.index[row]] - signal[row]) ** 2) for row in rows])
        score += weight * (difference - difference.min()) / np.ptp(difference)
    assert filled.sum() == top + random
    assert set(index[:top]) == set(rows[np.argsort(-score)[:top]])
    assert list(index[top : top + random]) == list(rows[(draws[top : top + random] * 101).astype(int)])
