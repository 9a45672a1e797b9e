"""The shipped aerial model, mostly on villages that its simulator did not make."""

import json
import shutil

import laspy
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import iaf_jax
from benchmarks.aerial import scores
from iaf_jax.inference.segmenter import Segmenter
from iaf_jax.io.frame import to_metres
from iaf_jax.settings.configs import load_settings
from iaf_jax.settings.schema import to_plain
from iaf_jax.storage import weights
from tests import sites
from tests.helpers import assert_trees_close, write_scan


@pytest.fixture(scope="module")
def aerial():
    return iaf_jax.load("aerial")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(aerial, tmp_path, monkeypatch):
    """Commands share one model's compiled programs."""
    load = Segmenter.load

    def load_once(name, step=None, overrides=None):
        return load(name, step, overrides, aerial if weights.is_shipped(weights.find_run(name)) else None)

    monkeypatch.setattr(Segmenter, "load", load_once)
    monkeypatch.chdir(tmp_path)


def test_it_is_small_and_made_by_its_config(aerial):
    assert sum(file.stat().st_size for file in weights.SHIPPED.rglob("*")) < 5e6
    shipped, recipe = (
        to_plain(each) for each in (aerial.model.settings, load_settings("aerial_wide", {"data.root": ""}))
    )
    assert shipped == recipe and aerial.step == recipe["train"]["steps"]


@pytest.mark.parametrize("grade", [0, 0.5])
def test_ground_trees_houses_and_their_heights(aerial, grade):
    level = sites.with_strays(sites.village(1), 20, 3, 25)
    xyz, _, codes = sites.on_slope(level, grade)
    result = aerial.predict(xyz + [650_000, 6_800_000, 1200])
    assert min(np.mean(result.labels[codes == code] == code) for code in (2, 5, 6)) > 0.9
    assert np.mean(result.labels[codes < 0] == 7) > 0.7
    assert np.quantile(abs(result.height_above_ground - level[0][:, 2]), 0.95) < 0.25


def test_plants_are_sorted_by_their_height(aerial, cli):
    assert cli("simulate", "--output=scan.laz")[0] == 0 and cli("simulate", "--output=scan.laz")[0] == 1
    scan = iaf_jax.read("scan.laz")
    result = aerial.predict(scan.xyz, **scan.channels, probabilities=True)
    assert np.mean(result.labels == scan.labels()) > 0.9
    for code, (least, most) in {3: (-np.inf, 0.5), 4: (0.5, 2), 5: (2, np.inf)}.items():
        heights = result.height_above_ground[result.labels == code]
        assert least <= heights.min() and heights.max() < most
    np.testing.assert_array_equal(np.take(aerial.classes.codes, result.probabilities.argmax(axis=1)), result.labels)


def test_a_file_in_feet_gets_heights_in_feet_and_keeps_its_noise(cli, tmp_path):
    xyz, _, codes = sites.village(2)
    marked = np.arange(len(xyz)) % 500 == 0
    write_scan(tmp_path / "scan.laz", xyz / 0.3048, classification=np.where(marked, 7, 0).astype(np.uint8))
    assert (
        cli("predict", "--model=aerial", "--unit=ft", "--field=classification", "--output=out.laz", "scan.laz")[0] == 0
    )
    out = laspy.read("out.laz")
    assert (out.classification[marked] == 7).all() and np.mean(out.classification == codes) > 0.95
    assert np.quantile(abs(out.height_above_ground - out.z)[~marked], 0.95) < 0.6


def test_a_room_is_refused(cli, tmp_path):
    room = write_scan(tmp_path / "room.ply", sites.room(0)[0])
    status, _, log = cli("predict", "--model=aerial", "--output=out.ply", room)
    assert status == 1 and "looks like an interior" in log


def test_a_run_folder_of_that_name_comes_first(trained_run, tmp_path):
    shutil.copytree(trained_run, tmp_path / "aerial")
    assert iaf_jax.load("aerial").classes.names[0] == "ceiling"


