"""Merged codes, a dataset.json for each subfolder, and codes that stand for several classes."""

import json

import numpy as np
import pytest

import iaf_jax
from iaf_jax import UserError
from iaf_jax.data.census import format_census
from iaf_jax.data.dataset import open_dataset, open_for_scoring
from iaf_jax.settings.schema import Data
from tests import sites
from tests.helpers import TINY_LEAN, write_scan

XYZ = np.random.default_rng(0).uniform(0, [20, 5, 3], (60, 3))
ASPRS = {"classes": {1: "other", 2: "ground", 5: "vegetation", 3: "vegetation", 4: "Vegetation"}, "ignore": [7]}


def lay_out(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".json"):
            (root / name).write_text(json.dumps(content))
        else:
            write_scan(root / name, XYZ, label=np.resize(np.array(content, np.int16), 60))
    return Data(root=str(root))


def meanings(dataset):
    """For each scene and code, the names that it stands for."""
    names = dataset.classes.names
    names = [*names, *("|".join(names[number] for number in group) for group in dataset.groups), None]
    return {
        scene.name: {code: names[scene.labels(np.array([code]))[0]] for code in scene.code_counts}
        for scene in dataset.train + dataset.validation
    }


def test_codes_with_one_name_are_one_class_with_the_lowest_code(tmp_path):
    dataset = open_dataset(
        lay_out(tmp_path, {"dataset.json": ASPRS, "train/a.ply": [2, 3, 4, 5, 7, -1], "val/b.ply": [5]})
    )
    assert (dataset.classes.codes, dataset.classes.names) == ((1, 2, 3), ("other", "ground", "vegetation"))
    assert dataset.class_counts.tolist() == [0, 10, 30]


def test_subfolders_meet_by_name(tmp_path):
    files = {
        "dataset.json": ASPRS,
        "train/a.ply": [1, 2],
        "train/turned/dataset.json": {"classes": {1: "ground", 2: "roof", 7: "other"}, "unit": "ft"},
        "train/turned/2020/a.ply": [1, 2, 7],
        "train/vague/dataset.json": {"classes": {1: ["vegetation", "other"], 2: "ground"}},
        "train/vague/a.ply": [1, 2, 7],
        "train/.trash/a.ply": [99],
        "val/plain/a.ply": [4],
    }
    dataset = open_dataset(lay_out(tmp_path, files))
    assert meanings(dataset) == {
        "a.ply": {1: "other", 2: "ground"},
        "turned/2020/a.ply": {1: "ground", 2: "roof", 7: "other"},
        "vague/a.ply": {1: "other|vegetation", 2: "ground", 7: None},
        "plain/a.ply": {4: "vegetation"},
    }
    assert dict(zip(dataset.classes.names, dataset.classes.codes, strict=True)) == {
        "other": 1,
        "ground": 2,
        "vegetation": 3,
        "roof": 8,
    }
    assert dataset.class_counts.tolist() == [60, 70, 10, 20] and "other or vegetation" in format_census(dataset)
    np.testing.assert_allclose(dataset.train[1].open().extent, 0.3048 * dataset.train[0].open().extent)


def test_each_producer_may_bring_its_own_split(tmp_path):
    files = {f"{name}/{part}/a.ply": [0, 1] for name in "xy" for part in ("train", "val", "test")}
    files |= {"x/dataset.json": {"classes": {0: "a", 1: "b"}}, "y/dataset.json": {"classes": {0: "b", 1: "a"}}}
    dataset = open_dataset(lay_out(tmp_path, files))
    assert [scene.name for scene in dataset.validation] == ["x/val/a.ply", "y/val/a.ply"] and len(dataset.train) == 2
    assert meanings(dataset)["y/val/a.ply"] == {0: "b", 1: "a"}


