import json
import shutil

import numpy as np
import pytest
from matplotlib.image import imread
from scipy.spatial import cKDTree
from scipy.special import softmax

import iaf_jax
from iaf_jax.data.scene import RawScene
from iaf_jax.inference.model import Model
from iaf_jax.inference.segmenter import Segmenter
from iaf_jax.inference.tiling import SpilledScan
from iaf_jax.inference.voting import Votes
from iaf_jax.inputs.crops import Crop
from iaf_jax.metrics.reliability import with_confidence
from iaf_jax.settings.configs import override
from tests.helpers import STEPS, run_process, write_scan


@pytest.fixture(scope="module")
def segmenter(trained_run):
    return iaf_jax.load(trained_run)


@pytest.fixture(scope="module")
def room(rooms):
    return iaf_jax.read(rooms / "val/room_0.ply")


def test_votes_add_up_and_unseen_points_copy_the_nearest_seen():
    votes = Votes(np.array([[0.0, 0, 0], [1, 0, 0], [5, 0, 0], [0.9, 0, 0]]), 2, 1, None)
    said = np.log(np.array([[0.1, 0.9], [0.6, 0.4], [0.6, 0.4], [0.8, 0.2]], np.float32))
    votes.add(
        Crop(*[None] * 4, members=np.array([0, 0, 0, 1]), slots=np.arange(4)), {"log_probabilities": said}, np.ones(4)
    )
    labels, confidence, *_ = votes.count()
    assert labels.tolist() == [1, 0, 0, 0]
    np.testing.assert_allclose(confidence, [softmax(said[:3].mean(axis=0))[1], 0.8, 0.8, 0.8], rtol=1e-5)


@pytest.mark.parametrize("count", [0, 1, 5, 100])
def test_tiny_clouds_get_one_label_per_point(segmenter, room, count):
    labels, confidence = segmenter.predict(room.xyz[:count], room.rgb[:count])
    assert labels.shape == (count,) and set(labels) <= set(segmenter.classes.codes)
    assert ((confidence >= 0.1) & (confidence <= 1)).all()


def test_map_coordinates_a_stray_point_and_nan_rows_change_no_label(segmenter, room):
    want = segmenter.predict(room.xyz, room.rgb).labels
    assert len(set(want)) > 2
    np.testing.assert_array_equal(segmenter.predict(room.xyz + [600_000, 4_800_000, 300], room.rgb).labels, want)
    extra = [[-100, -100, -5], [np.nan, 0, 0]]
    got = segmenter.predict(np.r_[extra, room.xyz], np.r_[room.rgb[:2], room.rgb])
    np.testing.assert_array_equal(got.labels[2:], want)
    assert got.labels[0] in segmenter.classes.codes and (got.labels[1], got.confidence[1]) == (-1, 0)


@pytest.mark.parametrize("change", [{}, {"eval.batch_size": 8}])
def test_labels_repeat_at_any_batch_size(segmenter, trained_run, room, change):
    again = Segmenter.load(trained_run, overrides=change).predict(room.xyz, room.rgb)
    np.testing.assert_array_equal(again.labels, segmenter.predict(room.xyz, room.rgb).labels)


def test_channel_dropout_lets_a_scan_go_without_colour(segmenter, room):
    bare, black = segmenter.predict(room.xyz), segmenter.predict(room.xyz, np.zeros_like(room.rgb))
    np.testing.assert_array_equal(bare.labels, black.labels)
    assert np.mean(bare.labels == room.labels()) > 0.5


def test_without_dropout_a_missing_channel_is_named(segmenter, room):
    strict = Segmenter(
        Model.of(override(segmenter.model.settings, {"augment.channel_drop": 0}), segmenter.model.manifest), None
    )
    with pytest.raises(iaf_jax.UserError, match="no `rgb` channel"):
        strict.predict(room.xyz)


def test_test_time_augmentation_adds_votes(segmenter, trained_run, room):
    voting = Segmenter.load(trained_run, overrides={"eval.augmentations": 3})
    once, thrice = (each.predict(room.xyz, room.rgb) for each in (segmenter, voting))
    assert 0.7 < np.mean(once.labels == thrice.labels) < 1
    assert voting.model.protocol().describe()["augmentations"] == 3


