"""Two real processes on loopback, each with two devices, against one process with four."""

import json
import shutil
import signal
import socket

import numpy as np
import pytest

import iaf_jax
from iaf_jax.storage.logs import read_rows
from tests.helpers import assert_trees_close, launch, run_process, train_arguments, wait_for

# Adam would blow up the rounding in gradients that should be zero, and mining turns rounding into other choices.
# A high rate would double the rounding at every step.
RECIPE = {"optimizer.kind": "sgd", "optimizer.rate": 0.005, "model.focalisation": False, "train.steps": 24}
RECIPE |= {"train.checkpoint_every": 8, "train.log_every": 1, "train.dice": 1}


def launch_pair(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        cluster = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--processes=2"]
    return [launch(*arguments, *cluster, f"--process={number}", devices=2) for number in range(2)]


def finish(processes, status=0):
    streams = [process.communicate(timeout=600) for process in processes]
    assert [process.returncode for process in processes] == [status] * len(processes), streams
    return streams


@pytest.fixture(scope="module")
def alone(rooms, tmp_path_factory):
    from iaf_jax.main import main

    workdir = tmp_path_factory.mktemp("alone")
    assert main(train_arguments(rooms, workdir, **RECIPE)) == 0
    return workdir


def assert_nearly_the_same_run(workdir, other):
    got, want = ([(row["step"], row["loss"]) for row in read_rows(run / "metrics.jsonl")] for run in (workdir, other))
    np.testing.assert_allclose(got, want, rtol=3e-4)
    assert_trees_close(*(iaf_jax.load(run, "latest").variables for run in (workdir, other)), atol=5e-4, rtol=1e-3)
    got, want = (json.loads((run / "results.json").read_text()) for run in (workdir, other))
    assert np.abs(np.subtract(got["confusion"], want["confusion"])).sum() <= 0.005 * want["points"]
    assert [scene["name"] for scene in got["per_scene"]] == [scene["name"] for scene in want["per_scene"]]


@pytest.mark.slow
def test_two_processes_train_as_one_does_through_a_kill_and_a_sigterm(alone, rooms, tmp_path):
    arguments = train_arguments(rooms, tmp_path, **RECIPE)
    leader, other = launch_pair(*arguments)
    wait_for((tmp_path / "checkpoints/8").exists, other)
    other.kill()
    assert leader.communicate(timeout=300) and leader.returncode != 0  # It notices, and does not hang.
    other.communicate()
    assert not (tmp_path / "results.json").exists()

    (tmp_path / "metrics.jsonl").touch()
    before = (tmp_path / "metrics.jsonl").stat().st_ino
    leader, other = launch_pair(*arguments)
    wait_for(lambda: (tmp_path / "metrics.jsonl").stat().st_ino != before, other)
    wait_for(lambda: "Compiling" in leader.stderr.readline(), leader)
    wait_for(lambda: "Training" in leader.stderr.read(12), leader)
    other.send_signal(signal.SIGTERM)
    assert "Stopped and saved" in finish([leader, other], 130)[0][1]

    (output, log), (other_output, other_log) = finish(launch_pair(*arguments, "--json"))
    assert "resumed from step" in log and "resumed" not in other_log and "miou" not in other_output
    assert json.loads(output)["steps_trained"] == 24
    assert_nearly_the_same_run(tmp_path, alone)


@pytest.mark.slow
def test_two_processes_score_exactly_as_one_does(alone):
    got = json.loads(finish(launch_pair("eval", f"--workdir={alone}", "--json"))[0][0])
    want = json.loads((alone / "results.json").read_text())
    assert all(got[key] == want[key] for key in ("confusion", "ipbm", "per_scene"))


@pytest.mark.slow
def test_two_processes_end_together_by_the_leaders_clock(rooms, tmp_path):
    finish(launch_pair(*train_arguments(rooms, tmp_path, **RECIPE | {"train.steps": None, "train.minutes": 0.01})))
    assert json.loads((tmp_path / "results.json").read_text())["steps_trained"] == 5


@pytest.mark.slow
def test_the_leaders_refusal_ends_both(rooms, tmp_path):
    (tmp_path / "results.json").write_text("mine")
    assert "not part of a run" in finish(launch_pair(*train_arguments(rooms, tmp_path)), 1)[0][1]


@pytest.mark.slow
def test_a_checkpoint_moves_from_four_devices_to_one_and_back(alone, rooms, tmp_path):
    workdir = shutil.copytree(alone, tmp_path / "run")
    for devices in (1, 4):  # Each goes back to the checkpoint before the last, which the other wrote.
        keys = RECIPE | {"train.checkpoint_every": 4}
        shutil.rmtree(workdir / "checkpoints/24")
        run_process(*train_arguments(rooms, workdir, **keys), devices=devices)
        assert (workdir / "checkpoints/20").exists()
        assert_nearly_the_same_run(workdir, alone)


@pytest.mark.parametrize(
    "flags",
    ["--processes=2", "--coordinator=127.0.0.1:1", "--coordinator=127.0.0.1:1 --processes=2 --process=2"],
)
def test_half_a_cluster_is_refused(cli, flags):
    status, _, log = cli("--config=demo", *flags.split())
    assert status == 1 and "--coordinator=HOST:PORT" in log


def test_a_bucket_is_not_mistaken_for_a_local_folder(cli, capsys):
    with pytest.raises(SystemExit):
        cli("--config=demo", "--workdir=gs://bucket/run")
    assert "Mount the bucket" in capsys.readouterr().err
