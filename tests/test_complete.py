import json
import subprocess
import sys

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import iaf_jax
from benchmarks import dabs as benchmark
from iaf_jax import io
from iaf_jax.completion.dabs import Dabs
from iaf_jax.completion.graph import Graph
from iaf_jax.completion.nodes import NO_NODE, Nodes, outwards
from iaf_jax.completion.prior import Advice, Prior
from iaf_jax.completion.segments import segmentations
from iaf_jax.completion.site import Site
from iaf_jax.data.classes import Classes
from iaf_jax.data.datasets.rooms import NAMES, generate_room
from iaf_jax.data.datasets.surveys import write_survey
from iaf_jax.data.scene import RawScene
from iaf_jax.runtime.caches import cache_folder
from tests.helpers import REPOSITORY, snapshot, write_scan


def room_painter(seed=0, density=600):
    cloud = generate_room(np.random.default_rng(seed), density)
    return benchmark.Painter(RawScene(cloud.xyz, {"rgb": cloud.rgb}), cloud.labels() + 1, 0.15, False)


@pytest.fixture(scope="module")
def room():
    """The painter, the dabs' centres, the painted labels and what `complete` makes of them."""
    painter = room_painter()
    labels = painter.painted(centers := painter.first_dabs(np.random.default_rng(0)))
    return painter, centers, labels, iaf_jax.complete(painter.scan.xyz, labels, **painter.scan.channels)


def corner(count=3000):
    """A floor (3) and a wall (8), with two dabs on each."""
    xyz = np.random.default_rng(0).uniform(0, 2, (count, 3))
    truth = np.where(np.arange(count) % 2, 3, 8)
    xyz[truth == 3, 2], xyz[truth == 8, 0] = 0, 0
    dabs = [[1, 0.5, 0], [1.5, 1.5, 0], [0, 0.5, 1], [0, 1.5, 1.5]]
    return xyz, truth, np.where(cdist(xyz, dabs).min(axis=1) < 0.15, truth, 0)


def test_it_beats_a_plain_forest_and_keeps_the_painted_labels(room):
    painter, _, labels, result = room
    assert painter.iou(labels, result.labels) > max(75, painter.iou(labels, painter.forest(labels)) + 5)
    assert (result.labels == labels)[labels > 0].all() and (result.confidence[labels > 0] == 1).all()
    right = result.labels == painter.truth
    assert result.confidence[right].mean() > result.confidence[~right].mean() + 0.15


def test_review_numbers_ten_patches_where_the_errors_are(room):
    painter, _, labels, result = room
    xyz, wrong = painter.scan.xyz, result.labels != painter.truth
    assert result.review[result.suggested].tolist() == list(range(1, 11)) and not result.review[labels > 0].any()
    for number, center in enumerate(result.suggested, 1):
        assert cdist(xyz[result.review == number], xyz[[center]]).max() < 0.22
    assert wrong[result.review > 0].mean() > 4 * wrong.mean()


def test_a_wrong_dab_is_named_and_kept_but_not_learned(room):
    painter, centers, _, _ = room
    codes, slip = painter.truth[centers], 5 + 2
    assert NAMES[codes[slip] - 1] == "floor"
    codes[slip] = NAMES.index("board") + 1
    labels = painter.painted(centers, codes)
    result, xyz = iaf_jax.complete(painter.scan.xyz, labels, **painter.scan.channels), painter.scan.xyz
    assert cdist(xyz[result.doubted], xyz[[centers[slip]]]).min() < 0.15
    assert result.labels[centers[slip]] == codes[slip]
    assert np.mean(result.labels[(painter.truth == 2) & (labels == 0)] == codes[slip]) < 0.002


@pytest.mark.parametrize("change", ["map", "millimetres", "strays", "codes"])
def test_it_withstands_what_real_scans_have(room, change):
    painter, _, labels, clean = room
    xyz, channels, table = painter.scan.xyz.copy(), painter.scan.channels, np.arange(12)
    if change == "strays":
        xyz[np.flatnonzero(labels == 0)[::3000]] = [[5e4, 0, -60]]
    xyz = {"map": xyz + [6e5, 5e6, 300], "millimetres": xyz * 1000}.get(change, xyz)
    table = np.r_[0, 70_000 - 7 * table[1:]] if change == "codes" else table
    result = iaf_jax.complete(xyz, table[labels], **channels)
    back = np.argmax(result.labels[:, None] == table, axis=1)
    assert painter.iou(labels, back) > painter.iou(labels, clean.labels) - (0.5 if change == "codes" else 5)


