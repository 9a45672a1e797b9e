import json
import shutil
import signal
import timeit
import zipfile
from functools import partial, partialmethod

import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from msgspec.structs import replace

import iaf_jax
from iaf_jax.data.datasets.scannet import CLASSES
from iaf_jax.inference import timing
from iaf_jax.inference.evaluation import open_scenes
from iaf_jax.main import main
from iaf_jax.settings.configs import load_settings, with_values
from iaf_jax.storage.logs import read_rows
from iaf_jax.storage.run_folder import RunFolder
from iaf_jax.sweeps import Row, Sweep, local
from iaf_jax.sweeps.sharing import adopt_first_stage
from iaf_jax.sweeps.trials import SweepOptions, plan
from iaf_jax.training.loop import Trainer
from iaf_jax.training.optimizer import build_optimizer, build_schedule
from iaf_jax.training.progress import TICKS
from iaf_jax.training.run import _with_inheritance
from tests.helpers import assert_trees_close, untimed_rows
from tests.test_scannet import RGB, XYZ, raw_json, write_scannet

BACKBONE = {"widths": (8, 8), "blocks": (1, 0), "stem_width": 8, "voxel": 0.5}
MODULE = {"joint.share": 0.4, "model.layers": 1, "model.width": 8, "model.size": 16, "joint.optimizer.kind": "adam"}
RECIPE = {"crop.points": 96, "train.steps": 10, "train.log_every": 1, "train.batch_size": 2, "optimizer.kind": "adam"}


def keys_of(regions=True):
    prefix = "model.backbone." if regions else "model."
    return {prefix + key: value for key, value in BACKBONE.items()} | (MODULE if regions else {}) | RECIPE


def arguments(root, workdir, regions=True, **changes):
    keys = keys_of(regions) | changes
    config = f"--config=scannet:{'refl_' * regions}minkunet18_small"
    return [
        config,
        f"--workdir={workdir}",
        f"--config.data.root={root}",
        *(f"--config.{k}={v}" for k, v in keys.items()),
    ]


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    return write_scannet(tmp_path_factory.mktemp("scannet"), raw_json)


