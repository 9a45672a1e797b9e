"""Any numeric field of the scans as a channel."""

import json
import zipfile

import jax
import numpy as np
import pytest

import iaf_jax
from iaf_jax.data.dataset import open_dataset
from iaf_jax.io.channels import FieldScale, channel
from iaf_jax.main import main
from iaf_jax.settings.schema import Data
from iaf_jax.storage.logs import read_rows
from tests.helpers import TINY_LEAN, write_scan


def meadow(seed, all_alike=False):
    """Flat patches whose class shows only in a 16-bit field, which has a few no-data values."""
    rng = np.random.default_rng(seed)
    xyz = rng.uniform(0, [8, 8, 0.01], (3000, 3))
    codes = (rng.integers(3, size=(4, 4)) * (not all_alike))[tuple((xyz[:, :2] // 2).astype(int).T)]
    return xyz, np.where(rng.random(3000) < 0.01, 65_535, rng.normal(900 + 300 * codes, 40)).astype("u2"), codes


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("meadows")
    for seed in range(5):
        xyz, nir, codes = meadow(seed)
        write_scan(root / f"data/{seed}.ply", xyz, scalar_NIR=nir, label=codes)
    keys = TINY_LEAN | {"data.root": root / "data", "data.channels": "nir", "train.steps": 100, "eval.window": 2}
    assert main(["--config=custom", f"--workdir={root / 'run'}", *(f"--config.{k}={v}" for k, v in keys.items())]) == 0
    return root / "run"


def test_a_class_that_only_a_field_shows_is_learned(run, tmp_path, cli):
    assert json.loads((run / "results.json").read_text())["oa"] > 90
    for all_alike in (False, True):  # The field means the same whatever else the scan holds.
        xyz, nir, codes = meadow(9, all_alike)
        labels = iaf_jax.load(run).predict(xyz, nir=nir).labels
        assert np.mean(labels == codes) > 0.9
    scan = write_scan(tmp_path / "new.csv", xyz, nir=nir)
    assert cli("predict", f"--workdir={run}", f"--output={tmp_path / 'out.ply'}", scan)[0] == 0
    assert np.mean(iaf_jax.read(tmp_path / "out.ply").fields["prediction"] == labels) > 0.999
    assert json.loads(cli("eval", f"--workdir={run}", "--json")[1])["oa"] > 90


def test_the_default_run_has_a_validation_curve(run):
    *sampled, whole = read_rows(run / "validation.jsonl")
    assert [row["step"] for row in sampled] == [13, 25, 38, 50, 63, 75, 88, 100] and whole["protocol"][
        "name"
    ] == "coverage"
    assert sampled[0]["oa"] < sampled[-1]["oa"] == pytest.approx(whole["oa"], abs=10)


def test_a_scan_without_the_field_is_refused(run, tmp_path, cli):
    xyz = meadow(9)[0]
    status, _, log = cli(
        "predict", f"--workdir={run}", f"--output={tmp_path / 'out'}", write_scan(tmp_path / "a.ply", xyz)
    )
    assert status == 1 and "a.ply has no numeric field `nir`" in log
    with pytest.raises(iaf_jax.UserError, match="nir=VALUES"):
        iaf_jax.load(run).predict(xyz)


@pytest.mark.slow
def test_an_export_says_how_to_encode_the_field(run, tmp_path, cli):
    assert cli("export", f"--workdir={run}", f"--output={tmp_path / 'model.zip'}")[0] == 0
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        model = json.loads(archive.read("model.json"))
        program = jax.export.deserialize(bytearray(archive.read(model["programs"][-1]["file"])))
    (xyz, nir, codes), scale = meadow(9), model["fields"]["nir"]
    given = xyz / model["scale"], np.interp(nir, scale["values"], scale["levels"])[:, None] - 0.5, np.ones(3000)
    padded = (
        np.r_[x, np.zeros((to.shape[0] - 3000, *to.shape[1:]))].astype(to.dtype)
        for x, to in zip(given, program.in_avals, strict=True)
    )
    assert np.mean(program.call(*padded)[0][:3000].argmax(axis=1) == codes) > 0.9


@pytest.mark.parametrize(
    ("name", "cause"), [("nri", "no numeric field `nri`.*nir"), ("label", "names the labels"), ("row", "`Row`")]
)
def test_a_field_that_cannot_be_a_channel_is_named(tmp_path, name, cause):
    xyz, nir, codes = meadow(0)
    write_scan(tmp_path / "a.ply", xyz, nir=nir, row=nir, label=codes)
    with pytest.raises(iaf_jax.UserError, match=cause):
        open_dataset(Data(root=str(tmp_path), channels=(name,)))


@pytest.mark.parametrize(
    ("sample", "low", "high"),
    [
        (np.arange(1000) == 0, 0, 1),
        (np.r_[np.linspace(0, 1, 900), [-9999] * 100, np.nan], 0.2, 0.8),
        (1.2e9 + np.arange(100.0), 1.2e9 + 20, 1.2e9 + 80),
    ],
)
def test_values_stay_apart_whatever_their_spread(sample, low, high):
    levels = FieldScale.of(sample)(np.array([-1e30, low, high, 1e30]))[:, 0]
    assert (levels[0], levels[3]) == (0, 1) and levels[2] - levels[1] > 0.5


@pytest.mark.parametrize(
    ("name", "values", "features"),
    [
        ("rgb", [[255, 0, 51]], [[0.5, -0.5, -0.3]]),
        ("intensity", [10, 30], [[-0.25], [0.25]]),
        ("returns", [[1, 1], [1, 3], [7, 7]], [[-0.5, -0.5], [0.5, 0], [-0.5, 0.5]]),
        ("normals", [[0, 0.6, -0.8]], [[0.3]]),
    ],
)
def test_the_built_in_channels_are_encoded_as_the_manual_says(name, values, features):
    np.testing.assert_allclose(channel(name).encode(np.array(values)) - 0.5, features, atol=1e-6)
    assert (channel(name).shape, channel(name).width) == (np.shape(values)[1:], len(features[0]))
