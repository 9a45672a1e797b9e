import re
from functools import partial

import jax
import numpy as np
import pytest

from iaf_jax.models import build_network
from iaf_jax.models.iaf_net.recipes import IafNetOptions
from iaf_jax.settings.configs import load_settings
from tests.golden import Golden
from tests.helpers import count_weights

NO_STAGES = {"model.focalisation": False, "model.aux_weights": (0, 0, 0, 0, 0)}


def parameters(changes, classes=13, channels=3):
    return count_weights(load_settings("s3dis", changes).model, classes, channels)


@pytest.mark.parametrize(
    ("changes", "count"),
    [
        ({}, 11_513_614),
        (NO_STAGES, 9_336_461),
        (NO_STAGES | {"model.correlations": False}, 9_302_925),
        # Less a D x D matrix and a norm for each of the nine pooling layers.
        ({"model.pooling": "max"}, 11_513_614 - sum(d * d + 2 * d for d in [64, 128, 256, 512] * 2 + [1024])),
        ({"model.multi_scale": False}, 11_513_614 - (13_888 + 84_352 + 332_544 + 1_320_448) // 2),
        ({"model.aux_weights": (0.1, 0, 0, 0, 0)}, 11_513_614),  # Mining still reads the heads.
    ],
)
def test_parameter_counts(changes, count):
    assert parameters(changes) == count


def test_parameter_count_without_colour():
    assert parameters({}, classes=20, channels=0) == 11_505_400


def golden_name(name):
    name = re.sub(r"^((?:enc|dec)\d)_", r"\1/", name).replace("edge1_weight", "edge1/weight")
    return re.sub(r"^local/(out|norm)", "local/project", name.removeprefix("correlations/"))


# In float32, a few ReLUs at this input lie within rounding of zero, and each moves some gradient norm by about 3%.
# A change of rounding alone can therefore fail that row. The float64 row tells whether the network has changed.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "evaluation", "training", "loss", "relative", "absolute"),
    [("float64", 1e-5, 1e-5, 1e-5, 1e-5, 1e-8), ("float32", 2e-3, 2e-2, 2e-4, 0.03, 1e-4)],
)
def test_matches_the_authors_network(reference_data, dtype, evaluation, training, loss, relative, absolute):
    golden = Golden(reference_data / "golden/iaf_net.npz", golden_name)
    network = build_network(IafNetOptions(random_fraction=0, dropout=0), 13, dtype)
    search = partial(
        network.geometry, valid=np.ones(2048, bool), key=np.zeros(2, np.uint32), capacities=(2048, 512, 128, 32, 8)
    )
    geometry = jax.tree.map(lambda *x: np.stack(x), *map(search, golden["input/xyz"].astype(float)))
    np.testing.assert_array_equal(geometry.levels[1].source, golden["index/fps2"])
    for number, level in enumerate(geometry.levels, 1):
        np.testing.assert_array_equal(level.neighbors.index, golden[f"index/knn{number}"])
        for scale, found in enumerate(level.extra, 1):
            np.testing.assert_array_equal(found.alike, golden[f"index/eigen_knn{number}_scale{scale}"])

    with jax.enable_x64(dtype == "float64"):
        features = golden["input/rgb"].astype(dtype)
        variables = golden.variables(network, features, geometry, dtype)
        output = jax.jit(partial(network.apply, train=False))(variables, features, geometry)
        np.testing.assert_allclose(jax.nn.log_softmax(output.logits), golden["eval/output"], atol=evaluation, rtol=0)
        for depth, logits in output.aux_logits.items():
            golden.assert_thinned(jax.nn.log_softmax(logits), f"eval/head{depth + 1}", evaluation)
        for name, mined in output.views.items():
            np.testing.assert_array_equal(np.sort(mined.index), np.sort(golden[f"index/{name}"]))
        output = golden.assert_training(network, variables, features, geometry, loss, relative, absolute)
        golden.assert_thinned(jax.nn.log_softmax(output.logits), "train/output", training)
