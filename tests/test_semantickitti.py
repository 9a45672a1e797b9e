import json
import shutil
import zipfile

import numpy as np
import pytest

from iaf_jax import UserError
from iaf_jax.data.dataset import open_dataset
from iaf_jax.data.datasets import semantickitti
from iaf_jax.io import kitti
from iaf_jax.settings.schema import Data
from tests.helpers import TINY_LEAN

# The benchmark's raw codes for each of its classes, in its order. The first row is not scored.
ROWS = (
    "0 1 52 99,10 252,11,15,18 258,20 13 16 256 257 259,30 254,31 253,32 255,40 60,44,48,49,50,51,70,71,72,80,81"
).split(",")
NUMBER = {int(code): number for number, row in enumerate(ROWS) for code in row.split()}
WRITTEN = [int(row.split()[0]) for row in ROWS[1:]]


def write_scan(root, sequence, frame, codes=tuple(NUMBER), size=700):
    """Returns its points and raw codes. Labels have instance ids in their upper halves."""
    rng, folder = np.random.default_rng([sequence, frame]), root / f"sequences/{sequence:02}"
    points, raw = rng.uniform([-6, -6, -2, 0], [6, 6, 0, 1], (size, 4)).astype("<f4"), np.resize(codes, size)
    for name in ("velodyne", "labels")[: 1 + (sequence < 11)]:
        (folder / name).mkdir(parents=True, exist_ok=True)
    points.tofile(folder / f"velodyne/{frame:06}.bin")
    if sequence < 11:
        (raw + (rng.integers(2**16, size=size) << 16)).astype("<u4").tofile(folder / f"labels/{frame:06}.label")
    (folder / "poses.txt").write_text("1 0 0 0 0 1 0 0 0 0 1 0\n")
    (folder / f"velodyne/._{frame:06}.bin").write_bytes(b"Mac")
    return points, raw


@pytest.fixture
def root(tmp_path):
    for sequence, frame in ((0, 0), (0, 1), (10, 0), (8, 0), (11, 0), (11, 1), (21, 0)):
        write_scan(tmp_path / "dataset", sequence, frame)
    return tmp_path / "dataset"


def opened(root):
    return open_dataset(Data(kind="semantickitti", root=str(root)))


def official(truth, prediction):
    """Mean IoU, accuracy and each IoU of two .label files' contents, counted class by class."""
    truth, prediction = (np.array([NUMBER[code & 0xFFFF] for code in side.tolist()]) for side in (truth, prediction))
    truth, prediction = truth[truth > 0], prediction[truth > 0]
    iou = [
        100 * np.sum((truth == n) & (prediction == n)) / max(np.sum((truth == n) | (prediction == n)), 1)
        for n in range(1, 20)
    ]
    return np.mean(iou), 100 * np.mean((truth == prediction)[prediction > 0]), iou


def assert_official(scores, truth, prediction):
    miou, accuracy, iou = official(truth, prediction)
    np.testing.assert_allclose([scores["miou"], scores["oa"]], [miou, accuracy])
    np.testing.assert_allclose([value or 0 for value in scores["iou"].values()], iou)


@pytest.mark.parametrize("place", [".", "..", "sequences"])
def test_sequences_are_split_and_every_code_gets_its_class(root, place):
    points, raw = write_scan(root, 8, 0)
    dataset = opened((root / place).resolve())
    assert [scene.name for scene in dataset.train] == ["00/000000", "00/000001", "10/000000"]
    (scene,) = dataset.validation
    found = np.sort(scene.open().points, order="row")
    assert scene.labels(found["code"]).tolist() == [NUMBER[code] - 1 for code in raw]
    assert scene.counts.tolist() == np.bincount([NUMBER[code] for code in raw])[1:].tolist()
    np.testing.assert_allclose(found["xyz"] + scene.open().origin, points[:, :3], atol=1e-4)
    np.testing.assert_array_equal(found["intensity"], points[:, 3])
    assert list(dataset.classes.codes) == WRITTEN and dataset.channels == ("intensity",)
    assert "3 of 19130 training and 1 of 4071" in dataset.notes[0]


def test_the_two_downloads_may_lie_side_by_side(root):
    for labels in list(root.glob("sequences/*/labels")):
        (target := root.parent / "both/data_odometry_labels/dataset" / labels.parent.relative_to(root)).mkdir(
            parents=True
        )
        shutil.move(labels, target)
    shutil.move(root, root.parent / "both/data_odometry_velodyne/dataset")
    dataset = opened(root.parent / "both")
    assert (len(dataset.train), len(dataset.validation)) == (3, 1) and len(dataset.train[0].open()) == 700


