import re
from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest
from msgspec.structs import replace
from scipy.spatial import cKDTree
from scipy.spatial.distance import pdist
from scipy.special import log_softmax

from iaf_jax import ops
from iaf_jax.data.datasets.s3dis import CLASSES
from iaf_jax.inference.model import Model
from iaf_jax.inputs.crops import Crop
from iaf_jax.models import build_network
from iaf_jax.models.contract import Geometry, Level
from iaf_jax.models.kpconv.kernel_points import disposition
from iaf_jax.models.kpconv.network import KPConvNet
from iaf_jax.settings.configs import load_settings
from iaf_jax.settings.presets import preset
from iaf_jax.storage.run_folder import Manifest
from tests.golden import Golden
from tests.helpers import count_weights
from tests.test_iaf_net import golden_name as iaf_net_name

NO_KEY = np.zeros(2, np.uint32)


@pytest.mark.parametrize(
    ("name", "channels", "classes", "count"),
    [
        ("minkunet34c", 3, 20, 37_856_052),
        ("minkunet34c", 6, 13, 37_867_373),
        ("minkunet18", 3, 20, 21_704_244),
        ("minkunet18", 6, 13, 21_715_565),
        ("minkunet18_wide", 3, 20, 41_002_932),
        ("minkunet18_wide", 6, 13, 41_013_133),
        ("point_transformer", 3, 13, 7_767_729),
        ("point_transformer", 3, 20, 7_767_960),
        ("kpconv", 5, 13, 24_377_933),
        ("kpconv_deformable", 5, 13, 25_587_758),
    ],
)
def test_parameter_counts(name, channels, classes, count):
    assert count_weights(preset(name).model, classes, channels) == count


def test_kernel_points_spread_evenly_around_the_centre():
    points = disposition(15)
    assert not points[0].any() and np.linalg.norm(points[1:], axis=1) == pytest.approx(0.66, abs=0.02)
    assert pdist(points[1:]).min() > 0.55  # The best packing of 14 points on that sphere has 0.616.


def test_kpconvs_pyramid_holds_barycentres_and_radius_neighbours():
    network = build_network(preset("kpconv_deformable").model, 13)
    xyz = np.random.default_rng(0).uniform(-1, 1, (3000, 3)) * [1, 1, 0.02]
    sizes = network.level_sizes(xyz, NO_KEY)
    levels = network.geometry(xyz, np.ones(3000, bool), NO_KEY, sizes).levels
    for depth, (fine, coarse) in enumerate(zip(levels, levels[1:], strict=False)):  # noqa: RUF007
        owner = np.unique(np.floor(fine.xyz / (0.06 * 2**depth)), axis=0, return_inverse=True)[1]
        np.testing.assert_allclose(
            coarse.xyz, [fine.xyz[owner == cell].mean(axis=0) for cell in range(owner.max() + 1)]
        )
        radius, width = (5 if depth == 3 else 2.5) * 0.03 * 2**depth, fine.neighbors.index.shape[1]
        for queries, found in ((fine.xyz, fine.neighbors), (coarse.xyz, coarse.down)):
            want = cKDTree(fine.xyz).query(queries, width, distance_upper_bound=radius)[1]
            np.testing.assert_array_equal(np.sort(np.where(found.valid, found.index, len(fine.xyz))), np.sort(want))
    assert network.geometry(xyz, np.ones(3000, bool), NO_KEY, (*sizes[:-1], sizes[-1] - 1)).overflow


def golden_name(name):
    name = re.sub(r"^((?:enc|dec)\d|stem|head)_", r"\1/", name)
    name = re.sub(r"conv/shift[/_]", "shift/", name).replace("conv_norm", "conv").replace("down/norm", "down")
    return re.sub(r"(.*)/kernel_points", r"kernel_points/\1", name)


def search(network, clouds):
    found = [network.geometry(x, np.ones(len(x), bool), NO_KEY, network.level_sizes(x, NO_KEY)) for x in clouds]
    return jax.tree.map(lambda *x: np.stack(x), *found)


def point_transformer_inputs(network, golden):
    geometry = search(network, golden["input/xyz"].astype(float))
    for number, level in enumerate(geometry.levels, 1):
        np.testing.assert_array_equal(level.neighbors.index, golden[f"index/knn{number}"])
    return golden["input/rgb"], geometry


def minkunet_inputs(network, golden):
    geometry = search(network, [(golden["input/voxels"] + 0.5) * 0.05])
    for depth, level in enumerate(geometry.levels[1:], 1):
        np.testing.assert_array_equal(np.floor(level.xyz[0] / (0.05 * 2**depth)), golden[f"index/voxels{depth + 1}"])
    return golden["input/features"][None], geometry


