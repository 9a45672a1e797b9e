import csv
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from functools import cache, partial

import jax
import pytest

from iaf_jax.cli.flags import parse_flags
from iaf_jax.inputs.batches import Batcher, initial_variables
from iaf_jax.models import build_network
from iaf_jax.settings.configs import load_settings
from iaf_jax.storage.logs import read_rows
from iaf_jax.sweeps import Row, Sweep, control, grid, local, slurm, table
from iaf_jax.sweeps.definition import load_sweep
from iaf_jax.sweeps.local import divide_machine
from iaf_jax.sweeps.trials import SweepOptions, leaders, plan
from tests.helpers import MINIATURE, REPOSITORY, assert_same_run, launch, train_arguments, wait_for

SHIPPED = sorted((REPOSITORY / "launch/sweeps").glob("*.py"))


def sweep_file(folder, rows, seeds=(0,)):
    path = folder / "mine.py"
    path.write_text(f"from iaf_jax.sweeps import *\nSWEEP = Sweep('Mine', 'custom', {rows}, {seeds})\n")
    return path


def fake_program(folder, name, body):
    (folder / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / name).chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


@cache
def build(options):
    network = build_network(options, 13)
    return jax.eval_shape(partial(initial_variables, network), Batcher(network, 4).template(), 0)


@pytest.mark.slow
@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
@pytest.mark.parametrize("small", [None, 4])
def test_every_shipped_trial_builds_its_model(path, small, tmp_path):
    for trial in plan(load_sweep(path), tmp_path, SweepOptions(small=small)):
        assert build(trial.settings.model)["params"]


def test_both_papers_tables_are_shipped_and_their_rows_differ(tmp_path):
    wanted = [f"iaf_net_table{n}" for n in range(1, 9)] + [f"refl_net_table{n}" for n in range(1, 7)]
    assert {*wanted, "iaf_net_figure12"} <= {path.stem for path in SHIPPED}
    for path in SHIPPED:
        sweep = load_sweep(path)
        trials = plan(sweep, tmp_path, SweepOptions())
        assert len({trial.settings for trial in trials}) == len({trial.folder for trial in trials}) == len(trials)
        assert all(set(row.paper) <= set(sweep.columns) for row in sweep.rows)


def test_a_grid_has_every_combination_and_rows_win_over_the_command_line(tmp_path):
    sweep = Sweep("", "custom", grid("iaf_net", {"model.tau": (2, 4), "optimizer.rate": (0.1, 1e-5)}), seeds=(3, 4))
    trials = plan(sweep, tmp_path, SweepOptions(overrides={"model.tau": "9", "crop.points": "77"}, small=2))
    got = [(t.settings.seed, t.settings.model.tau, t.settings.optimizer.rate) for t in trials]
    assert got == [(seed, tau, rate) for seed in (3, 4) for tau in (2, 4) for rate in (0.1, 1e-5)]
    assert {(t.settings.name, t.settings.train.minutes, t.settings.crop.points) for t in trials} == {
        ("iaf_net_small", 2, 77)
    }


def test_the_table_has_mean_spread_and_the_paper_and_names_stay_text(tmp_path):
    name = "=a|b <i>"
    sweep = Sweep("T", "custom", [Row(name, "lean", paper={"miou": 64.6}), Row("c", "lean")], columns=("miou", "x.y"))
    results = {name: [{"miou": 60, "x": {"y": 1}}, {"miou": 64, "x": None}, None], "c": [None]}
    lines = table.summarise(sweep, results)
    table.write_tables(tmp_path, table.as_markdown("T", lines), lines)
    assert (tmp_path / "table.md").read_text().splitlines()[-2:] == [
        r"| =a\|b \<i\> | 62.0 ± 2.8 | 64.6 | 1.00 | 2 of 3 |",
        "| c |  |  |  | 0 of 1 |",
    ]
    row = next(csv.DictReader((tmp_path / "table.csv").read_text("utf-8-sig").splitlines()))
    assert row["row"] == f"'{name}" and float(row["miou_spread"]) == pytest.approx(8**0.5)


