import os
import subprocess
import sys

import pytest

from iaf_jax import main
from iaf_jax.settings.configs import load_settings
from tests.helpers import REPOSITORY, snapshot


def test_start_up_imports_no_jax():
    check = "import sys, iaf_jax.main, iaf_jax.training.run, iaf_jax.metrics.scoring; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], cwd=REPOSITORY, check=False).returncode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="Only glibc has the setting.")
@pytest.mark.parametrize(("given", "wanted"), [(None, "glibc.malloc.hugetlb=1"), ("", "")])
def test_the_restart_keeps_the_process_its_arguments_and_its_input(given, wanted):
    program = (
        "import os, sys; from iaf_jax.runtime.huge_pages import *; restart_with_huge_pages(); "
        "print(os.getpid(), sys.argv[1:], input(), os.environ[TUNABLES], sep='|')"
    )
    environment = {name: value for name, value in (os.environ | {"GLIBC_TUNABLES": given}).items() if value is not None}
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen([sys.executable, "-c", program, "a b", "$c"], cwd=REPOSITORY, env=environment, **streams)
    assert process.communicate("typed")[0] == f"{process.pid}|['a b', '$c']|typed|{wanted}\n"


@pytest.mark.parametrize(
    ("arguments", "platforms", "restarts"),
    [
        ("--config=custom", "cpu", True),
        ("predict --workdir=run", "cpu", True),
        ("--config=custom", "cuda,cpu", False),
        *((words, "cpu", False) for words in ("info a.ply", "score", "sweep a.py", "--help", "predict --help", "")),
    ],
)
def test_only_commands_that_compute_on_a_cpu_restart(monkeypatch, arguments, platforms, restarts):
    calls = []
    monkeypatch.setenv("JAX_PLATFORMS", platforms)
    monkeypatch.setattr(sys, "argv", ["iaf-jax", *arguments.split()])
    monkeypatch.setattr(main, "restart_with_huge_pages", lambda: calls.append("restart"))
    monkeypatch.setattr(main, "main", lambda: 0)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with pytest.raises(SystemExit):
        main.run()
    assert bool(calls) == restarts


def test_a_limit_on_the_command_line_replaces_the_presets():
    def limits(spec, **overrides):
        train = load_settings(spec, {f"train.{key}": value for key, value in overrides.items()}).train
        return train.steps, train.minutes

    assert limits("s3dis") == (200_000, None)
    assert limits("s3dis", minutes="0.5") == (None, 0.5)
    assert limits(f"{REPOSITORY}/configs/s3dis.py:iaf_net_small", steps="2e3") == (2000, None)
    assert limits("demo", steps="5", minutes="7") == (5, 7)


def test_overrides_take_tuples_words_and_text():
    overrides = {"model.mu": "0.5,0.5,0", "model.multi_scale": "false", "data.root": "2024", "data.channels": "rgb"}
    settings = load_settings("custom:iaf_net_small", overrides)
    assert (settings.model.mu, settings.model.multi_scale) == ((0.5, 0.5, 0), False)
    assert (settings.data.root, settings.data.channels) == ("2024", ("rgb",))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--config=s3dis", ["data/s3dis", "https://", "Annotations", "make demo"]),
        ("--config=custom --config.data.root=nowhere", ["nowhere", "train/", "make demo"]),
        ("--config=custom --config.data.root=broken", ["a.ply", "not a readable PLY"]),
        ("--config=s3dis --config.train.stpes=3", ["train.stpes", "train.steps"]),
        ("--config=s3dis --config.train.batch_size=0", ["train.batch_size", ">= 1"]),
        ("--config=s3dis --config.train.steps=many", ["train.steps"]),
        ("--config=s3dis --config.model.widths=8,16", ["neighbors", "2 widths"]),
        ("--config=s3dis --config.seed", ["needs a value"]),
        ("--config=s3dis:iafnet", ["iafnet", "iaf_net_small"]),
        ("--config=custom --config.data.kind=kitti", ["data.kind", "scannet"]),
        ("--config=custom --plugin=absent.py", ["no plugin file absent.py"]),
        ("--config=custom --plugin=broken/a.ply", ["broken/a.ply", "NameError", "a.ply:1"]),
        ("--config=s3dsi", ["s3dsi", "s3dis"]),
        ("eval --workdir=broken", ["not a run folder"]),
        ("predict --workdir=run --output=broken/a.ply broken/a.ply", ["never overwritten"]),
        ("predict --workdir=run --output=broken broken/a.ply", ["never overwritten"]),
        ("predict --workdir=run --output=out broken/a.ply other/A.ply", ["both be written"]),
        ("predict --workdir=run --output=out.doc broken/a.ply", ["out.doc", ".ply"]),
    ],
)
def test_a_mistake_gets_a_clear_error_and_harms_nothing(tmp_path, monkeypatch, cli, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/a.ply").write_text("ply\nnonsense")
    before = snapshot(tmp_path)
    status, output, log = cli(*arguments.split())
    assert status == 1 and not output and all(word in log for word in words), log
    assert snapshot(tmp_path) == before and not (tmp_path / "runs").exists()
