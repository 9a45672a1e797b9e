import errno
import json
import os
import shutil
import signal
from functools import partial

import filelock
import numpy as np
import pytest

import iaf_jax
from iaf_jax.inputs.sampler import Sampler
from iaf_jax.runtime import locks
from iaf_jax.settings.configs import load_settings
from iaf_jax.settings.schema import Train
from iaf_jax.storage.logs import read_rows
from iaf_jax.training.loop import Trainer
from iaf_jax.training.optimizer import build_schedule
from iaf_jax.training.progress import TICKS, Progress
from tests.helpers import STEPS, assert_same_run, snapshot, train_arguments, write_scan


def test_the_papers_rate_halves_every_20_epochs():
    settings = load_settings("s3dis")
    schedule, progress = build_schedule(settings.optimizer), Progress(settings.train, 0)
    rates = [schedule(progress.ticks(step)) for step in (0, 19_999, 20_000, 40_000, 199_999)]
    np.testing.assert_allclose(rates, np.array([1, 1, 1 / 2, 1 / 4, 1 / 512]) * 1e-3, rtol=1e-6)


def test_compiling_uses_the_budget_but_not_the_schedule():
    now = [0.0]
    progress = Progress(Train(minutes=2, steps=1000), 0, clock=lambda: now[0])
    now[0] = 40
    assert progress.ticks(0) == 0
    progress.resume()
    now[0] = 80
    assert (progress.ticks(1), progress.ticks(750)) == (TICKS // 2, TICKS * 3 // 4)
    resumed = Progress(Train(minutes=2), 80, progress.seconds, progress.share, clock=lambda: now[0])
    assert resumed.ticks(1) == TICKS // 2
    resumed.resume()
    now[0] = 120
    assert resumed.ticks(2) == TICKS


def test_a_run_learns_and_records_it(trained_run):
    rows, results = read_rows(trained_run / "metrics.jsonl"), json.loads((trained_run / "results.json").read_text())
    assert [row["step"] for row in rows] == list(range(4, STEPS + 1, 4))
    assert rows[-1]["loss"] < 0.85 * rows[0]["loss"]
    commonest = 100 * np.sum(results["confusion"], axis=1).max() / results["points"]
    assert results["oa"] > commonest + 10 and results["protocol"]["name"] == "coverage"
    best = max(read_rows(trained_run / "validation.jsonl"), key=lambda row: row["miou"])
    assert (results["step"], results["miou"]) == (best["step"], best["miou"])
    assert b"train/loss" in next((trained_run / "tensorboard").iterdir()).read_bytes()
    assert b"validation/iou/floor" in next((trained_run / "tensorboard").iterdir()).read_bytes()
    assert rows[-1]["iou"]["floor"] > rows[0]["iou"]["floor"] and rows[-1]["gradient_norm"] > 0
    seconds = 4 * 3 * 128 / rows[-1]["points_per_second"]  # Four steps of three full crops.
    assert 0 < rows[-1]["data_wait_seconds"] < seconds < 60 * results["minutes"]


def test_ctrl_c_then_resuming_equals_an_unbroken_run(trained_run, rooms, tmp_path, cli, monkeypatch):
    read_metrics = Trainer._read_metrics

    def interrupt_as_a_validation_falls_due(trainer, *arguments):
        if trainer.record.step == 29:
            signal.raise_signal(signal.SIGINT)
        read_metrics(trainer, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_read_metrics", interrupt_as_a_validation_falls_due)
        assert cli(*train_arguments(rooms, tmp_path))[0] == 130
    assert not (tmp_path / "results.json").exists()
    status, _, log = cli(*train_arguments(rooms, tmp_path))
    assert status == 0 and "resumed from step 30" in log
    assert_same_run(tmp_path, trained_run)


@pytest.mark.slow
def test_searching_on_the_device_in_bfloat16_learns_as_well(trained_run, rooms, tmp_path, cli):
    status, output, _ = cli(*train_arguments(rooms, tmp_path, geometry="device", dtype="bfloat16"), "--json")
    want = json.loads((trained_run / "results.json").read_text())
    assert status == 0 and json.loads(output)["oa"] == pytest.approx(want["oa"], abs=4)


def test_a_damaged_newest_checkpoint_is_passed_over(trained_run, rooms, tmp_path, cli):
    workdir = shutil.copytree(trained_run, tmp_path / "copy")
    for file in (workdir / f"checkpoints/{STEPS}/variables").rglob("*"):
        if file.is_file():
            file.write_bytes(b"")
    status, _, log = cli(*train_arguments(rooms, workdir))
    assert status == 0 and "damaged" in log and "resumed from step 50" in log
    assert_same_run(workdir, trained_run)


def test_a_non_finite_step_is_skipped_and_a_time_limit_ends_the_run(rooms, tmp_path, cli, monkeypatch):
    example = Sampler.example

    def poisoned(sampler, *numbers):
        drawn = example(sampler, *numbers)
        drawn.crop.features[0] = np.nan
        return drawn

    monkeypatch.setattr(Sampler, "example", poisoned)
    status, output, log = cli(*train_arguments(rooms, tmp_path, **{"train.minutes": 1e-4}), "--json")
    assert status == 0 and "Step 1 was not finite" in log and "room_" in log
    assert (json.loads(output)["steps_trained"], json.loads(output)["skipped_steps"]) == (1, 1)
    assert np.isfinite(iaf_jax.load(tmp_path).variables["params"]["head"]["out"]["weight"]).all()


@pytest.mark.parametrize(
    ("change", "shown"), [({"model.tau": 2}, "model.tau: 8.0 -> 2.0"), ({"seed": 1}, "seed: 0 -> 1")]
)
def test_resuming_as_another_run_is_refused(trained_run, rooms, cli, change, shown):
    before = snapshot(trained_run)
    status, _, log = cli(*train_arguments(rooms, trained_run, **change))
    assert status == 1 and shown in log and snapshot(trained_run) == before


def test_two_processes_cannot_write_one_run(trained_run, rooms, cli):
    with filelock.FileLock(trained_run / ".lock"):
        assert "Another process" in cli(*train_arguments(rooms, trained_run))[2]


def test_a_folder_of_other_results_is_left_alone(rooms, tmp_path, cli):
    (tmp_path / "results.json").write_text("mine")
    assert cli(*train_arguments(rooms, tmp_path))[0] == 1
    assert snapshot(tmp_path) == {tmp_path / "results.json": b"mine"}


def test_a_crash_in_validation_loses_no_training(trained_run, rooms, tmp_path, cli, monkeypatch):
    """On a path that looks like a pattern, in a file system that cannot rename folders."""
    workdir = shutil.copytree(trained_run, tmp_path / "site [2024] a\\b*" / "run")
    shutil.rmtree(workdir / f"checkpoints/{STEPS}")

    def for_files_only(rename, source, target):
        if os.path.isdir(source):  # noqa: PTH112
            raise OSError(errno.ENOTSUP, "Operation not supported")
        return rename(source, target)

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, partial(for_files_only, getattr(os, name)))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("iaf_jax.training.loop.validate_on", lambda *_: 1 / 0)
        cli(*train_arguments(rooms, workdir))
    (workdir / "checkpoints/99/variables").mkdir(parents=True)  # A save that was cut short.
    status, _, log = cli(*train_arguments(rooms, workdir))
    assert status == 0 and f"resumed from step {STEPS}" in log and "\r" not in log
    assert_same_run(workdir, trained_run)
    assert iaf_jax.load(workdir).calibration == iaf_jax.load(trained_run).calibration


def test_without_flock_a_living_holder_is_heard_and_a_dead_one_is_not(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", unsupported)
    monkeypatch.setattr(locks, "_BEAT_SECONDS", 0.1)
    (tmp_path / ".lock").write_bytes(b"killed")
    with locks.exclusively(tmp_path, "first"), pytest.raises(iaf_jax.UserError, match="second"):
        locks.exclusively(tmp_path, "second").__enter__()


def test_a_workdir_with_a_run_on_other_data_says_so(trained_run, tmp_path, cli):
    xyz = np.random.default_rng(0).random((99, 3))
    write_scan(tmp_path / "a.ply", xyz, label=np.arange(99) % 2)
    assert "holds a run with another model, recipe or data" in cli(*train_arguments(tmp_path, trained_run))[2]
    write_scan(tmp_path / "a.ply", xyz)  # Now the data cannot even be opened.
    assert "holds another run" in cli(*train_arguments(tmp_path, trained_run))[2]