def kpconv_inputs(network, golden):
    def slots(key, among):
        found = golden[f"input/{key}{among}"] < len(golden[f"input/xyz{among}"])
        return ops.Indices(golden[f"input/{key}{among}"] * found, found)

    levels = []
    for number in range(1, 6):
        xyz = golden[f"input/xyz{number}"]
        up = ops.Interpolation(golden[f"input/up{number}"][:, None], np.ones((len(xyz), 1))) if number < 5 else None
        down = slots("pool", number - 1) if number > 1 else None
        levels.append(Level(xyz, np.ones(len(xyz), bool), np.arange(len(xyz)), slots("neighbors", number), down, up))
    geometry = Geometry(tuple(levels), levels[0].source, np.False_, NO_KEY)
    return jax.tree.map(lambda x: x[None], (golden["input/features"], geometry))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "file", "inputs"),
    [
        ("point_transformer", "point_transformer", point_transformer_inputs),
        ("minkunet34c", "minkunet34c", minkunet_inputs),
        ("kpconv", "kpconv_rigid", kpconv_inputs),
        ("kpconv_deformable", "kpconv_deformable", kpconv_inputs),
    ],
)
def test_matches_the_authors_network(reference_data, name, file, inputs):
    golden = Golden(reference_data / f"golden/{file}.npz", golden_name)
    network = build_network(preset(name).model, 13, "float64")
    with jax.enable_x64():
        widened = jax.tree.map(lambda x: x.astype(float) if x.dtype.kind == "f" else x, inputs(network, golden))
        variables = golden.variables(network, *widened, "float64")
        output = jax.jit(partial(network.apply, train=False))(variables, *widened)
        np.testing.assert_allclose(np.squeeze(output.logits), golden["eval/output"], atol=1e-5, rtol=0)
        np.testing.assert_allclose(output.penalty, golden.arrays.get("eval/regulariser", 0), atol=1e-5)
        output = golden.assert_training(network, variables, *widened, 1e-5, 1e-5, 1e-8)
        golden.assert_thinned(output.logits, "train/output", 1e-5, rows=16 if len(output.logits) == 2 else 32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "file", "keys"),
    [
        ("iaf_net", "iaf_net", {"model.random_fraction": 0}),
        ("point_transformer", "point_transformer", {}),
        ("minkunet34c", "minkunet34c", {}),
        ("kpconv", "kpconv_rigid", {}),
        ("kpconv_deformable", "kpconv_deformable", {}),
    ],
)
def test_matches_them_in_float32_as_predict_runs_it(reference_data, monkeypatch, name, file, keys):
    """Through buckets, padding, the host's searches, the devices and the kernels."""
    golden = Golden(reference_data / f"golden/{file}.npz", iaf_net_name if name == "iaf_net" else golden_name)
    manifest = Manifest(CLASSES, ("rgb",), {}, inference_ladder=((8300, 2100, 600, 150, 50),))
    model = Model.of(load_settings(f"s3dis:{name}", keys), manifest)
    if name == "minkunet34c":
        xyz, features = (golden["input/voxels"] + 0.5) * 0.05, golden["input/features"]
    elif "kpconv" in name:  # The authors' pyramid is an input, so it takes the place of our searches, unpadded.
        xyz, features, pyramid = golden["input/xyz1"], golden["input/features"], kpconv_inputs(None, golden)[1]
        model = Model.of(model.settings, replace(manifest, inference_ladder=((len(xyz),) * 5,)))
        monkeypatch.setattr(KPConvNet, "geometry", nn.nowrap(lambda *_: jax.tree.map(lambda x: x[0], pyramid)))
    else:
        xyz, features = golden["input/xyz"][0], golden["input/rgb"][0]
    rows, template = np.arange(len(xyz)), model.batcher.template()
    crop = Crop(xyz.astype("f4"), features.astype("f4"), rows, rows, rows, rows)
    shaped = np.zeros((1, len(xyz), features.shape[1]), "f4") if "kpconv" in name else template.features
    variables = golden.variables(model.network, shaped, template.geometry, "float32")
    ((_, results),) = model.run(variables, [lambda: [crop]])
    want = log_softmax(golden["eval/output"].reshape(-1, len(xyz), 13)[0], axis=1)
    errors = np.abs(results["log_probabilities"][rows] - want).max(axis=1)
    # In float32, IAF-Net's search among eigenvalues swaps a few near-ties, as it does in the authors' code.
    most, worst = (2e-3, 0.03) if name == "iaf_net" else (1e-4, 2e-4)
    assert np.quantile(errors, 0.98) < most and errors.max() < worst
