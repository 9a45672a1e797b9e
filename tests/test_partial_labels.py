"""Scans that are only partly labelled, and holding some of their labels out."""

import json

import numpy as np
import pytest

from iaf_jax import UserError
from iaf_jax.data.cache import store_all
from iaf_jax.data.census import check_labels, format_census, lopsided_classes
from iaf_jax.data.dataset import open_dataset, summarise
from iaf_jax.data.datasets.folder import list_scans
from iaf_jax.data.holdout import plain_split
from iaf_jax.inputs.crops import Cropper
from iaf_jax.inputs.sampler import Sampler
from iaf_jax.settings.configs import load_settings
from iaf_jax.settings.schema import Data
from tests.helpers import TINY_LEAN, write_scan

XYZ = np.random.default_rng(0).uniform(0, [40, 10, 0.1], (4000, 3))
X, Y = XYZ[:, 0], XYZ[:, 1]
STRIPES = np.where(X % 2 < 1, 2, 6)


def opened(root, scans, **keys):
    for name, codes in scans.items():
        field = "classification" if name.endswith(".laz") else "label"
        write_scan(root / name, XYZ, **{field: np.asarray(codes, np.int16)})
    return open_dataset(Data(root=str(root), **keys))


def codes_of(scenes):
    return {code for scene in scenes for code in scene.code_counts if code >= 0}


@pytest.mark.parametrize("model", ["lean_small", "iaf_net_small"])
@pytest.mark.parametrize("labelled", [(X > 38) & (Y > 8), X > 30, np.arange(4000) % 800 == 0], ids=str.split("a b c"))
def test_every_crop_has_labels(tmp_path, model, labelled):
    scans = {f"train/{number}.ply": np.full(4000, -1) for number in range(9)}
    dataset = opened(tmp_path, scans | {"train/own.ply": np.where(labelled, STRIPES, -1), "val/a.ply": STRIPES})
    settings = load_settings(f"custom:{model}", {"crop.scenes": "equally"})
    sampler = Sampler(dataset, settings, Cropper(settings.crop, ()))
    assert all((sampler.example(step, 0).labels >= 0).any() for step in range(60))


def test_a_voxel_with_one_labelled_point_is_labelled(tmp_path):
    codes = np.where(np.arange(4000) % 40 == 0, np.where(X < 20, 2, 6), -1)
    dataset = opened(tmp_path, {"train/a.ply": codes, "val/a.ply": STRIPES})
    keys = {f"augment.{key}": 0 for key in ("mix", "slope", "density", "strays")} | {"crop.voxel": 1, "crop.size": 99}
    settings = load_settings("custom", keys)
    example = Sampler(dataset, settings, Cropper(settings.crop, ())).example(0, 0)
    members = dataset.train[0].open().points["code"][example.crop.members]
    assert set(np.flatnonzero(example.labels >= 0)) == set(example.crop.slots[members >= 0])


@pytest.mark.parametrize(
    "scans",
    [
        {"a.ply": np.where(X > 34, 6, 2)},  # The last fifth has all of one class ...
        {"a.ply": np.where(X < 5, STRIPES, -1)},  # ... or no label at all.
        {"a.ply": np.where(np.hypot(X - 13, Y - 5) < 2, 9, STRIPES)},
        {f"{n}.ply": STRIPES if n == 3 else np.full(4000, -1) for n in range(12)},
        *(
            {f"{n}.ply": np.where((X < 9) & (n in rare), 9, STRIPES) for n in range(5)}
            for rare in ((0, 1), (2, 3), (4,))
        ),
    ],
)
def test_each_class_is_on_both_sides(tmp_path, scans):
    dataset = opened(tmp_path, scans)
    assert codes_of(dataset.train) == codes_of(dataset.validation) == set(dataset.classes.codes)
    assert not lopsided_classes(dataset)
    trained, scored = (sum(s.counts.sum() for s in side) for side in (dataset.train, dataset.validation))
    assert 0.03 < scored / trained < 0.5


def test_a_class_that_cannot_be_divided_is_trained_on_and_named(tmp_path):
    dataset = opened(tmp_path, {"a.ply": np.where(np.arange(4000) == X.argmax(), 9, STRIPES)})
    assert codes_of(dataset.train) == {2, 6, 9} and codes_of(dataset.validation) == {2, 6}
    assert lopsided_classes(dataset) == ["No validation point is of these classes, so they get no score: 9."]


def test_a_run_that_was_split_by_names_alone_keeps_its_split(tmp_path):
    today = opened(tmp_path, {"a.ply": np.where(X > 34, 6, 2)})
    data = Data(root=str(tmp_path))
    trained_on = {scene.name: summarise(scene) for scene in store_all(plain_split(list_scans(data), 0.2).train)}
    assert codes_of(open_dataset(data, trained_on=trained_on).train) == {2} != codes_of(today.train)


@pytest.mark.parametrize(("share", "held_out"), [(0, 0), (0.5, 5)])
def test_the_share_is_a_key(tmp_path, share, held_out):
    dataset = opened(tmp_path, {f"{n}.ply": STRIPES for n in range(10)}, holdout=share)
    assert (len(dataset.train), len(dataset.validation)) == (10 - held_out, held_out)


@pytest.mark.parametrize(("name", "blank"), [("a.laz", 1), ("a.ply", 0), ("a.csv", 0)])
def test_a_sea_of_the_default_code_needs_a_description(tmp_path, name, blank):
    scans = {f"train/{name}": np.where(X < 1.6, STRIPES, blank), f"val/{name}": STRIPES}
    with pytest.raises(UserError, match=rf'9\d\.\d%.*"ignore": \[{blank}\].*dataset\.json'):
        check_labels(opened(tmp_path, scans), str(tmp_path))
    for description, codes in (({"ignore": [blank]}, 2), ({"classes": {blank: "other", 2: "a", 6: "b"}}, 3)):
        (tmp_path / "dataset.json").write_text(json.dumps(description))
        check_labels(dataset := opened(tmp_path, scans), str(tmp_path))
        assert len(dataset.classes) == codes


def test_one_class_stops_training(tmp_path, cli):
    write_scan(tmp_path / "a.laz", XYZ, classification=np.where(X < 9, 2, 0))
    status, _, log = cli("--config=custom", f"--config.data.root={tmp_path}", f"--workdir={tmp_path / 'run'}")
    assert status == 1 and "has the code 2" in log and "two classes" in log


def test_the_census_counts_each_side(tmp_path):
    dataset = opened(tmp_path, {"train/a.ply": np.repeat([2, 6, -1], [1000, 5, 2995]), "val/a.ply": np.full(4000, 6)})
    rows = [line.split() for line in format_census(dataset).splitlines()[1:]]
    assert rows == [["2", "1,000", "0"], ["6", "5", "4,000"], ["(unlabelled)", "2,995", "0"]]


@pytest.mark.slow
def test_a_run_with_nothing_held_out_predicts_and_reports(tmp_path, cli):
    scan, run = write_scan(tmp_path / "data/a.ply", XYZ, label=STRIPES), f"--workdir={tmp_path / 'run'}"
    keys = TINY_LEAN | {"data.root": scan.parent, "data.holdout": 0, "train.steps": 2}
    status, output, log = cli("--config=custom", run, "--json", *(f"--config.{k}={v}" for k, v in keys.items()))
    assert status == 0 and json.loads(output)["miou"] is None and "Nothing is held out" in log
    assert cli("predict", run, f"--output={tmp_path / 'out.ply'}", scan)[0] == cli("report", run)[0] == 0
    assert "that the run trained on" in cli("eval", run)[2]