def test_each_trial_gets_its_own_device(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5,6,7")
    for jobs, want in {None: ["3", "5", "6", "7"], 2: ["3,6", "5,7"]}.items():
        assert [slot.environment["CUDA_VISIBLE_DEVICES"] for slot in divide_machine("gpu", 4, jobs)] == want
    assert [slot.environment["TPU_VISIBLE_CHIPS"] for slot in divide_machine("tpu", 2, None)] == ["0", "1"]


@pytest.mark.parametrize(
    ("rows", "flags", "shown"),
    [
        ("[Row('a', 'lean', {'model.tua': 2})]", [], "Row `a`: The config has no key `model.tua`"),
        ("[Row('a', 'lean'), Row('a', 'iaf_net')]", [], "Two rows"),
        ("[Row('a', 'lean')]", ["--config.seed=1"], "--seeds"),
        ("[Row('a', 'lean'), Row('b', 'lean', config='s3dis')]", ["--config.data.root=x"], "--data=custom=DIR"),
        ("[Row('a', 'lean')]", ["--data=s3dis=x"], "configs are: custom"),
        ("[Row('a', 'lean')]", ["--slurm", "time=1:00:00"], "minutes"),
        ("[]", [], "one or more"),
        ("[Row(]", [], "SyntaxError"),
    ],
)
def test_mistakes_are_named_before_any_trial_starts(cli, tmp_path, rows, flags, shown):
    status, _, log = cli("sweep", sweep_file(tmp_path, rows), f"--workdir={tmp_path / 'out'}", *flags)
    assert status == 1 and shown in log and not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_sweep_outlasts_a_failure_resumes_and_skips(trained_run, rooms, tmp_path, cli):
    rows = "[Row('bad', 'iaf_net_small', {'train.init_from': 'nowhere'}), Row('good', 'iaf_net_small')]"
    keys = [f"--config.{key}={value}" for key, value in (MINIATURE | {"data.root": rooms}).items()]
    command = ["sweep", sweep_file(tmp_path, rows), f"--workdir={tmp_path}", *keys]
    process = launch(*command)
    wait_for(lambda: any(tmp_path.glob("good*/seed0/checkpoints/25")), process)
    process.send_signal(signal.SIGTERM)
    assert "Failed: bad" in process.communicate()[1] and process.returncode == 130

    status, output, log = cli(*command, "--json")
    good = next(tmp_path.glob("good*/seed0"))
    assert status == 1 and "1 trials failed" in log and "resumed from step" in good.with_suffix(".log").read_text()
    assert_same_run(good, trained_run)
    want = json.loads((trained_run / "results.json").read_text())["miou"]
    assert [row["columns"]["miou"]["mean"] for row in json.loads(output)["rows"]] == [None, want]
    assert len(json.loads(cli(*command, "--dry-run", "--json")[1])["commands"]) == 1
    # Results of other settings are never passed off as these.
    assert len(json.loads(cli(*command, "--config.model.tau=2", "--dry-run", "--json")[1])["commands"]) == 2


def test_slurm_gets_one_array_with_the_resources(cli, tmp_path, monkeypatch):
    fake_program(tmp_path, "srun", "exit 1")
    monkeypatch.setenv(
        "PATH", fake_program(tmp_path, "sbatch", f'cp "$1" {tmp_path}/sent; echo "Submitted batch job 7"')
    )
    path = sweep_file(tmp_path, "grid('lean', {'model.tau': (2, 4)})", (0, 1))
    status, _, log = cli("sweep", path, f"--workdir={tmp_path}", "--slurm", "partition=gpu", "time=90")
    assert status == 0 and "7_3" in log, log
    script = (tmp_path / "sent").read_text()
    assert all(f"#SBATCH --{part}" in script for part in ("array=0-3", "partition=gpu", "time=90", "signal=USR2@120"))


def test_slurm_holds_each_row_back_until_its_backbone_is_trained(cli, tmp_path, monkeypatch):
    fake_program(tmp_path, "srun", "exit 1")
    sbatch = f'n=$(ls {tmp_path} | grep -c sent); cp "$1" {tmp_path}/sent$n; echo "Submitted batch job 7$n"'
    monkeypatch.setenv("PATH", fake_program(tmp_path, "sbatch", sbatch))
    path = sweep_file(tmp_path, "[control('refl_kpconv'), Row('b', 'kpconv'), Row('c', 'refl_kpconv')]", (0, 1))
    assert cli("sweep", path, "--config=s3dis", f"--workdir={tmp_path}", "--slurm", "dependency=afterok:5")[0] == 0
    scripts = [file.read_text() for file in sorted(tmp_path.glob("sent*"))]
    assert all("--array=0-1" in script for script in scripts)
    waits = [re.findall(r"--dependency=(.*)", script)[0] for script in scripts]
    assert waits == ["afterok:5", "afterok:5,afterany:70_0", "afterok:5,afterany:70_1"]


@pytest.mark.parametrize(("table", "backbones"), [(2, 5), (3, 2), (5, 2), (6, 1)])
def test_the_region_sweeps_have_a_control_and_share_their_backbones(table, backbones, tmp_path):
    """MinkUNet's own ScanNet recipe has a batch of 9 and REFL-Net's of 10, so that backbone is trained twice."""
    trials = plan(load_sweep(REPOSITORY / f"launch/sweeps/refl_net_table{table}.py"), tmp_path, SweepOptions())
    by_folder, waits_for = {trial.folder: trial.settings for trial in trials}, leaders(trials)
    assert len(trials) - len(waits_for) == 3 * backbones
    assert all(by_folder[one].seed == by_folder[other].seed for one, other in waits_for.items())
    staged = [trial.settings for trial in trials if trial.settings.joint]
    assert {each.name for each in staged} == {each.name for each in staged if not each.model.context}


def test_a_free_device_takes_other_work_or_waits_for_the_backbone_even_if_that_fails(tmp_path, monkeypatch):
    rows = [Row("first", "refl_kpconv"), control("refl_kpconv", "second"), Row("other", "lean")]
    events, other_ended = [], threading.Event()

    def run_child(_, log_file, *__):
        events.append(name := log_file.parent.name.split("-")[0])
        if name == "first":
            assert other_ended.wait(60)
            time.sleep(0.1)  # Room for the second to start too soon.
            events.append("first ended")
        other_ended.set()
        return 1

    monkeypatch.setattr(local, "run_child", run_child)
    monkeypatch.setattr(local, "_POLL_SECONDS", 0.01)
    local.run_locally(plan(Sweep("", "s3dis", rows, (0,)), tmp_path, SweepOptions()), [local.Slot({})] * 2)
    assert sorted(events[:2]) == ["first", "other"] and events[2:] == ["first ended", "second"]


@pytest.mark.slow
def test_a_pre_empted_job_saves_and_its_successor_finishes(trained_run, rooms, tmp_path):
    import submitit

    executor = submitit.LocalExecutor(tmp_path / "jobs")  # It sends the same signals, and requeues as Slurm would.
    executor.update_parameters(timeout_min=30)
    job = executor.submit(slurm.Job(train_arguments(rooms, tmp_path / "run"), tmp_path / "log"))
    while not read_rows(tmp_path / "run/metrics.jsonl"):
        assert not job.done(), job.stderr()
    subprocess.run(["pkill", "-TERM", "-P", job.job_id], check=True)  # The id is that of the task's controller.
    while "Stopped and saved" not in (tmp_path / "log").read_text():
        assert not job.done(), job.stderr()
        time.sleep(0.1)
    subprocess.run(["pkill", "-USR2", "-P", job.job_id], check=True)
    job.result()
    assert all(words in (tmp_path / "log").read_text() for words in ("Stopped and saved", "resumed from step"))
    assert_same_run(tmp_path / "run", trained_run)


def test_the_launchers_hand_over_the_flags_unchanged(tmp_path):
    flags = ["--config=s3dis", "--config.data.root=my scans; $(echo 'x')", f"--workdir={tmp_path}"]
    fake_program(tmp_path, "iaf-jax", 'printf "%s\\n" "$CUDA_VISIBLE_DEVICES" "$@"')
    # The stand-in runs the command as a worker's shell would. Its login shell must keep this PATH.
    path = fake_program(tmp_path, "gcloud", 'for last; do :; done; sh -c "${last#--command=}"')
    (tmp_path / ".profile").write_text(f"PATH={shlex.quote(path)}\n")

    def run(*command, **environment):
        environment = os.environ | {"PATH": path, "HOME": str(tmp_path), "PYTHONPATH": str(REPOSITORY)} | environment
        return subprocess.check_output(command, env=environment, cwd=REPOSITORY, text=True).splitlines()

    assert run("launch/gpus.sh", "0,1", *flags)[1:] == ["0,1", *flags]
    assert run("launch/tpu.sh", "pod", "zone", *flags)[-4:] == [*flags, "--coordinator=auto"]
    assert (
        len(run("launch/gpus.sh", "0", *flags, DRY_RUN="1") + run("launch/tpu.sh", "a", "b", *flags, DRY_RUN="1")) == 2
    )
    resources, command = run(sys.executable, "launch/slurm.py", "nodes=2", *flags, DRY_RUN="1")
    assert "nodes=2" in resources and shlex.split(command)[1:] == flags


def test_the_reproduction_script_runs_the_manuals_commands_whose_steps_are_the_recipes():
    command, manual = (
        [REPOSITORY / "launch/reproduce.sh", "my S3DIS", "SCANNET", "runs"],
        (REPOSITORY / "docs/reproducing.md").read_text(),
    )
    lines = subprocess.check_output(command, env=os.environ | {"DRY_RUN": "1"}, text=True).splitlines()
    documented = [line.replace("=S3DIS", "='my S3DIS'") for line in re.findall("^iaf-jax .*", manual, re.MULTILINE)]
    assert len(lines) == 7 and [*map(shlex.split, lines)] == [*map(shlex.split, documented)]
    for flags in (parse_flags(shlex.split(line)[1:]) for line in lines):
        settings = load_settings(flags.config, flags.overrides)
        assert settings.data.kind in settings.data.root.lower() and settings.eval.protocol == "paper"
        cells = re.search(rf"^\| `{flags.workdir.name}` .*", manual, re.MULTILINE)[0].split("|")
        assert sum(int(n.replace(",", "")) for n in re.findall(r"\d+,\d+", cells[5])) == settings.train.steps