def test_a_run_is_shipped_at_half_precision(trained_run, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "SHIPPED", tmp_path / "shipped")
    weights.ship(trained_run, "rooms")
    run, shipped = (weights.read_weights(weights.find_run(name), "best") for name in (trained_run, "rooms"))
    assert_trees_close(shipped.variables, run.variables, rtol=1e-3, atol=1e-7)
    assert shipped.record["calibration"] == run.record["calibration"]


def test_shipping_can_make_a_class_less_likely(tmp_path, monkeypatch, aerial):
    source = weights.find_run("aerial").path
    monkeypatch.setattr(weights, "SHIPPED", tmp_path / "shipped")
    weights.ship(source, "wary", odds={6: 0.1})
    new, old = (
        each["params"]["head"]["bias"]
        for each in (weights.read_weights(weights.find_run("wary"), "best").variables, aerial.variables)
    )
    np.testing.assert_allclose(np.exp(new - old), np.where(np.equal(aerial.classes.codes, 6), 0.1, 1), rtol=0.01)


@pytest.mark.slow
def test_fine_tuning_adopts_its_network_and_the_classes_that_meet(aerial, cli, tmp_path):
    for part, seed in (("train", 0), ("val", 1)):
        xyz, _, codes = sites.village(seed, 1, 30)
        write_scan(tmp_path / "tiles" / part / "tile.ply", xyz, label=np.where(codes == 2, 0, 1).astype(np.uint8))
    (tmp_path / "tiles/dataset.json").write_text(json.dumps({"classes": {"0": "Ground", "1": "thing"}}))
    keys = {"data.root": "tiles", "train.init_from": "aerial", "optimizer.rate": 1e-12, "crop.buckets": 1}
    command = ["--config=custom", "--workdir=aerial", "--no-eval", *(f"--config.{k}={v}" for k, v in keys.items())]
    status, _, log = cli(*command, "--config.train.steps=1")
    assert status == 0 and "Starting afresh: the class `thing`." in log
    status, _, log = cli(*command, "--config.train.steps=2")
    assert status == 0 and "resumed from step 1" in log
    tuned = iaf_jax.load("aerial")
    assert tuned.classes.codes == (0, 1) and not tuned.model.settings.eval.by_height
    for path, new in flatten_dict(tuned.variables["params"]).items():
        old = flatten_dict(aerial.variables["params"])[path]
        np.testing.assert_allclose(*((new[..., 0], old[..., 1]) if path[0] == "head" else (new, old)), atol=1e-6)


@pytest.mark.slow
def test_real_surveys(aerial, reference_data):
    found = {}
    for scan in sorted(reference_data.glob("data/aerial-sites/val/*.laz")):
        cloud = iaf_jax.read(scan)
        found[scan.stem] = scores(cloud.labels(), aerial.predict(to_metres(cloud), **cloud.channels).labels)
    errors = [[each["ground error"] for name, each in found.items() if ("isprs" in name) == isprs] for isprs in (1, 0)]
    towns = [np.mean(list(each.values())[1:]) for each in found.values() if len(each) == 4]
    # These guard the figures in docs/aerial.md.
    assert np.mean(errors[0]) < 5.5 and np.mean(errors[1]) < 1.45 and len(towns) == 4 and np.mean(towns) > 95
    if not (np.mean(errors[0]) < 4 and np.mean(errors[1]) < 0.8):
        pytest.xfail("The ground errors are not yet under 4% and 0.8%, which would be clearly better than SMRF's.")


@pytest.mark.slow
def test_a_tile_is_labelled_alone_as_inside_a_larger_scan(aerial):
    xyz = sites.village(3, 3, 240)[0]
    away = np.abs(xyz[:, :2] - 150).max(axis=1)
    whole, alone = aerial.predict(xyz).labels, aerial.predict(xyz[away < 45]).labels
    assert np.mean((whole[away < 45] == alone)[away[away < 45] < 30]) > 0.98
