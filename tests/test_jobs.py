"""`predict` as a surveyor runs it: on whole folders, with flagged points, interruptions and files worth keeping."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import laspy
import numpy as np
import pytest
from matplotlib.image import imread

import iaf_jax
from iaf_jax import io
from iaf_jax.inference import jobs, labelling
from iaf_jax.report import pictures
from iaf_jax.runtime import atomic
from iaf_jax.sweeps import slurm  # noqa: F401  submitit resets logging as it loads, which would close a capture.
from tests import sites
from tests.helpers import launch, snapshot, wait_for, write_scan
from tests.las_files import descriptor, write_las

XYZ, RGB, _ = (values[:1500] for values in sites.room(0, 20))
ROWS = np.arange(len(XYZ))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A stored run of the default model, with its classes renumbered to be none of LAS's flagged codes."""
    root = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(Path(__file__).parent / "stored_runs/version1_lean.zip", root)
    manifest = json.loads((root / "lean/run.json").read_text())
    manifest["classes"]["codes"] = [1, 2, 3, 4, 5, 6, 9, 10, 11, 13]
    (root / "lean/run.json").write_text(json.dumps(manifest))
    return root / "lean"


@pytest.fixture(scope="module")
def segmenter(run):
    return iaf_jax.load(run)


@pytest.fixture
def predict(run, segmenter, cli, monkeypatch, tmp_path):
    """In the test's own folder, with the model already compiled."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("iaf_jax.cli.commands._load", lambda _: segmenter)
    return lambda *arguments: cli("predict", f"--workdir={run}", *arguments)[::2]


@pytest.mark.parametrize("field", ["classification", "prediction"])
def test_flagged_points_keep_their_class_and_change_no_other(predict, segmenter, field):
    codes, withheld = np.select([n == ROWS % 50 for n in range(4)], [7, 18, 12, 64], 1), ROWS % 50 == 4
    flagged = (codes > 1) | withheld
    write_las(Path("a.las"), codes, xyz=XYZ - np.outer(flagged, [0, 0, 0.3]), withheld=withheld)
    status, log = predict("a.las", "--output=out.laz", f"--field={field}", "--keep=64")
    after = laspy.read("out.laz")
    assert status == 0 and "150 points of a.las keep" in log
    np.testing.assert_array_equal(after[field][flagged], codes[flagged])
    np.testing.assert_array_equal(after[field][~flagged], segmenter.predict(after.xyz[~flagged]).labels)
    assert predict("a.las", "--output=out.laz", f"--field={field}", "--keep=none")[0] == 0
    assert set(laspy.read("out.laz")[field]) <= set(segmenter.classes.codes)


@pytest.mark.parametrize("held", [0, 10**6])
def test_a_file_in_many_chunks_is_labelled_as_in_one(predict, monkeypatch, held):
    write_las(Path("a.las"), np.where(ROWS % 70 == 0, 7, 1), xyz=XYZ)
    assert predict("a.las", "--output=whole.laz")[0] == 0
    monkeypatch.setattr(io, "read_chunks", partial(io.read_chunks, size=400))
    monkeypatch.setattr(labelling, "_HELD_PER_GB", held)
    assert predict("a.las", "--output=parts.laz")[0] == 0
    np.testing.assert_array_equal(*(laspy.read(name).points.array for name in ("parts.laz", "whole.laz")))


@pytest.mark.parametrize("suffix", [".ply", ".laz", ".csv"])
def test_a_confidence_of_the_scans_own_is_kept_but_not_ours(predict, suffix):
    write_scan(Path(f"0{suffix}"), XYZ, confidence=ROWS % 4 / 4)
    for turn in (1, 2):
        assert predict(f"{turn - 1}{suffix}", f"--output={turn}{suffix}", "--field=kind")[0] == 0
        fields = io.read(f"{turn}{suffix}").fields
        assert [name for name in fields if name.startswith("source")] == ["source_confidence"]
        np.testing.assert_array_equal(fields["source_confidence"], ROWS % 4 / 4)


def test_a_label_file_gets_the_prediction_under_any_field_name(predict, segmenter):
    np.c_[XYZ, ROWS].astype("<f4").tofile("a.bin")
    np.full(len(XYZ), 40 + (5 << 16), "<u4").tofile("a.label")
    assert predict("a.bin", "--output=out.label", "--field=kind")[0] == 0
    np.testing.assert_array_equal(np.fromfile("out.label", "<u4"), segmenter.predict(XYZ.astype("f4")).labels)


def test_only_an_earlier_output_is_replaced(predict, cli, tmp_path):
    for name in ("a.ply", "precious.ply"):
        write_scan(Path(name), XYZ, label=ROWS % 2)
    before = snapshot(tmp_path)
    assert "--overwrite" in predict("a.ply", "--output=precious.ply")[1]
    for flag in ("--csv=a.ply", "--csv=precious.ply", "--errors=precious.ply"):
        assert "not overwritten" in cli("score", "--truth=a.ply", "--prediction=a.ply", flag)[2]
    assert snapshot(tmp_path) == before
    assert (
        predict("a.ply", "--output=precious.ply", "--overwrite")[0] == predict("a.ply", "--output=precious.ply")[0] == 0
    )


@pytest.mark.parametrize("point", [[-3.4028235e38] * 3, [1e10, 0, 0], [1, 1, -9999]])
def test_a_no_data_point_leaves_the_others_as_they_were(predict, segmenter, point):
    assert predict(write_scan(Path("a.ply"), np.r_[XYZ, [point]], np.r_[RGB, RGB[:1]]), "--output=out.ply")[0] == 0
    labels = io.read("out.ply").fields["prediction"][:-1]
    assert np.mean(labels == segmenter.predict(XYZ, RGB).labels) > 0.9


def test_an_output_that_cannot_be_written_is_named(predict, monkeypatch):
    write_scan(Path("a.ply"), XYZ)
    assert "a.ply/out.ply cannot be written" in predict("a.ply", "--output=a.ply/out.ply")[1]
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 9, 0))
        assert "out.ply needs about" in predict("a.ply", "--output=out.ply")[1]

    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", no_space)
    assert "out.ply could not be written: No space" in predict("a.ply", "--output=out.ply")[1]
    assert list(Path().iterdir()) == [Path("a.ply")]


def test_a_site_is_drawn_from_above_with_a_scale(predict, monkeypatch):
    save, figures = pictures._save, []
    monkeypatch.setattr(pictures, "_save", lambda figure, path: figures.append(figure) or save(figure, path))
    xyz = sites.village(0, 0.5, 120)[0] * [1, 0.5, 1]
    assert predict(write_scan(Path("a.laz"), xyz), "--output=out.laz", "--picture", "--no-check")[0] == 0
    (axes,) = figures[0].axes
    assert np.ptp(axes.collections[0].get_offsets().data, axis=0) == pytest.approx([120, 60], abs=1)
    assert axes.artists[0].txt_label.get_text() == "20 m" and axes.get_legend() and imread("out.png").std() > 0.05


def write_survey(root, count):
    bad = {root / f"block{n % 7}/{n}.laz" for n in (3, count // 2, count - 1)}
    for number in range(count):
        path = write_scan(root / f"block{number % 7}/{number}.laz", XYZ[number:][:300])
        if path in bad:
            path.write_bytes(path.read_bytes()[:400])
    return bad


def outputs(folder):
    return {path.relative_to(folder): data for path, data in snapshot(folder).items() if ".slurm" not in path.parts}


def test_a_folder_that_is_stopped_and_resumed(predict, monkeypatch):
    bad, label, calls = write_survey(Path("survey"), 200), jobs.label_file, iter(range(1000))

    def label_or_stop(*arguments):
        if next(calls) == 100:
            raise KeyboardInterrupt
        return label(*arguments)

    monkeypatch.setattr(jobs, "label_file", label_or_stop)
    status, log = predict("survey", "--output=survey/labelled")
    assert status == 130 and "100 of 200." in log and " left." in log and "--skip-existing" in log and "\r" not in log
    half = outputs(Path("survey/labelled"))
    status, log = predict("survey", "--output=survey/labelled", "--skip-existing")
    summary, whole = log.partition("error: ")[2], outputs(Path("survey/labelled"))
    assert status == 1 and f"{197 - len(half)} were labelled, {len(half)} skipped and 3 failed" in summary
    assert all(str(path) in summary for path in bad) and half.items() < whole.items()
    assert {"survey" / name for name in whole} == set(Path("survey").glob("block*/*")) - bad


@pytest.mark.slow
def test_two_jobs_give_the_same_files(predict):
    write_survey(Path("survey"), 200)
    assert predict("survey", "--output=alone")[0] == 1
    status, log = predict("survey", "--output=split", "--jobs=2", "--slurm", "cluster=local")
    assert status == 1 and "jobs failed" in log and len(outputs(Path("split"))) == 197
    assert outputs(Path("split")) == outputs(Path("alone"))


@pytest.mark.slow
def test_sigterm_leaves_no_scratch_files(run, tmp_path, monkeypatch):
    monkeypatch.setenv("IAF_JAX_CACHE", str(tmp_path / "cache"))
    scan = write_scan(tmp_path / "a.ply", np.concatenate([XYZ + [9 * n, 0, 0] for n in range(40)]))
    process = launch(
        "predict", f"--workdir={run}", f"--output={tmp_path / 'out'}", scan, "--config.eval.memory_gb=0.001"
    )
    wait_for(lambda: any(tmp_path.glob("cache/tiles/*/*")), process)
    process.send_signal(signal.SIGTERM)
    assert "Traceback" not in process.communicate()[1] and process.returncode == 130
    assert not any(tmp_path.glob("cache/tiles/*")) and not any(tmp_path.glob("out/*"))


def test_what_a_killed_process_left_is_removed_but_not_a_living_ones(tmp_path):
    name = subprocess.check_output(
        [sys.executable, "-c", f"import {atomic.__name__} as a; print(a.scratch_name())"], text=True
    )
    for each in (name.strip() + ".laz", own := atomic.scratch_name(), ".iaf-jax-notes"):
        (tmp_path / each).touch()
    atomic.remove_leftovers(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {own, ".iaf-jax-notes"}


def read_with_pdal(path):
    if not shutil.which("pdal"):
        pytest.skip("no pdal on the PATH")
    facts = json.loads(
        subprocess.check_output(["pdal", "info", "--metadata", "--schema", "-p", "0", path]).decode("latin-1")
    )
    return facts["metadata"], facts["points"]["point"]


@pytest.mark.parametrize(("version", "point_format"), [("1.2", 1), ("1.4", 6)])
def test_pdal_sees_the_new_fields_by_name(predict, version, point_format):
    extras = [descriptor("Deviation", 1)], bytes([7] * 9 * len(XYZ))
    write_las(Path("a.las"), 1, version, point_format, *extras, xyz=XYZ)
    assert predict("a.las", "--output=out.laz")[0] == 0
    point, after = read_with_pdal("out.laz")[1], laspy.read("out.laz")
    want = [7, after.prediction[0], after.confidence[0]]
    assert [point[name] for name in ("Deviation", "prediction", "confidence")] == pytest.approx(want, rel=1e-5)


@pytest.mark.slow
def test_every_real_las_file_opens_everywhere_with_nothing_lost(reference_data, predict, segmenter, monkeypatch):
    """The network's answer is beside the point, so it labels a few of each file's points."""
    label_scene = type(segmenter).label_scene

    def label_a_few(self, scene, protocol, *_, **__):
        few = label_scene(self, scene.of(iaf_jax.data.scene.RawScene(XYZ[:50], {})), protocol)
        return type(few)(*(np.resize(x, (len(scene), *x.shape[1:])) for x in few[:3]))

    monkeypatch.setattr(type(segmenter), "label_scene", label_a_few)
    sources = sorted(reference_data.glob("data/**/*.la[sz]"))
    assert len(sources) > 50
    for source in sources:
        output = Path(f"out{source.suffix}")
        assert predict(source, f"--output={output}", "--no-check", "--unit=mm")[0] == 0, source
        before, after, ours = io.read(source), laspy.read(output), io.read(output)
        for name, values in before.fields.items():
            kept = f"source_{name}" if name in ("prediction", "confidence") else name
            np.testing.assert_array_equal([after[kept], ours.fields[kept]], [values] * 2, err_msg=f"{source}: {name}")
        assert ours.frame == before.frame and after.header.parse_crs() == laspy.open(source).header.parse_crs(), source
        (was, _), (now, point) = read_with_pdal(source), read_with_pdal(output)
        assert now["count"] == was["count"], source
        # PDAL overlooks a WKT record that the header does not announce. The output announces it.
        assert was["srs"]["compoundwkt"] in ("", now["srs"]["compoundwkt"]), source
        assert [point["prediction"], point["confidence"]] == pytest.approx(
            [after.prediction[0], after.confidence[0]]
        ), source