def test_tiles_label_every_point_as_the_whole_does(segmenter, trained_run, rooms):
    clouds = [iaf_jax.read(path) for path in sorted((rooms / "val").iterdir())]
    xyz = np.concatenate([cloud.xyz + [7 * number, 0, 0] for number, cloud in enumerate(clouds)] + [[[np.nan] * 3]])
    rgb = np.concatenate([cloud.rgb for cloud in clouds] + [clouds[0].rgb[:1]]).astype(np.uint16) * 257
    truth = np.concatenate([cloud.labels() for cloud in clouds] + [[-1]])
    tiled = Segmenter.load(trained_run, overrides={"eval.memory_gb": 0.001}).predict(xyz, rgb)
    whole = segmenter.predict(xyz, rgb)
    assert (tiled.confidence[:-1] >= 0.1).all() and tiled.labels[-1] == -1
    assert np.mean(tiled.labels == whole.labels) > 0.97
    assert abs(np.mean(tiled.labels == truth) - np.mean(whole.labels == truth)) < 0.005


def test_tiles_share_out_the_points_and_overlap(tmp_path):
    xyz = np.r_[np.random.default_rng(0).uniform(-20, 20, (9000, 3)), [[1e6, -3e6, 0]]]
    spilled = SpilledScan((RawScene(part, {}) for part in np.array_split(xyz, 4)), 1.0, tmp_path)
    tiles = list(spilled.tiles(1000))
    assert sorted(np.concatenate([tile.rows[tile.owned] for tile in tiles])) == list(range(9001))
    for scan, rows, owned, _ in tiles:
        np.testing.assert_array_equal(scan.xyz, xyz[rows])
        within_margin = np.isfinite(cKDTree(scan.xyz[owned, :2]).query(xyz[:, :2], distance_upper_bound=1.0)[0])
        assert owned.sum() <= 1000 and set(np.flatnonzero(within_margin)) <= set(rows)


@pytest.mark.parametrize(("factor", "problem"), [(1000, "apart"), (0.001, "across")])
def test_an_implausible_scale_is_refused_with_the_remedy(segmenter, room, factor, problem):
    with pytest.raises(iaf_jax.UserError, match=f"{problem}.*--unit"):
        segmenter.predict(room.xyz * factor, room.rgb)


def test_unit_and_up_axis_give_the_same_labels(segmenter, trained_run, room, tmp_path, cli):
    scan = write_scan(tmp_path / "y_up.ply", room.xyz[:, [0, 2, 1]] * [1000, 1000, -1000], room.rgb)
    options = ["--unit=mm", "--up-axis=y", "--field=kind", f"--output={tmp_path / 'out.ply'}"]
    assert cli("predict", f"--workdir={trained_run}", scan, *options)[0] == 0
    labelled = iaf_jax.read(tmp_path / "out.ply")
    assert np.mean(labelled.fields["kind"] == segmenter.predict(room.xyz, room.rgb).labels) > 0.995
    np.testing.assert_array_equal(labelled.xyz, iaf_jax.read(scan).xyz)

    manifest = shutil.copytree(trained_run, tmp_path / "run") / "run.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"unit": "mm", "up_axis": "y"}))
    assert "as in training" in cli("predict", f"--workdir={manifest.parent}", scan, options[-1])[2]
    np.testing.assert_array_equal(iaf_jax.read(tmp_path / "out.ply").fields["prediction"], labelled.fields["kind"])


def test_predict_keeps_the_scan_and_agrees_with_eval(trained_run, rooms, tmp_path, cli):
    workdir = shutil.copytree(trained_run, tmp_path / "moved")
    assert cli("predict", f"--workdir={workdir}", f"--output={tmp_path / 'out'}", rooms / "val", "--picture")[0] == 0
    hits = []
    for source in (rooms / "val").iterdir():
        scan, labelled = iaf_jax.read(source), iaf_jax.read(tmp_path / "out" / source.name)
        assert list(labelled.fields) == [*scan.fields, "prediction", "confidence"]
        assert all(np.array_equal(labelled.fields[name], values) for name, values in scan.fields.items())
        hits += list(labelled.fields["prediction"] == scan.labels())
    assert 100 * np.mean(hits) == pytest.approx(json.loads((workdir / "results.json").read_text())["oa"])
    assert (imread(tmp_path / "out/room_0.png")[..., :3] == [0, 0, 1]).all(axis=-1).any()  # The floor's blue.


