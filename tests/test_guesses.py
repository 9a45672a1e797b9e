"""Files that could be read in more than one way are read rightly, or refused with the choices."""

import json

import numpy as np
import pytest

from iaf_jax import UserError, io
from iaf_jax.data.census import check_labels, check_units, remarks
from iaf_jax.data.dataset import open_dataset
from iaf_jax.data.scale import choose_scale, measure
from iaf_jax.data.scene import RawScene, Scene
from iaf_jax.inputs.crops import Cropper
from iaf_jax.inputs.sampler import Sampler
from iaf_jax.io.frame import to_metres
from iaf_jax.settings.configs import load_settings
from iaf_jax.settings.schema import Data
from tests import sites
from tests.helpers import write_scan
from tests.las_files import write_las

XYZ, RGB, LABELS = (values[:2000] for values in sites.room(0, 20))
ROWS = np.arange(len(XYZ))
OBJECTS = np.unique(np.c_[LABELS, np.floor(XYZ[:, :2])], axis=0, return_inverse=True)[1].astype("i4")
HALF_RIGHT = np.where(ROWS % 2, LABELS, LABELS + 1).astype("i4")


@pytest.fixture
def score(cli):
    def run(truth, prediction, *flags):
        status, output, log = cli(
            "score", f"--truth={truth}", f"--prediction={prediction}", "--no-ipbm", "--json", *flags
        )
        return json.loads(output) | {"log": log} if status == 0 else log

    return run


def opened(root):
    return open_dataset(Data(root=str(root), holdout=0))


@pytest.mark.parametrize(("field", "is_plain"), [("preds", True), ("PredictedClassification", True), ("result", False)])
def test_a_prediction_beside_the_truth_is_not_mistaken_for_it(tmp_path, score, field, is_plain):
    files = (
        write_scan(tmp_path / "a.ply", XYZ, label=LABELS),
        write_scan(tmp_path / "b.ply", XYZ, label=LABELS, **{field: HALF_RIGHT}),
    )
    if not is_plain:
        assert f"`label` or `{field}`. Name one with --prediction-field" in score(*files)
    scores = score(*files, *[f"--prediction-field={field}"] * (not is_plain))
    assert scores["oa"] == pytest.approx(50, abs=0.1) and f"the prediction is `{field}`" in scores["log"]


def test_a_prediction_needs_no_positions(tmp_path, score):
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex {len(XYZ)}\n"
    header += "property int pred\nproperty int label\nend_header\n"
    (tmp_path / "b.ply").write_bytes(header.encode() + np.c_[HALF_RIGHT, LABELS].astype("<i4").tobytes())
    assert score(write_scan(tmp_path / "a.ply", XYZ, label=LABELS), tmp_path / "b.ply")["oa"] == pytest.approx(
        50, abs=0.1
    )


@pytest.mark.parametrize("width", [3, 4, 5, 6, 8])
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_bin_of_another_width_needs_its_columns(tmp_path, width, shuffled):
    rng = np.random.default_rng(0)
    table = np.c_[XYZ + [0, 5, 0], rng.random(len(XYZ)), ROWS % 32, RGB][:1200, :width].astype("<f4")
    (rng.permutation(table) if shuffled else table).tofile(scan := tmp_path / "sweep.pcd.bin")
    if width != 4:
        with pytest.raises(UserError, match=f"{width} numbers to a point.*--columns"):
            io.read(scan)
    io.write(tmp_path / "out.bin", cloud := io.read(scan, None if width == 4 else "x,y,z" + ",_" * (width - 3)))
    assert len(cloud) == 1200 and (tmp_path / "out.bin").read_bytes() == scan.read_bytes()


