import json
import os
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial import cKDTree

from iaf_jax import UserError, io
from iaf_jax.data.dataset import open_dataset
from iaf_jax.data.datasets.rooms import NAMES, generate_room
from iaf_jax.data.scene import RawScene, Scene
from iaf_jax.inputs import augment
from iaf_jax.inputs.crops import Cropper
from iaf_jax.inputs.sampler import Sampler
from iaf_jax.metrics.confusion import confusion_matrix, summarise_confusion
from iaf_jax.settings.configs import load_settings
from iaf_jax.settings.schema import Augment, Data
from tests.helpers import cloud_of_kind, write_scan

XYZ = np.random.default_rng(0).uniform(0, [20, 5, 3], (500, 3))


def folder(root, names, codes=(2, 6), description=None):
    for name in names:
        write_scan(root / name, XYZ, label=np.resize(np.array(codes, np.int16), 500))
    if description:
        (root / "dataset.json").write_text(json.dumps(description), encoding="utf-8-sig")
    return Data(root=str(root))


def test_classes_are_the_codes_found(tmp_path):
    dataset = open_dataset(folder(tmp_path, ["train/a.ply", "val/b.ply"], (65, 2, -1, 6)))
    assert dataset.classes.codes == (2, 6, 65) and dataset.channels == ()
    assert dataset.classes.numbers(np.array([65, -1, 2, 7, 99])).tolist() == [2, -1, 0, -1, -1]


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        ({"classes": {"2": "ground"}}, r"a\.ply has the label codes \[6\]"),
        ({"clases": {}}, "dataset.json.*clases"),
        ({"classes": {"2": "a", "6": []}}, "dataset.json.*needs a name"),
        ({"label_field": "kind"}, r"a\.ply has no field `kind`"),
        ({"ignore": [2, 6]}, "No training point"),
    ],
)
def test_a_description_that_does_not_fit_is_refused(tmp_path, description, cause):
    with pytest.raises(UserError, match=cause):
        open_dataset(folder(tmp_path, ["train/a.ply", "val/b.ply"], description=description))


def test_many_loose_scans_are_split_by_file(tmp_path):
    dataset = open_dataset(folder(tmp_path, [f"{number}.ply" for number in range(10)]))
    assert (len(dataset.train), len(dataset.validation)) == (8, 2)
    assert len({scene.name for scene in dataset.train + dataset.validation}) == 10


def test_one_scan_is_split_with_a_gap(tmp_path):
    dataset = open_dataset(folder(tmp_path, ["only.ply"]))
    train, validation = (s.points["xyz"] + s.origin for s in (dataset.train[0].open(), dataset.validation[0].open()))
    assert len(validation) == 100 and len(train) > 350
    assert cKDTree(train).query(validation)[0].min() > 0.9


def test_the_cache_is_used_until_a_file_changes(tmp_path, monkeypatch):
    data = folder(tmp_path, ["train/a.ply", "val/b.ply"])
    open_dataset(data)
    read, opened = io.read_chunks, []
    monkeypatch.setattr(io, "read_chunks", lambda path, *rest: opened.append(path.name) or read(path, *rest))
    assert open_dataset(data).classes.codes == (2, 6) and not opened

    scan = tmp_path / "val/b.ply"
    before, content = scan.stat(), scan.read_bytes()
    with scan.open("r+b") as file:  # The same size, the same inode, and then the same modification time.
        file.write(content[:-2] + b"\x09\x00")
    os.utime(scan, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert open_dataset(data).classes.codes == (2, 6, 9) and opened == ["b.ply"]


def test_a_damaged_cache_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("IAF_JAX_CACHE", str(tmp_path / "cache"))
    data = folder(tmp_path, ["train/a.ply", "val/b.ply"])
    want = open_dataset(data).train[0].open().points["xyz"].copy()
    for pattern in ("*.npy", "*.npz"):
        for file in Path(tmp_path / "cache").rglob(pattern):
            os.truncate(file, 300)
        np.testing.assert_array_equal(open_dataset(data).train[0].open().points["xyz"], want)


@pytest.mark.parametrize("kind", ["random", "identical", "collinear", "lattice", "uneven"])
def test_a_column_equals_a_scan_of_all_points(kind):
    rng = np.random.default_rng(1)
    xyz = np.r_[cloud_of_kind(kind, 5000, rng), [[np.nan, 0, 0], [1e12, 0, 0]]]
    scene = Scene.of(RawScene(xyz, {}))
    local = scene.points["xyz"]
    np.testing.assert_allclose(local + scene.origin, xyz[scene.points["row"]], atol=1e-5)
    assert len(scene) == 5001
    for center, size in zip(rng.choice(local, 30), 10 ** rng.uniform(-2, 3, 30), strict=True):
        want = np.flatnonzero((np.abs(local - center)[:, :2] <= size / 2).all(axis=1))
        np.testing.assert_array_equal(scene.column(center, size), want)


def test_the_papers_sampler_draws_centred_two_metre_columns(rooms):
    still = {"augment.rotate": False, "augment.color_jitter": 0, "augment.channel_drop": 0}
    settings = load_settings("custom:iaf_net", {"data.root": str(rooms)} | still)
    sampler = Sampler(open_dataset(settings.data), settings, Cropper(settings.crop, ("rgb",)))
    example = sampler.example(3, 1)
    (xyz, features), source = example.crop[:2], io.read(rooms / "train" / example.scene)
    assert xyz.shape == (8192, 3) and (np.ptp(xyz, axis=0)[:2] <= 2).all() and np.ptp(xyz[:, 2]) > 2.3
    np.testing.assert_allclose(xyz.mean(axis=0, dtype=float), 0, atol=1e-5)
    in_source = {(*rgb, label) for rgb, label in zip(source.rgb.tolist(), source.labels().tolist(), strict=True)}
    assert set(map(tuple, np.c_[np.rint((features + 0.5) * 255), example.labels].tolist())) <= in_source
    np.testing.assert_array_equal(sampler.example(3, 1).crop.xyz, xyz)
    assert not np.array_equal(sampler.example(4, 1).crop.xyz, xyz)


def test_augmentation_turns_rigidly_about_z_and_keeps_colour_in_range():
    rng = np.random.default_rng(2)
    moved = augment.move(XYZ, Augment(flip=True), rng)
    np.testing.assert_allclose(moved @ moved.T, XYZ @ XYZ.T)
    assert np.array_equal(moved[:, 2], XYZ[:, 2]) and not np.allclose(moved, XYZ)
    rgb = rng.random((100, 3))
    jittered = augment.recolor(rgb, Augment(), rng)
    assert jittered.min() >= 0 and jittered.max() <= 1 and 0.005 < np.abs(jittered - rgb).mean() < 0.3


@pytest.mark.parametrize("clue", [lambda room: room.rgb, lambda room: room.xyz[:, 2:]], ids=["colour", "height"])
def test_one_clue_does_not_solve_generated_rooms(clue):
    rooms = [generate_room(np.random.default_rng(seed), 40) for seed in range(16)]
    (known, labels), (asked, truth) = (
        (np.concatenate([clue(room) for room in part]), np.concatenate([room.labels() for room in part]))
        for part in (rooms[:12], rooms[12:])
    )
    votes = labels[cKDTree(known).query(asked, 15)[1]]
    guess = (votes[..., None] == np.arange(len(NAMES))).sum(axis=1).argmax(axis=1)
    scores = summarise_confusion(confusion_matrix(truth, guess, len(NAMES)), NAMES)
    assert not scores["absent"] and scores["miou"] < 30