def test_scans_are_not_copied_and_only_changed_labels_are_read_again(root, tmp_path, monkeypatch):
    monkeypatch.setenv("IAF_JAX_CACHE", str(tmp_path / "cache"))
    opened(root)
    assert sum(file.stat().st_size for file in (tmp_path / "cache").rglob("*.*")) < 700 * kitti.POINT_BYTES
    write_scan(root, 0, 1, codes=(10, 252, 40), size=30)
    read, reader = [], kitti.read_labels
    monkeypatch.setattr(kitti, "read_labels", lambda file: read.append(file.name) or reader(file))
    assert opened(root).train[1].code_counts == {10: 10, 40: 10, 252: 10} and read == ["000001.label"]


def test_without_sequence_08_a_stretch_of_road_is_held_out(tmp_path):
    for frame in (0, 1, 100, 101, 200, 201, 300, 301, 400, 401):
        write_scan(tmp_path, 0, frame)
    first, second = (scene.name for scene in opened(tmp_path).validation)
    assert first[:-1] == second[:-1]


def test_the_strips_of_a_lone_scan_count_their_own_points(tmp_path):
    write_scan(tmp_path, 8, 0)
    dataset = opened(tmp_path)
    assert all(scene.size == len(scene.open()) < 700 for scene in dataset.train + dataset.validation)


def test_faults_are_named(root):
    (root / "sequences/00/labels/000001.label").unlink()
    assert "from 000001.bin, have no .label" in opened(root).notes[0]
    write_scan(root, 10, 0, codes=range(20))
    with pytest.raises(UserError, match=r"10/labels/000000\.label has the codes \[2, 3.*renumbered"):
        opened(root)
    np.zeros(5, "<u4").tofile(root / "sequences/10/labels/000000.label")
    with pytest.raises(UserError, match=r"has 5 labels, and .*000000\.bin has 700 points"):
        opened(root)
    with pytest.raises(UserError, match=r"No labelled SemanticKITTI.*semantic-kitti\.org"):
        opened(root / "sequences/11")
    assert len(semantickitti.find_splits(Data(root=str(root / "sequences/11")))[0]["test"]) == 2


@pytest.mark.parametrize("truth, prediction", [("08", "08"), ("08/labels", "08/predictions")])
def test_score_follows_the_official_rules(tmp_path, cli, truth, prediction):
    _, raw = write_scan(tmp_path, 8, 0, codes=(0, 52, 10, 252, 13, 40, 60, 70, 254))
    rng = np.random.default_rng(0)
    guess = np.where(rng.random(700) < 0.6, raw, rng.choice(list(NUMBER), 700)).astype("<u4")
    (folder := tmp_path / "ours/08/predictions").mkdir(parents=True)
    guess.tofile(folder / "000000.label")
    folders = "--truth", tmp_path / "sequences" / truth, "--prediction", tmp_path / "ours" / prediction
    scores = json.loads(cli("score", *folders, "--classes=semantickitti", "--json", "--k=5")[1])
    assert_official(scores, raw, guess)
    assert len(scores["absent"]) == 14 and scores["miou_of"]["present"] == pytest.approx(scores["miou"] * 19 / 5)


@pytest.mark.slow
def test_a_run_is_scored_officially_and_gives_a_submission(root, tmp_path, cli):
    _, raw = write_scan(root, 8, 0, codes=(0, 99, 10, 252, 13, 40, 60, 70, 254))
    keys = TINY_LEAN | {"data.root": root, "train.steps": 3, "crop.buckets": 1}
    run = f"--workdir={tmp_path / 'run'}"
    status, output, _ = cli(
        "--config=semantickitti:lean_small", run, "--json", *(f"--config.{k}={x}" for k, x in keys.items())
    )
    assert status == 0 and cli("submit", run, "--split=val", f"--output={tmp_path / 'val'}")[0] == 0
    assert_official(json.loads(output), raw, np.fromfile(tmp_path / "val/sequences/08/predictions/000000.label", "<u4"))
    assert cli("submit", run, f"--output={tmp_path / 'test.zip'}")[0] == 0
    with zipfile.ZipFile(tmp_path / "test.zip") as archive:
        names = "/11/ /11/predictions/ /11/predictions/000000.label /11/predictions/000001.label /21/ /21/predictions/"
        assert archive.namelist() == [f"sequences{name}" for name in f"/ {names} /21/predictions/000000.label".split()]
        labels = np.frombuffer(archive.read("sequences/21/predictions/000000.label"), "<u4")
    assert len(labels) == 700 and set(labels) <= set(WRITTEN)


def test_the_real_scans_have_the_counts_of_their_label_files(reference_data):
    (scene,) = opened(root := reference_data / "data/semantickitti").validation
    raw = np.fromfile(root / "sequences/08/labels/000000.label", "<u4") & 0xFFFF
    assert scene.counts.tolist() == np.bincount([NUMBER[code] for code in raw.tolist()], minlength=20)[1:].tolist()