@pytest.mark.parametrize(
    ("last", "channels"),
    [(np.where(LABELS < 2, -100, 200 * OBJECTS), ["rgb"]), (ROWS * 7 % 1500, ["rgb", "intensity"])],
)
def test_an_object_id_is_not_taken_for_intensity(tmp_path, last, channels):
    np.savetxt(tmp_path / "a.txt", np.c_[XYZ, RGB, LABELS, last], "%.3f,%.3f,%.3f,%d,%d,%d,%d,%d")
    cloud = io.read(tmp_path / "a.txt")
    assert list(cloud.channels) == channels and np.array_equal(cloud.labels(), LABELS)


def test_two_label_fields_need_a_choice_unless_one_is_empty(tmp_path, score):
    scan = write_scan(tmp_path / "a.ply", XYZ, label=OBJECTS, **{"class": LABELS})
    with pytest.raises(UserError, match=r"`label` or `class`.*label_field"):
        check_labels(opened(tmp_path), "")
    assert "--truth-field" in score(scan, scan)
    write_scan(scan, XYZ, label=LABELS, classification=0 * LABELS)
    check_labels(opened(tmp_path), "")


def test_a_score_says_what_it_left_out(tmp_path, score, cli):
    files = (
        write_las(tmp_path / name, codes, xyz=XYZ, withheld=ROWS == 0)
        for name, codes in (("a.las", LABELS), ("b.las", LABELS.clip(1)))
    )
    count, (truth, prediction) = int((LABELS[1:] == 0).sum()), files
    assert score(truth, prediction)["left_out"] == {"code 0": count, "no label, or withheld": 1}
    assert f"{count} with code 0" in cli("score", f"--truth={truth}", f"--prediction={prediction}", "--no-ipbm")[1]


def test_semantic_kitti_scores_the_same_from_its_labels_and_its_scans(tmp_path, score):
    for name, values in {
        "velodyne/0.bin": np.c_[XYZ, ROWS].astype("<f4"),
        "labels/0.label": LABELS,
        "guess/0.label": HALF_RIGHT,
    }.items():
        (tmp_path / name).parent.mkdir()
        values.tofile(tmp_path / name)
    first, second = (score(tmp_path / truth, tmp_path / "guess") for truth in ("velodyne", "labels"))
    assert first["confusion"] == second["confusion"] and first["points"] == np.count_nonzero(LABELS)


@pytest.mark.parametrize(
    ("factors", "named"), [((1, 1, 1000), "2"), ((1, 100, 1, 100), "[13]"), ((1, 1, 0.001), "2"), ((1, 1, 20), None)]
)
def test_a_file_in_another_unit_is_named(tmp_path, factors, named):
    for number, factor in enumerate(factors):
        write_scan(tmp_path / f"{number}.ply", sites.room(number, 20)[0][:1500] * factor, label=LABELS[:1500])
    if named is None:
        return check_units(opened(tmp_path))
    with pytest.raises(UserError, match=rf"another unit: \S*/{named}\.ply"):
        check_units(opened(tmp_path))


def test_a_leak_into_validation_and_an_untaught_class_are_remarked(tmp_path):
    write_scan(tmp_path / "train/a.ply", XYZ, label=LABELS)
    write_scan(tmp_path / "val/copy.laz", XYZ[::-1] + 100, label=LABELS[::-1])
    write_scan(tmp_path / "val/other.ply", XYZ * 1.1, label=np.full(len(XYZ), 77))
    untaught, leak = remarks(opened(tmp_path))
    assert "cannot be learned: 77" in untaught and "copy.laz has the points of" in leak and "a.ply" in leak


def test_a_wall_has_one_scale_however_it_stands():
    rng, cropping = np.random.default_rng(0), load_settings("custom").crop
    wall, turn = (
        rng.uniform(0, [100, 0.02, 10], (250_000, 3)),
        np.array([[1, 1, 0], [-1, 1, 0], [0, 0, 2**0.5]]) / 2**0.5,
    )
    walls = [measure(Scene.of(RawScene(xyz, {}))) for xyz in (wall, wall @ turn, wall * [1, 0, 1])]
    assert [each.spacing for each in walls] == pytest.approx([250**-0.5] * 3, rel=0.1)
    assert {choose_scale([each], cropping) for each in walls} == {2}


