"""Working out a recipe from a user's scans, fine-tuning, and taking a model elsewhere."""

import json
import subprocess
import sys

import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import iaf_jax
from iaf_jax.data.dataset import open_dataset
from iaf_jax.data.datasets.rooms import generate_room
from iaf_jax.data.scale import choose_scale, measure
from iaf_jax.data.scene import RawScene, Scene
from iaf_jax.inputs.crops import Cropper
from iaf_jax.settings.presets import preset
from iaf_jax.settings.schema import Cropping, Data
from tests import sites
from tests.helpers import REPOSITORY, train_arguments, write_scan

_rng = np.random.default_rng(0)
XYZ = _rng.uniform(0, 4, (400, 3))


@pytest.mark.parametrize("name", ["iaf_net_small", "minkunet18_small"])
@pytest.mark.parametrize(
    ("factor", "density", "scale"), [(1, 900, 1), (1, 8000, 1), (8, 900, 8), (1 / 64, 900, 1 / 16)]
)
def test_the_scale_follows_the_point_spacing(name, factor, density, scale):
    room = generate_room(np.random.default_rng(0), density)
    dimensions = measure(Scene.of(RawScene(room.xyz * factor, {})))
    assert dimensions.spacing == pytest.approx(factor / density**0.5, rel=0.2)
    assert choose_scale([dimensions], preset(name).crop) == scale


def test_a_scaled_scene_gives_the_network_the_same_input():
    crop, crops = Cropping(voxel=0.3, keep="nearest", origin="floor", extras=("height",)), []
    for scale in (1, 8):
        scene, cropper = Scene.of(RawScene(np.round(XYZ * 64) / 64 * scale, {})), Cropper(crop, (), scale)
        center = np.full(3, 2.0 * scale)
        crops.append(cropper.cut(scene, cropper.rows_around(scene, center), center, np.random.default_rng(0)))
    np.testing.assert_allclose(crops[0].xyz, crops[1].xyz, atol=1e-6)
    np.testing.assert_allclose(crops[0].features, crops[1].features, atol=1e-6)


def test_channels_are_found_and_intensity_has_no_scale(tmp_path):
    extras = {"nx": XYZ[:, 0] * 0, "ny": XYZ[:, 0] * 0, "nz": -np.ones(400), "label": np.ones(400, np.uint8)}
    extras |= {"return_number": np.resize([1, 2], 400), "number_of_returns": np.full(400, 2)}
    write_scan(tmp_path / "train/a.ply", XYZ, intensity=XYZ[:, 0], **extras)
    write_scan(tmp_path / "val/b.csv", XYZ, intensity=XYZ[:, 0] * 65535 - 2048, **extras)
    dataset = open_dataset(Data(root=str(tmp_path)))
    assert dataset.channels == ("intensity", "returns", "normals")
    cropper = Cropper(Cropping(), dataset.channels)
    a, b = (cropper.cut(s.open(), np.arange(400), XYZ[0], _rng).features for s in dataset.train + dataset.validation)
    np.testing.assert_allclose(a, b, atol=1e-6)
    assert a[:, 0].std() == pytest.approx(0.25) and set(a[:, 1]) == {-0.5, 0.5} and set(a[:, 3]) == {0.5}


def test_rare_classes_weigh_more(tmp_path):
    for part in ("train", "val"):
        write_scan(tmp_path / part / "a.ply", XYZ, label=(np.arange(400) < 38).astype(np.uint8))
    weights = open_dataset(Data(root=str(tmp_path))).class_weights(0.5)
    assert weights[1] / weights[0] == pytest.approx(np.sqrt(0.91 / 0.1))