def test_calibrated_probabilities_keep_their_order_and_peak_at_the_confidence():
    rng = np.random.default_rng(0)
    odds, confidence = rng.gamma(0.5, size=(500, 4)).astype("f4") + 0.01, rng.uniform(0.26, 0.99, 500).astype("f4")
    got = with_confidence(odds, confidence)
    np.testing.assert_allclose([got.sum(axis=1), got.max(axis=1)], [np.ones(500), confidence], atol=1e-5)
    np.testing.assert_array_equal(got.argsort(axis=1), odds.argsort(axis=1))
    own = odds / odds.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(with_confidence(odds, own.max(axis=1)), own, atol=1e-6)


@pytest.mark.parametrize("memory_gb", [1, 0.002])
def test_probabilities_and_features_in_python_and_in_files(trained_run, room, tmp_path, cli, monkeypatch, memory_gb):
    monkeypatch.setattr("iaf_jax.inference.prediction._MOST_IN_MEMORY", memory_gb * 1e6)
    segmenter = Segmenter.load(trained_run, overrides={"eval.memory_gb": memory_gb})
    labels, confidence = result = segmenter.predict(room.xyz, room.rgb, probabilities=True, features=True)
    np.testing.assert_array_equal(np.take(segmenter.classes.codes, result.probabilities.argmax(axis=1)), labels)
    np.testing.assert_allclose(result.probabilities.max(axis=1), confidence, atol=1e-4)
    np.testing.assert_allclose(result.probabilities.sum(axis=1), 1, atol=1e-5)
    alike = cKDTree(result.features[::2]).query(result.features[1::2])[1]
    assert np.mean(labels[::2][alike] == labels[1::2]) > 0.8 > np.bincount(labels).max() / len(labels)

    flags = [f"--config.eval.memory_gb={memory_gb}", "--probabilities", "--features", f"--output={tmp_path / 'a.laz'}"]
    assert cli("predict", f"--workdir={trained_run}", room.name, *flags)[0] == 0
    fields = iaf_jax.read(tmp_path / "a.laz").fields
    np.testing.assert_array_equal([fields[f"probability_{code}"] for code in range(10)], result.probabilities.T)
    np.testing.assert_array_equal([fields[name] for name in fields if "feature_" in name], result.features.T)


def test_one_bad_scan_does_not_stop_the_rest(trained_run, rooms, tmp_path, cli):
    (tmp_path / "bad.ply").write_text("not a scan")
    scans = [tmp_path / "bad.ply", tmp_path / "absent.ply", rooms / "val/room_0.ply"]
    status, _, log = cli("predict", f"--workdir={trained_run}", f"--output={tmp_path / 'out'}", *scans)
    assert status == 1 and "bad.ply" in log and "absent.ply" in log
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["room_0.ply"]


def test_eval_follows_the_checkpoint_the_data_and_the_protocol(trained_run, room, tmp_path, cli):
    def evaluate(*options):
        return json.loads(cli("eval", f"--workdir={trained_run}", f"--data={tmp_path}", "--json", *options)[1])

    write_scan(tmp_path / "new.ply", room.xyz, room.rgb, label=room.labels())
    latest, earlier = evaluate("--step=latest"), evaluate("--step=50")
    assert (latest["step"], earlier["step"], latest["points"]) == (STEPS, 50, len(room))
    assert latest["confusion"] != earlier["confusion"]
    write_scan(tmp_path / "new.ply", room.xyz, room.rgb, label=np.ones(len(room), np.int32))
    changed = evaluate("--protocol=paper", "--config.eval.stride=1")
    assert len(changed["absent"]) == 9
    assert changed["protocol"].items() >= {"name": "paper", "stride": 1, "fill": 1}.items()


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_any_device_count_gives_the_same_confusion_matrix(trained_run, devices):
    scores = json.loads(run_process("eval", f"--workdir={trained_run}", "--json", devices=devices))
    assert scores["confusion"] == json.loads((trained_run / "results.json").read_text())["confusion"]
