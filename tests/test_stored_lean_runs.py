"""Runs of the default model whose recipe has since changed, with the commands that made them and their predictions.

Never regenerate the archive. It holds its own generated rooms.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import iaf_jax
from iaf_jax.settings.configs import load_settings, override
from iaf_jax.settings.inheritance import as_fine_tuned, as_resumed
from iaf_jax.storage.run_folder import RunFolder
from iaf_jax.training.run import train_and_evaluate
from tests.helpers import assert_trees_close


@pytest.fixture
def commands(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent / "stored_runs/version1_lean.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("commands.json").read_text())


@pytest.mark.parametrize("run", ["lean", "lean_unfinished", "refl_lean"])
def test_it_predicts_as_it_did(commands, run):
    scan = iaf_jax.read(f"{run}.ply")
    labels, confidence = iaf_jax.load(run).predict(scan.xyz, scan.rgb)
    assert np.mean(labels == scan.fields["prediction"]) > 0.995
    assert np.median(np.abs(confidence - scan.fields["confidence"])) < 1e-3


def test_it_withstands_strays_although_it_reads_elevation(commands):
    scan, rng = iaf_jax.read("lean.ply"), np.random.default_rng(0)
    rows = rng.choice(len(scan), 30)
    xyz = np.r_[scan.xyz, scan.xyz[rows] - np.outer(rng.uniform(6, 40, 30), [0, 0, 1])]
    labels = iaf_jax.load("lean").predict(xyz, np.r_[scan.rgb, scan.rgb[rows]]).labels[: len(scan)]
    assert np.mean(labels == scan.labels()) > np.mean(scan.fields["prediction"] == scan.labels()) - 0.02


@pytest.mark.slow
def test_the_unfinished_run_ends_where_the_finished_one_did(commands, cli):
    status, _, log = cli(*commands["lean_unfinished"])
    assert status == 0 and "resumed from step 343" in log
    assert_trees_close(*(iaf_jax.load(run).variables for run in ("lean_unfinished", "lean")), atol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("run", ["lean", "refl_lean"])
def test_it_is_fine_tuned_with_its_own_inputs(commands, cli, run):
    still = [
        f"--config.{optimizer}.rate=1e-12" for optimizer in ("optimizer", "joint.optimizer")[: 1 + ("refl" in run)]
    ]
    further = [f"--config.train.init_from={run}", "--config.train.steps=1", "--workdir=tuned", *still]
    assert cli(*commands[run], *further)[0] == 0
    assert_trees_close(*(iaf_jax.load(each).variables["params"] for each in ("tuned", run)), atol=1e-6)


@pytest.mark.slow
def test_a_program_resumes_it_without_repeating_its_keys(commands):
    results = train_and_evaluate(load_settings("custom", {"data.root": "rooms"}), "lean")
    assert results["steps_trained"] == 400 and results["miou"] == pytest.approx(38.51, abs=0.1)


def test_what_the_user_sets_is_not_taken_from_the_run(commands, cli, tmp_path):
    status, _, log = cli(*commands["lean"], "--config.crop.extras=()")  # Which is what today's preset has.
    assert status == 1 and "crop.extras" in log
    (config := tmp_path / "own.py").write_text(
        "from iaf_jax.settings.configs import base_config\n"
        "def get_config():\n"
        "    config = base_config('lean_small')\n"
        "    config.optimizer.rate, config.train.minutes = 0.5, 3\n"
        "    return config\n"
    )
    resumed = as_resumed(load_settings(str(config)), RunFolder("lean").read()[0])
    assert (resumed.optimizer.rate, resumed.train.minutes, resumed.train.steps) == (0.5, 3, None)
    assert (resumed.crop.extras, resumed.model.widths, resumed.augment.slope) == (("elevation",), (16, 24, 32), 0)


@pytest.mark.parametrize("donor", ["lean", "refl_lean"])
@pytest.mark.parametrize("name", ["lean_small", "lean_iaf_small", "refl_lean_small"])
def test_a_related_model_takes_the_donors_inputs_but_not_its_limits_or_data(commands, donor, name):
    theirs = override(load_settings(f"custom:{RunFolder(donor).read()[0].name}"), {"crop.extras": ("elevation",)})
    theirs = override(theirs, {"train.steps": 7, "data.unit": "ft", "crop.voxel": 0.1})
    ours = as_fine_tuned(load_settings(f"custom:{name}"), theirs)
    backbone = ours.model.backbone if ours.joint else ours.model
    assert (ours.crop.extras, backbone.voxel, backbone.focalisation) == (("elevation",), 0.1, "iaf" in name)
    assert (ours.train.steps, ours.data.unit) == (None, "")