def test_flagged_points_are_not_trained_on_or_scored_unless_their_codes_mean_something_else(tmp_path, score):
    codes = np.select([n == ROWS % 200 for n in range(3)], [7, 18, 12], 2 + ROWS % 2)
    write_las(tmp_path / "a.las", codes, xyz=XYZ, withheld=ROWS % 200 == 3)
    dataset, settings = opened(tmp_path), load_settings("custom:iaf_net_small", {"crop.size": 99})
    example = Sampler(dataset, settings, Cropper(settings.crop, ())).example(0, 0)
    flagged = np.sum(ROWS % 200 < 4)
    assert dataset.classes.codes == (2, 3) and len(example.labels) == len(XYZ) - flagged and example.labels.min() == 0
    assert f"{flagged} points are LAS's noise" in remarks(dataset)[-1]
    assert score(tmp_path / "a.las", tmp_path / "a.las")["points"] == len(XYZ) - flagged
    assert open_dataset(Data(root=str(tmp_path), holdout=0), learned=(2, 3, 7)).classes.codes == (2, 3, 7)
    write_las(tmp_path / "a.las", 1 + ROWS % 8, xyz=XYZ)
    assert opened(tmp_path).classes.codes == tuple(range(1, 9))


@pytest.mark.parametrize("point", [[-3.4028235e38] * 3, [1e10, 0, 0], [1, 1, -9999]])
def test_a_no_data_point_does_not_make_a_scan_degrees(tmp_path, point):
    xyz = to_metres(io.read(write_scan(tmp_path / "a.ply", np.r_[[point], XYZ])))
    np.testing.assert_array_equal(xyz[1:], XYZ)
    assert np.isnan(xyz[0]).all() == (point[0] < 0)


def test_labels_beside_text_and_a_folder_for_each_scene(tmp_path):
    (scene := tmp_path / "room").mkdir()
    for name, values in {"coord": XYZ, "color": RGB, "segment": LABELS[:, None]}.items():
        np.save(scene / f"{name}.npy", values)
    np.savetxt(tmp_path / "a.txt", np.c_[XYZ, ROWS - 2047, RGB], "%.3f %.3f %.3f %d %d %d %d")
    np.savetxt(tmp_path / "a.labels", LABELS, "%d")
    text, arrays = opened(tmp_path).train
    assert (text.channels, arrays.channels, text.no_class) == (("rgb", "intensity"), ("rgb",), (0,))
    assert text.code_counts == arrays.code_counts == dict(zip(*np.unique(LABELS, return_counts=True), strict=True))
    np.savetxt(tmp_path / "a.labels", LABELS[1:], "%d")
    with pytest.raises(UserError, match=r"a\.txt has .* points, but its `label` file"):
        opened(tmp_path)


def test_a_gaussian_splat_has_colour(tmp_path):
    harmonics = {f"f_dc_{axis}": ((values / 255 - 0.5) / 0.28209479).astype("f4") for axis, values in enumerate(RGB.T)}
    np.testing.assert_array_equal(io.read(write_scan(tmp_path / "a.ply", XYZ, **harmonics)).rgb, RGB)


def test_a_half_zeroed_cached_scene_is_read_again(tmp_path, monkeypatch):
    monkeypatch.setenv("IAF_JAX_CACHE", str(tmp_path / ".cache"))
    write_scan(tmp_path / "a.ply", XYZ, label=LABELS)
    want = opened(tmp_path).train[0].open().points["xyz"].copy()
    data = (cached := next(tmp_path.glob(".cache/**/*.npy"))).read_bytes()
    cached.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    np.testing.assert_array_equal(opened(tmp_path).train[0].open().points["xyz"], want)
