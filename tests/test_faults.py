"""What a cluster does to a run: kills, full disks, and a second process that watches."""

import json
import resource
import signal
import time

import numpy as np
import pytest

from iaf_jax.storage.logs import read_rows
from tests.helpers import STEPS, assert_same_run, launch, run_process, train_arguments, wait_for


def last_step(workdir):
    return max((row["step"] for row in read_rows(workdir / "metrics.jsonl")), default=0)


@pytest.mark.slow
def test_twenty_kills_change_nothing(trained_run, rooms, tmp_path):
    arguments, rng = train_arguments(rooms, tmp_path, **{"train.checkpoint_every": 2}), np.random.default_rng(0)
    # Three fall during start-up. The others fall soon after a step, and so often in a save or a validation.
    for step in sorted([0, 0, 0, STEPS, *rng.integers(1, STEPS, 16)]):
        process = launch(*arguments)
        if step:
            wait_for(lambda: "Compiling" in process.stderr.readline(), process)  # noqa: B023
            wait_for(lambda: last_step(tmp_path) >= step, process)  # noqa: B023
        time.sleep(rng.uniform(0, 0.15 if step else 6))
        process.kill()
        process.communicate()
        assert process.returncode == -signal.SIGKILL
    run_process(*arguments)
    assert_same_run(tmp_path, trained_run)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_full_disk_stops_the_run_and_it_resumes(trained_run, rooms, tmp_path):
    process = launch(*train_arguments(rooms, tmp_path))
    wait_for((tmp_path / "checkpoints/25").exists, process)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (8000, 8000))  # Room for the logs, but not for weights.
    log = process.communicate()[1]
    # TensorStore prints tracebacks of its own for the writes that outlive the failed save.
    assert process.returncode == 1 and "free some space" in log and 'iaf_jax/main.py"' not in log, log
    resumed = launch(*train_arguments(rooms, tmp_path))
    assert "resumed from step" in resumed.communicate()[1]
    assert_same_run(tmp_path, trained_run)


@pytest.mark.slow
def test_eval_follows_a_run_from_before_it_starts(rooms, tmp_path, cli):
    process = launch(*train_arguments(rooms, tmp_path / "run", **{"train.keep_checkpoints": 9}))
    status, output, _ = cli("eval", f"--workdir={tmp_path / 'run'}", "--follow", "--json")
    process.communicate()
    scores = {line["step"]: line["miou"] for line in map(json.loads, output.splitlines())}
    assert status == 0 and list(scores) == [25, 30, 50, STEPS]
    assert all(scores[row["step"]] == row["miou"] for row in read_rows(tmp_path / "run/validation.jsonl"))