@pytest.fixture(scope="module")
def run(scans, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("two_stages")
    assert main(arguments(scans, workdir)) == 0
    return workdir


def test_the_papers_second_stage():
    settings = load_settings("scannet:refl_minkunet34c")
    assert (settings.train.steps * (1 - settings.joint.share), settings.train.batch_size) == (
        pytest.approx(120_000),
        10,
    )
    schedule = build_schedule(settings.joint.optimizer)
    rates = [schedule(step * TICKS // 60_000) for step in (1500, 3000, 35_999, 36_001, 48_001)]
    np.testing.assert_allclose(rates, [2.5e-3, 5e-3, 5e-3, 5e-4, 5e-5], rtol=1e-3)
    optimizer, ones = build_optimizer(settings.joint.optimizer), {"backbone": np.ones(1), "regions": np.ones(1)}
    direction, _ = optimizer.update(ones, optimizer.init(ones), ones)
    assert_trees_close(direction, {"backbone": 1.0001, "regions": 0.10001}, rtol=1e-6)


def test_one_limit_covers_both_stages_and_both_are_scored(run):
    rows, results = read_rows(run / "metrics.jsonl"), json.loads((run / "results.json").read_text())
    assert [(row["step"], row["stage"]) for row in rows] == [
        (n, "backbone" if n <= 6 else "final") for n in range(1, 11)
    ]
    assert (results["backbone"]["step"], results["step"]) == (6, 10)
    assert results["backbone"]["points"] == results["points"] == 90


@pytest.mark.slow
def test_stopping_in_each_stage_and_between_them_changes_nothing(run, scans, tmp_path, cli, monkeypatch):
    read_metrics, stops = Trainer._read_metrics, [2, 5, 7]

    def interrupt(trainer, *rest):
        if stops and trainer.record.step == stops[0]:
            stops.pop(0)
            signal.raise_signal((signal.SIGTERM, signal.SIGUSR2)[len(stops) % 2])
        read_metrics(trainer, *rest)

    monkeypatch.setattr(Trainer, "_read_metrics", interrupt)
    assert cli(*arguments(scans, tmp_path))[0] == 130
    assert iaf_jax.load(tmp_path).model.stage == "backbone"
    assert [cli(*arguments(scans, tmp_path))[0] for _ in range(3)] == [130, 130, 0]
    assert_trees_close(iaf_jax.load(tmp_path).variables, iaf_jax.load(run).variables, rtol=0)
    assert RunFolder(tmp_path).checkpoint_steps() == [6, 7, 10] and iaf_jax.load(tmp_path, "backbone").step == 6
    assert untimed_rows(tmp_path / "metrics.jsonl") == untimed_rows(run / "metrics.jsonl")


@pytest.fixture(scope="module")
def sweep(scans, tmp_path_factory):
    """The folders of a sweep of `run` and of its first stage as a model of its own, and the stages that it trained."""
    rows = [Row("regions", "refl_minkunet18_small", keys_of())]
    rows += [Row("backbone", "minkunet18_small", keys_of(regions=False) | {"train.steps": 6})]
    workdir, columns = tmp_path_factory.mktemp("sweep"), ("time.network_ms",)
    with pytest.MonkeyPatch.context() as patch:  # In this process, which spares two starts.
        patch.setattr(local, "run_child", lambda command, *_: main(list(command)))
        trials = plan(Sweep("", "scannet", rows, (0,), columns), workdir, SweepOptions(roots={"scannet": str(scans)}))
        patch.setattr(Trainer, "run", partialmethod(noting_stage, Trainer.run, stages := []))
        local.run_locally(trials, [local.Slot({})])
    return *(trial.folder for trial in trials), stages


def noting_stage(trainer, run, stages):
    stages.append((trainer.segmenter.model.settings.name, trainer.record.step))
    run(trainer)


@pytest.mark.slow
def test_a_sweep_trains_the_backbone_once_and_the_row_is_as_if_trained_alone(run, sweep):
    regions, _, stages = sweep
    assert stages == [("minkunet18_small", 0), ("refl_minkunet18_small", 6)]
    assert_trees_close(iaf_jax.load(regions).variables, iaf_jax.load(run).variables, rtol=0)
    assert untimed_rows(regions / "metrics.jsonl") == untimed_rows(run / "metrics.jsonl")
    shared, alone = (json.loads((each / "results.json").read_text()) for each in (regions, run))
    assert [shared["backbone"][key] for key in ("miou", "step")] == [alone["backbone"]["miou"], 6]
    assert shared["steps_trained"] == 10 and "time" not in alone
    assert "attention_ms" in shared["time"] and shared["backbone"]["time"].keys() == {
        "network_ms",
        "crop_points",
        "device",
    }


def test_rows_share_only_a_first_stage_that_is_theirs(run, scans, tmp_path):
    def takes(**changes):
        settings = load_settings("scannet:refl_minkunet18_small", keys_of() | {"data.root": str(scans)} | changes)
        adopt_first_stage(source, own := tmp_path / str(len(list(tmp_path.iterdir()))), settings)
        return RunFolder(own).checkpoint_steps()

    source = shutil.copytree(run, tmp_path / "source")
    assert takes(**{"model.context": False}) == takes(**{"joint.optimizer.rate": 0.5}) == [6]
    for changes in ({"seed": 1}, {"optimizer.rate": 0.5}, {"train.steps": 20}, {"joint.share": 0.5}):
        assert takes(**changes) == []
    settings, manifest = RunFolder(source).read()  # As after an extension, which leaves the first stage as it was.
    RunFolder(source).write(with_values(settings, {"train.steps": 20}), manifest)
    assert takes(**{"train.steps": 20}) == []


@pytest.mark.slow
def test_a_second_stage_on_another_runs_first_ends_where_that_run_did(run, scans, tmp_path, cli):
    second = {"joint.backbone_run": run, "train.steps": 4}
    assert cli(*arguments(scans, tmp_path / "second", **second))[0] == 0
    assert_trees_close(iaf_jax.load(tmp_path / "second").variables, iaf_jax.load(run).variables, rtol=0)
    log = cli(*arguments(scans, tmp_path / "third", **{"joint.backbone_run": tmp_path / "second"}))[2]
    assert "no finished first stage" in log and f"Use {run}" in log


@pytest.mark.parametrize(
    ("model", "limit", "want"),
    [
        ("refl_minkunet34c", {}, (60_000, None)),
        ("refl_kpconv", {}, (60_000, None)),
        ("refl_minkunet18_small", {}, (None, 5)),
        ("refl_minkunet34c", {"train.steps": 180_000}, (180_000, None)),
        ("refl_minkunet34c", {"train.minutes": 5}, (None, 5)),
    ],
)
def test_a_second_stage_alone_keeps_its_length_unless_one_is_given(run, tmp_path, model, limit, want):
    settings = load_settings(f"scannet:{model}", {"joint.backbone_run": str(run)} | limit)
    train = _with_inheritance(settings, RunFolder(tmp_path)).train
    assert (train.steps, train.minutes) == want


@pytest.mark.slow
def test_starting_from_an_imported_backbone_with_supplied_regions(scans, sweep, tmp_path, cli):
    backbone, imported = iaf_jax.load(sweep[1]), RunFolder(tmp_path / "imported")
    settings, manifest = RunFolder(sweep[1]).read()  # Imported runs have one file of weights, and any order of classes.
    imported.write(
        settings, replace(manifest, classes=replace(CLASSES, codes=CLASSES.codes[::-1], names=CLASSES.names[::-1]))
    )
    arrays = {
        key: x[..., ::-1] if x.shape[-1] == 20 else x for key, x in flatten_dict(backbone.variables, sep="/").items()
    }
    np.savez(imported.weights_file, record=json.dumps({"stage": "final", "step": 0}), **arrays)
    frozen = {"joint.backbone_run": imported.path, "joint.optimizer.rate_scales": "(('backbone', 0),)"}
    assert "cannot be" in cli(*arguments(scans, tmp_path / "other", **frozen, **{"model.backbone.stem_width": 4}))[2]
    assert cli(*arguments(scans, tmp_path / "joint", **frozen, **{"model.given": True}))[0] == 0
    joint, scores = iaf_jax.load(tmp_path / "joint"), RunFolder(tmp_path / "joint").final_scores()
    assert joint.classes.codes == CLASSES.codes[::-1]
    assert scores["backbone"]["confusion"] == np.flip(RunFolder(sweep[1]).final_scores()["confusion"]).tolist()
    assert_trees_close(joint.variables["params"]["backbone"], iaf_jax.load(imported.path).variables["params"], rtol=0)
    assert {row["stage"] for row in read_rows(tmp_path / "joint/metrics.jsonl")} == {"final"}
    one, many = (joint.predict(XYZ, RGB, region=np.arange(240) % count).confidence for count in (1, 9))
    assert not np.allclose(one, many)
    with pytest.raises(iaf_jax.UserError, match="`region`"):
        joint.predict(XYZ, RGB)


def test_times_leave_out_the_first_call_and_are_for_100_000_points(run, monkeypatch):
    now, costs = [0.0], iter([1, 9, 3, 4, 5, 6])  # Whatever the first call takes, it does not count.
    with monkeypatch.context() as patch:
        patch.setattr(timeit, "repeat", partial(timeit.repeat, timer=lambda: now[-1]))
        assert timing.least_seconds(lambda: now.append(now[-1] + next(costs))) == 3

    outputs, segmenter = [], iaf_jax.load(run)
    monkeypatch.setattr(timing, "least_seconds", lambda work: outputs.append(work()) or 0.5)
    times = timing.time_network(segmenter, open_scenes(segmenter).validation, segmenter.model.protocol("paper"))
    pieces, *layer_outputs = outputs  # The one scene is split to fit a bucket, and the module has one layer.
    assert times["crop_points"] == len(np.unique(np.concatenate([crop.rows for crop, _ in pieces])))
    assert times["network_ms"] == pytest.approx(500 * 100_000 / times["crop_points"])
    assert times["attention_ms"] == pytest.approx(len(pieces) * times["network_ms"])
    inside = segmenter.run([lambda: [crop for crop, _ in pieces]], detailed=True)
    for (_, alone), (_, results) in zip(layer_outputs, inside, strict=True):
        np.testing.assert_allclose(alone[0], results["attention"], atol=1e-5)


def test_a_submission_has_one_nyu40_id_per_vertex(run, tmp_path, cli):
    assert cli("submit", f"--workdir={run}", f"--output={tmp_path / 'test.zip'}")[0] == 0
    with zipfile.ZipFile(tmp_path / "test.zip") as archive:
        assert archive.namelist() == ["scene0707_00.txt"]
        labels = [int(line) for line in archive.read("scene0707_00.txt").splitlines()]
    assert labels == iaf_jax.load(run).predict(XYZ, RGB).labels.tolist() and set(labels) <= set(CLASSES.codes)


@pytest.mark.parametrize("protocol", ["coverage", "paper"])
def test_black_clusters_2_km_apart_are_each_labelled(run, protocol):
    labels, confidence = iaf_jax.load(run).predict(np.r_[XYZ, XYZ + 2000], np.zeros((480, 3)), protocol=protocol)
    assert set(labels) <= set(CLASSES.codes) and (confidence >= 1 / 20).all()