def test_dabs_on_one_storey_label_the_next(room):
    painter, _, labels, _ = room
    above = painter.scan._replace(xyz=painter.scan.xyz + [0, 0, np.ptp(painter.scan.xyz[:, 2]) + 0.3])
    both = RawScene.joined([painter.scan, above])
    found = iaf_jax.complete(both.xyz, np.r_[labels, 0 * labels], **both.channels).labels
    lower, upper = (painter.iou(labels, part) for part in np.split(found, 2))
    assert upper > max(lower - 8, 70)


def test_floors_are_found_far_from_the_dabs_too(room, monkeypatch):
    painter, _, labels, _ = room
    rise = np.ptp(painter.scan.xyz[:, 2]) + 0.3
    storeys = RawScene.joined([painter.scan._replace(xyz=painter.scan.xyz + [0, 0, rise * up]) for up in range(4)])
    monkeypatch.setattr("iaf_jax.completion.site.CHUNK_POINTS", len(labels))
    floors = Site.of(storeys._replace(codes=np.pad(labels, (0, 3 * len(labels)))), (0,), (), "").floors
    np.testing.assert_allclose(floors, painter.scan.xyz[:, 2].min() + rise * np.arange(4), atol=0.1)


def test_it_beats_the_forest_without_colour(room):
    painter, _, labels, _ = room
    painter = painter._replace(scan=RawScene(painter.scan.xyz, {}))
    assert painter.iou(labels, painter.completed(labels).labels) > painter.iou(labels, painter.forest(labels)) + 5


@pytest.mark.parametrize(
    "xyz",
    [
        np.eye(3)[:2],
        np.eye(3),
        np.zeros((40, 3)),
        np.arange(40.0)[:, None] * [0, 0, 0.1],
        np.repeat(np.eye(3), 20, axis=0),
    ],
)
def test_degenerate_clouds_get_a_painted_class_everywhere(xyz):
    labels = np.r_[4, np.zeros(len(xyz) - 2), 9]
    result = iaf_jax.complete(xyz, labels)
    assert result.labels[[0, -1]].tolist() == [4, 9] and set(result.labels) == {4, 9}
    assert ((result.confidence >= 0.5) & (result.confidence <= 1)).all()


def test_points_with_no_position_keep_their_code():
    xyz, truth, labels = corner()
    xyz[:2], labels = np.nan, np.r_[np.nan, 5, labels[2:]]
    found, confidence = iaf_jax.complete(xyz, labels)
    assert found[:2].tolist() == [-1, 5] and not confidence[:2].any()
    assert np.mean(found == truth) > 0.97


def test_nodes_of_a_large_scan_are_those_nearest_to_the_dabs(monkeypatch):
    monkeypatch.setattr("iaf_jax.completion.nodes.CHUNK_POINTS", 300)
    xyz, _, labels = corner()
    nodes, distance = Nodes.of(xyz, outwards(xyz, labels - 1), 1.0, 500), cdist(xyz, xyz[labels > 0]).min(axis=1)
    covered = nodes.owners != NO_NODE
    assert len(nodes.rows) == 500 and distance[covered].max() < distance[~covered].min() + 0.03
    assert (nodes.owners[covered] == cdist(xyz[covered], xyz[nodes.rows]).argmin(axis=1)).all()
    np.testing.assert_allclose(nodes.means(xyz), [xyz[nodes.owners == node].mean(axis=0) for node in range(500)])


def test_dabs_are_connected_patches_and_a_large_area_is_several():
    xyz, truth, labels = corner()
    assert Dabs.of(xyz, labels - 1).classes.tolist() == [2, 2, 7, 7]
    assert np.bincount(Dabs.of(xyz, np.where(truth == 3, 0, -1)).classes).tolist() == [9]