def test_subfolders_are_read_except_by_a_stored_run_that_read_none(tmp_path):
    data = lay_out(tmp_path, {"train/a.ply": [1, 2], "train/more/2020/a.ply": [9], "val/site/b.ply": [1]})
    assert list(meanings(open_dataset(data))) == ["a.ply", "more/2020/a.ply", "site/b.ply"]
    assert list(meanings(open_dataset(data, trained_on={"a.ply": ""}))) == ["a.ply", "site/b.ply"]
    for scan in list(tmp_path.glob("train/**/*.ply")):
        scan.unlink()
    with pytest.raises(UserError, match="none to train on"):
        open_dataset(data)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"dataset.json": ASPRS, "x/dataset.json": {"classes": {1: "other"}}}, r"x/a\.ply has the label codes \[2\]"),
        ({"x/dataset.json": ASPRS}, r"No dataset\.json names the classes of .*y/a\.ply"),
        ({"x/dataset.json": {"classes": {1: [["a"]]}}}, r"x/dataset\.json is not valid"),
    ],
)
def test_a_scan_that_its_map_does_not_cover_is_refused(tmp_path, files, cause):
    with pytest.raises(UserError, match=cause):
        open_dataset(lay_out(tmp_path, {"x/a.ply": [1, 2], "y/a.ply": [1, 2]} | files))


def test_other_data_is_scored_by_its_own_names_or_else_by_the_runs(tmp_path):
    trained = open_dataset(lay_out(tmp_path / "own", {"dataset.json": ASPRS, "a.ply": [2, 3]}))
    for files, want in (
        ({"a.ply": [2, 5, 7]}, {2: "ground", 5: "vegetation", 7: None}),
        (
            {"a.ply": [2, 7], "dataset.json": {"classes": {2: "VEGETATION", 7: "ground"}}},
            {2: "vegetation", 7: "ground"},
        ),
    ):
        data = lay_out(tmp_path / str(len(files)), files)
        assert meanings(open_for_scoring(data, trained.classes, trained.legends[""], (), {"x": ""})) == {"a.ply": want}


def test_score_counts_any_of_these_as_right(tmp_path, cli):
    classes = {"classes": {1: ["vegetation", "other"], 2: "ground", 3: "vegetation", 5: "vegetation", 9: "other"}}
    lay_out(tmp_path, {"map.json": classes, "truth.ply": [1, 1, 1, 5, 2, 2], "guess.ply": [5, 9, 2, 3, 2, 1]})
    flags = {"truth": "truth.ply", "prediction": "guess.ply", "classes": "map.json"}
    scores = json.loads(cli("score", "--json", *(f"--{key}={tmp_path / x}" for key, x in flags.items()))[1])
    assert scores["confusion"] == [[10, 0, 0, 10], [10, 20, 0, 0], [0, 0, 10, 0]]


@pytest.mark.slow
def test_what_each_producer_leaves_vague_is_learned_from_the_other(tmp_path, cli):
    producers = {
        "a": ({2: 2, 5: 1, 6: 1}, {2: "ground", 1: ["tree", "house"]}),
        "b": ({2: 9, 5: 9, 6: 2}, {9: ["ground", "tree"], 2: "house"}),
        "c": ({2: 0, 5: 4, 6: 0}, {0: ["ground", "house"], 4: "tree"}),
    }
    lay_out(tmp_path, {"data/dataset.json": {"classes": {2: "ground", 5: "tree", 6: "house"}}})

    def village(seed):
        xyz, _, codes = sites.village(seed, side=45)
        return xyz, (200 * (codes[:, None] == [2, 5, 6])).astype("u1"), codes

    for seed, (name, (recoded, classes)) in enumerate(list(producers.items()) * 3):
        xyz, rgb, codes = village(seed)
        write_scan(tmp_path / f"data/{name}/{seed}.ply", xyz, rgb, label=np.vectorize(recoded.get)(codes))
        lay_out(tmp_path, {f"data/{name}/dataset.json": {"classes": classes}})
    keys = TINY_LEAN | {"data.root": tmp_path / "data", "train.steps": 100, "crop.points": 800, "augment.mix": 0}
    command = ["--config=custom", f"--workdir={tmp_path / 'run'}", *(f"--config.{k}={v}" for k, v in keys.items())]
    status, output, _ = cli(*command, "--json")
    xyz, rgb, codes = village(30)
    labels = iaf_jax.load(tmp_path / "run").predict(xyz, rgb).labels
    assert (
        status == 0 and json.loads(output)["oa"] > 90 and all(np.mean(labels[codes == c] == c) > 0.9 for c in (2, 5, 6))
    )
    assert cli("report", command[1])[0] == cli(*command)[0] == 0
    lay_out(tmp_path, {"data/c/dataset.json": {"classes": {0: "ground", 4: "tree"}}})
    assert "legends.c.names.0" in cli(*command)[2]