@pytest.mark.slow
def test_fine_tuning_keeps_all_but_the_classifiers(trained_run, rooms, tmp_path, cli):
    for part in ("train", "val"):
        room = iaf_jax.read(rooms / part / "room_0.ply")
        write_scan(tmp_path / part / "room.laz", room.xyz, room.rgb, classification=np.where(room.labels() > 2, 65, 2))
    still = {"train.init_from": trained_run, "train.steps": 1, "optimizer.rate": 1e-12}
    assert cli(*train_arguments(tmp_path, tmp_path / "run", **still))[0] == 0
    tuned = iaf_jax.load(tmp_path / "run")
    new, old = (flatten_dict(each.variables["params"]) for each in (tuned, iaf_jax.load(trained_run)))
    changed = {path[:2] for path in new if new[path].shape != old[path].shape or not np.allclose(new[path], old[path])}
    assert changed == {("head", "out"), ("head1", "out"), ("head2", "out"), ("dec1", "mined")}
    assert set(tuned.predict(room.xyz, room.rgb).labels) <= {2, 65}


RUN_EXPORT = """
import json, sys, zipfile
import jax, numpy as np
with zipfile.ZipFile(sys.argv[1]) as archive:
    name = json.loads(archive.read("model.json"))["programs"][-1]["file"]
    program = jax.export.deserialize(bytearray(archive.read(name)))
label, crops = jax.jit(program.call), np.load(sys.argv[2])
print([label(*crop)[0].argmax(axis=1).tolist() for crop in zip(crops["xyz"], crops["features"], crops["valid"])])
assert not {"flax", "iaf_jax"} & set(sys.modules)
"""


@pytest.mark.slow
def test_an_export_agrees_in_a_process_without_flax(trained_run, rooms, tmp_path, cli):
    assert cli("export", f"--workdir={trained_run}", f"--output={tmp_path / 'model.zip'}")[0] == 0
    segmenter, room = iaf_jax.load(trained_run), iaf_jax.read(rooms / "val/room_0.ply")
    jobs = list(segmenter.model.protocol().plan(Scene.of(RawScene(room.xyz, room.channels))))
    clouds = [cloud for job in jobs for _, cloud in segmenter.model.prepare(job)]
    np.savez(tmp_path / "crops.npz", **{key: [getattr(c, key) for c in clouds] for key in ("xyz", "features", "valid")})
    want = np.array([results["log_probabilities"].argmax(axis=1) for _, results in segmenter.run(jobs)])
    printed = subprocess.check_output([sys.executable, "-c", RUN_EXPORT, "model.zip", "crops.npz"], cwd=tmp_path)
    assert np.mean((json.loads(printed) == want)[np.array([cloud.valid for cloud in clouds])]) >= 0.999


@pytest.mark.slow
def test_an_installed_wheel_trains_predicts_and_reports_outside_the_checkout(rooms, tmp_path, monkeypatch):
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.check_call([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, REPOSITORY])
    subprocess.check_call(
        [*pip, "install", "--no-deps", "--no-index", "--target", tmp_path / "site", *tmp_path.glob("*.whl")]
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.chdir(tmp_path)
    where = "import iaf_jax.settings.configs as c; print(c.find_config('custom'))"
    assert str(tmp_path) in subprocess.check_output([sys.executable, "-c", where], text=True)
    command = [sys.executable, tmp_path / "site/bin/iaf-jax"]
    subprocess.check_call([*command, *train_arguments(rooms, "run", **{"train.steps": 2})])
    subprocess.check_call([*command, "predict", "--workdir=run", "--output=out.laz", rooms / "val/room_0.ply"])
    subprocess.check_call([*command, "report", "--workdir=run", "--scenes=0"])
    assert set(iaf_jax.read("out.laz").fields["prediction"]) <= set(range(10))
    village = write_scan(tmp_path / "village.laz", (site := sites.village(0, side=45))[0])
    subprocess.check_call([*command, "predict", "--model=aerial", "--output=labelled.laz", village])
    assert np.mean((iaf_jax.read("labelled.laz").fields["prediction"] == 2) == (site[2] == 2)) > 0.99
    assert "Plotly.react" in (tmp_path / "run/report.html").read_text()