def test_segments_stop_at_folds_and_at_changes_of_colour():
    xyz, truth, _ = corner(8000)
    red = xyz[:, 1] > 1
    cuts = segmentations(Graph.of(RawScene(xyz, {"rgb": red[:, None] * [200.0, 0, 0]}), 1.0))

    def purity(segments, parts):
        return sum(np.bincount(parts[segments == each]).max() for each in set(segments)) / len(parts)

    by_shape, by_colour = cuts[2], cuts[10]
    assert by_shape.max() < 20 and purity(by_shape, truth) > 0.97 and purity(by_shape, red * 1) < 0.6
    assert by_colour.max() == 1 and purity(by_colour, red * 1) == 1


@pytest.mark.parametrize("extension", ["ply", "laz", "csv", "pcd"])
def test_the_command_writes_three_fields_and_prints_places_in_the_files_frame(cli, tmp_path, extension):
    xyz, truth, labels = corner()
    xyz = np.round(xyz[:, [0, 2, 1]] * [100, 100, -100] + [700, 30, 50], 1)
    blank, name = (1, "classification") if extension == "laz" else (0, "label")
    source = write_scan(tmp_path / f"a.{extension}", xyz, **{name: np.where(labels, labels, blank).astype("u1")})
    arguments = "complete", f"--output={tmp_path}/b.{extension}", source, "--unit=cm", "--up-axis=y"
    status, out, _ = cli(*arguments, "--json")
    written, places = io.read(tmp_path / f"b.{extension}"), json.loads(out)["review"]
    assert status == 0 and np.mean(written.fields["prediction"] == truth) > 0.97
    assert (written.fields[name] == np.where(labels, labels, blank)).all()
    gaps = cdist([place["xyz"] for place in places], written.xyz)
    assert gaps.min(axis=1).max() < 1e-3 and written.fields["review"][gaps.argmin(axis=1)].tolist() == [*range(1, 11)]
    assert f"{places[0]['xyz'][2]:.3f}  {places[0]['code']}" in cli(*arguments)[1].splitlines()[2]


@pytest.mark.parametrize("prefix", ["", "scalar_"])
def test_an_output_with_more_dabs_is_the_next_input(cli, tmp_path, prefix):
    """CloudCompare saves each field as floats, under a prefix."""
    xyz, _, labels = corner()
    cli("complete", f"--output={tmp_path}/1.ply", write_scan(tmp_path / "0.ply", xyz, label=labels), "--picture")
    fields = dict(io.read(tmp_path / "1.ply").fields)
    fields["label"] = np.where(fields["review"] == 1, 20, fields["label"])
    saved = {prefix + name: values.astype("f4") for name, values in fields.items() if name not in "xyz"}
    assert cli("complete", f"--output={tmp_path}/3.ply", write_scan(tmp_path / "2.ply", xyz, **saved))[0] == 0
    again = io.read(tmp_path / "3.ply")
    assert len(again.fields) == 7 and (again.fields[again.find("prediction")][fields["review"] == 1] == 20).all()
    assert (tmp_path / "1.png").stat().st_size > 10_000


def test_dabs_painted_on_the_last_output_are_not_overwritten(cli, tmp_path):
    xyz, _, labels = corner()
    command = "complete", f"--output={tmp_path}/b.ply", write_scan(tmp_path / "a.ply", xyz, label=labels)
    cli(*command)
    output = io.read(tmp_path / "b.ply")
    io.write(tmp_path / "b.ply", output.with_fields({"label": np.where(output.fields["review"] == 1, 3, labels)}))
    assert "has dabs that" in cli(*command)[2] and (io.read(tmp_path / "b.ply").labels() != labels).any()
    assert cli(*command, "--overwrite")[0] == 0


def test_las_noise_stays_noise_but_its_code_can_be_painted(cli, tmp_path):
    xyz, truth, labels = corner()
    noise = np.flatnonzero(labels == 0)[::100]
    xyz[noise, 2] -= np.linspace(1, 20, len(noise))
    codes = np.select([labels == 3, labels == 8], [12, 2], 1).astype("u1")
    codes[noise], withheld = 7, np.arange(len(xyz)) == np.flatnonzero(codes == 1)[1]
    source = write_scan(tmp_path / "a.laz", xyz, classification=codes, withheld=withheld.astype("u1"))
    assert cli("complete", f"--output={tmp_path}/b.laz", source, "--field=classification")[0] == 0
    found = io.read(tmp_path / "b.laz").fields["classification"]
    assert np.flatnonzero(found == 7).tolist() == noise.tolist() and found[withheld] == 1
    assert np.mean(found == np.where(truth == 3, 12, 2)) > 0.96


def test_unlabelled_can_make_zero_a_class(cli, tmp_path):
    xyz, truth, labels = corner()
    source = write_scan(tmp_path / "a.ply", xyz, mine=np.where(labels, labels - 3, 255))
    assert cli("complete", f"--output={tmp_path}/b.ply", source, "--unlabelled=255", "--label-field=mine")[0] == 0
    assert np.mean(io.read(tmp_path / "b.ply").fields["prediction"] == truth - 3) > 0.97


@pytest.mark.parametrize(
    ("fields", "flags", "message"),
    [
        ({}, [], "has no label field. Its fields are: x, y, z. Name the one that you painted"),
        ({"label": [0, -1]}, [], "has no labels to learn from: points with 0 or a negative code"),
        ({"label": [0, 4]}, [], "has only one class, code 4"),
        ({"label": range(300)}, [], "take 299 values, and the limit is 100"),
        ({"label": [0, 1, 2], "class": [2, 1]}, [], "could be `label` or `class`"),
        ({"label": [0, 1, 2]}, ["--minutes=0"], "--minutes must be more than 0"),
        ({"label": [0, 1, 2]}, ["--field=review"], "Choose another name"),
        ({"label": [0, 1, 2]}, ["--model=nowhere"], "is not a run folder"),
    ],
)
def test_refusals_say_what_to_do(cli, tmp_path, fields, flags, message):
    columns = {name: np.resize(values, 3000).astype("i4") for name, values in fields.items()}
    source = write_scan(tmp_path / "a.ply", corner()[0], **columns)
    status, _, errors = cli("complete", f"--output={tmp_path}/b.ply", source, *flags)
    assert status == 1 and message in errors and not (tmp_path / "b.ply").exists()


def test_it_replaces_neither_a_trained_run_nor_a_strangers_file(cli, tmp_path, trained_run):
    xyz, _, labels = corner()
    source, before = write_scan(tmp_path / "a.ply", xyz, label=labels), snapshot(trained_run)
    assert "pass it as --model" in cli("complete", f"--output={tmp_path}/b.ply", source, f"--workdir={trained_run}")[2]
    assert snapshot(trained_run) == before
    (tmp_path / "tensorboard").mkdir()
    assert "is not part of a run" in cli("complete", f"--output={tmp_path}/b.ply", source, f"--workdir={tmp_path}")[2]
    assert "is an input" in cli("complete", f"--output={source}", source)[2]
    assert "--overwrite" in cli("complete", f"--output={write_scan(tmp_path / 'c.ply', xyz)}", source)[2]


def test_a_room_needs_no_jax():
    program = "import sys, iaf_jax.completion.files; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], cwd=REPOSITORY, check=True)


def test_a_model_settles_only_what_it_can_tell_apart():
    """It takes a stream (1) for ground (0), and finds the roof (2) that the forest misses."""
    truth = np.repeat([0, 1, 2], [80, 10, 10])
    rows, painted = np.arange(100), np.array([0, 80, 90])
    prior = Prior(Classes((2, 6), ("ground", "building")), truth // 2, np.full(100, 0.99, "f4"), None)
    advice = Advice.of(prior, nodes := Nodes(rows, rows), Dabs(painted, np.arange(3), np.arange(3)), 3)
    pooled = advice.pooled(np.eye(3)[truth % 2], nodes, [truth // 2])
    assert (advice.refined(pooled, rows).argmax(axis=1) == truth).all()


@pytest.mark.slow
def test_a_survey_gains_from_the_aerial_model_whatever_its_codes(tmp_path):
    write_survey(tmp_path / "a.laz", 20)
    painter = benchmark.open_scan(tmp_path / "a.laz", None, [])
    painter = painter._replace(truth=np.array([0, 0, 6, 0, 0, 2, 5])[painter.truth])
    labels = painter.painted(painter.first_dabs(np.random.default_rng(0)))
    helped, alone = (
        painter.iou(labels, painter.completed(labels, method=benchmark.Method(model=model)).labels)
        for model in (True, False)
    )
    assert helped > max(95, alone)


@pytest.mark.slow
def test_a_kept_run_labels_other_scans_and_continues(cli, tmp_path):
    xyz, truth, labels = corner()
    run, cached = tmp_path / "run", set(cache_folder("scenes").glob("*"))
    flags = f"--output={run}/out.ply", f"--workdir={run}", "--minutes=0.7", "--unit=mm"
    assert cli("complete", write_scan(tmp_path / "a.ply", 1000 * xyz, label=labels), *flags)[0] == 0
    other = write_scan(tmp_path / "other.ply", 1000 * xyz[:, [1, 0, 2]])
    assert cli("predict", f"--workdir={run}", f"--output={run}/other.ply", other)[0] == 0
    assert np.mean(io.read(run / "other.ply").fields["prediction"] == truth) > 0.9

    labels[cdist(xyz, [[0, 1, 1.9]])[:, 0] < 0.2] = 5
    status, _, errors = cli(
        "complete", write_scan(tmp_path / "b.ply", 1000 * xyz, label=labels), *flags, "--minutes=0.1"
    )
    assert status == 0 and f"arrays from {run}. Starting afresh: the class `class 5`." in errors
    assert iaf_jax.load(run).classes.codes == (3, 5, 8) and (run / "other.ply").exists()
    assert not list(run.glob(".iaf-jax*")) and set(cache_folder("scenes").glob("*")) == cached


def test_tiles_far_from_the_dabs_are_labelled_as_the_whole_would_be(room, monkeypatch):
    """The second room is as the first, but has a black yard beside it, which must not shift its intensities."""
    painter, _, labels, _ = room
    xyz, intensity = painter.scan.xyz, painter.scan.channels["rgb"][:, 0] * 100.0
    yard = xyz[painter.truth == 2] + [30, 5, 0]
    cloud, count = np.r_[xyz, xyz + [30, 0, 0], yard], len(xyz)
    painted, shades = np.r_[labels, np.zeros(count + len(yard))], np.r_[intensity, intensity, np.zeros(len(yard))]
    whole = iaf_jax.complete(cloud, painted, intensity=shades)
    monkeypatch.setattr("iaf_jax.completion.site.most_nodes", lambda _: 52_000)
    monkeypatch.setattr("iaf_jax.completion.far._TILE_POINTS", 50_000)
    tiled, second = iaf_jax.complete(cloud, painted, intensity=shades), slice(count, 2 * count)
    assert tiled.confidence.min() > 0 and not tiled.review[count:].any()
    assert painter.iou(labels, tiled.labels[second]) > max(65, painter.iou(labels, whole.labels[second]) - 5)


@pytest.mark.slow
def test_a_tuned_model_labels_a_survey_far_from_the_dabs(tmp_path, monkeypatch):
    monkeypatch.setattr("iaf_jax.completion.site.most_nodes", lambda _: 10_000)
    write_survey(tmp_path / "a.laz", 20)
    painter = benchmark.open_scan(tmp_path / "a.laz", None, [])
    labels = painter.painted(painter.first_dabs(np.random.default_rng(0)))
    assert painter.iou(labels, painter.completed(labels, minutes=0.5).labels) > 93


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "names", "least"),
    [("s3dis-rooms", ["Area"], 62), ("aerial-sites", ["isere", "fusa", "house", "williams"], 95)],
)
def test_real_scans(reference_data, folder, names, least):
    scores = []
    for path in (path for name in names for path in (reference_data / "data" / folder / "val").glob(f"*{name}*")):
        painter = benchmark.open_scan(path, None, [])
        for seed in range(3):  # As in the docs' table. The towns' seed 0 alone has 94.96.
            labels = painter.painted(painter.first_dabs(np.random.default_rng(seed)))
            scores.append(painter.iou(labels, painter.completed(labels).labels))
    assert np.mean(scores) >= least
