"""Users' own networks, losses and trackers."""

import gzip
import json
import shutil
import zipfile
from functools import partial

import jax
import numpy as np
import pytest

import iaf_jax
from iaf_jax import UserError
from iaf_jax.inputs.batches import Batcher
from iaf_jax.models import NetworkSpec, build_network, register_network
from iaf_jax.models.lean.network import LeanNet
from iaf_jax.models.lean.recipes import LeanOptions
from iaf_jax.runtime import devices
from iaf_jax.settings import registry
from iaf_jax.settings.configs import load_settings
from iaf_jax.settings.presets import preset
from iaf_jax.storage.logs import read_rows
from iaf_jax.training.run import train_and_evaluate
from iaf_jax.training.step import compile_update, initial_state
from tests.helpers import REPOSITORY, TINY_LEAN, launch

EXAMPLE = REPOSITORY / "examples/own_network.py"
SMALL = {"model.neighbors": (7, 7), "model.width": 16, "crop.points": 400, "eval.augmentations": 1}
SMALL |= {"data.channels": "none"}  # In four rooms, it would learn each object's colour by heart.


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


class Marked(LeanNet):
    def geometry(self, *given, **named):
        return super().geometry(*given, **named)._replace(key=np.array([1000, 0], np.uint32))

    def __call__(self, features, geometry, train):
        assert self.is_initializing() or self.axis_name == devices.AXIS
        return super().__call__(features, geometry, train)._replace(penalty=geometry.key.sum() * 1.0)


@pytest.mark.parametrize("name", ["marked", "refl_marked"])
def test_a_subclass_is_the_class_that_runs(name):
    register_network(NetworkSpec("marked", Marked, LeanOptions, {"marked": partial(preset, "lean_small")}))
    prefix = "model.backbone." if "refl" in name else "model."
    settings = load_settings(f"custom:{name}", {key.replace("model.", prefix): x for key, x in TINY_LEAN.items()})
    batcher, xyz = Batcher(network := build_network(settings.model, 3), 3), np.eye(3, dtype="f4")
    batch = batcher.stack([batcher.pad(xyz, xyz, (8, 8), survey=batcher.survey(xyz))] * 4, 4)
    state = jax.jit(partial(initial_state, network, settings))(batch, 0)
    assert compile_update(network, settings)(state, devices.shard(batch), np.ones(3, "f4"), 0)[1].loss == 4000


@pytest.mark.parametrize(
    ("name", "recipes", "cause"),
    [
        ("mine", [], "no recipe"),
        ("lean", ["mine"], "`lean` belongs to"),
        ("mine", ["kpconv_small"], "belongs to the network `kpconv`"),
        ("mine", ["refl_mine"], "cannot name"),
        ("mine", ["mine"], "no model `mine_small`"),
    ],
)
def test_a_network_needs_a_recipe_and_names_of_its_own(name, recipes, cause):
    with pytest.raises(UserError, match=cause):
        register_network(NetworkSpec(name, Marked, LeanOptions, dict.fromkeys(recipes, partial(preset, "lean"))))
        preset("mine_small")


def test_the_examples_keys_are_checked():
    assert len(EXAMPLE.read_text().splitlines()) < 80
    assert load_settings(f"{EXAMPLE}:refl_edge_net", {"crop.voxel": 0.2}).model.backbone.voxel == 0.2
    with pytest.raises(UserError, match=r"at `model\.width`"):
        load_settings(str(EXAMPLE), {"model.width": "wide"})


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory):
    """Runs a command in a folder that holds only a copy of the example."""
    folder = tmp_path_factory.mktemp("elsewhere")
    shutil.copy(EXAMPLE, folder)

    def run(*arguments, status=0, **keys):
        process = launch(*arguments, *(f"--config.{key}={x}" for key, x in keys.items()), devices=1, cwd=folder)
        output, log = process.communicate()
        assert process.returncode == status, log
        return output, log

    return folder, run


@pytest.mark.slow
def test_the_example_trains_resumes_predicts_and_exports(elsewhere, rooms):
    (folder, run), keys, scan = elsewhere, SMALL | {"data.root": rooms}, rooms / "val/room_0.ply"
    run("--config=own_network.py", "--workdir=run", "--no-eval", **keys, **{"train.steps": 10})
    output, log = run("--config=own_network.py", "--workdir=run", "--json", **keys, **{"train.steps": 200})
    truth = iaf_jax.read(scan).labels()
    assert "resumed from step 10" in log and json.loads(output)["oa"] > 100 * np.bincount(truth).max() / len(truth) + 15

    assert "own_network" not in "".join(path.read_text() for path in folder.glob("run/*.json"))
    predict = ("predict", "--workdir=run", "--output=out.ply", scan)
    assert "--plugin=FILE" in run(*predict, status=1)[1]
    run(*predict, "--plugin=own_network.py")
    labels = iaf_jax.read(folder / "out.ply").fields["prediction"]
    assert 100 * np.mean(labels == truth) == pytest.approx(json.loads(output)["per_scene"][0]["oa"])

    (installed := folder / "own-1.dist-info").mkdir()  # `python -m` looks for packages in its folder too.
    (installed / "METADATA").write_text("Name: own\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[iaf_jax.plugins]\nown = own_network\n")
    run("export", "--workdir=run", "--output=model.zip", **{"eval.window": 1})
    shutil.rmtree(installed)
    with zipfile.ZipFile(folder / "model.zip") as archive:
        program = jax.export.deserialize(bytearray(archive.read("bucket0.jaxexport")))
    scores, _ = program.call(*(np.ones(shape.shape, shape.dtype) for shape in program.in_avals))
    np.testing.assert_allclose(np.exp(scores).sum(axis=1), 1, atol=1e-5)


@pytest.mark.slow
def test_the_example_sweeps_with_the_region_module(elsewhere, rooms):
    (folder, run), keys = elsewhere, {key.replace("model.", "model.backbone."): x for key, x in SMALL.items()}
    (folder / "sweep.py").write_text(
        f"from iaf_jax.sweeps import *\nSWEEP = Sweep('Own', 'custom', [Row('R', 'refl_edge_net_small', {keys})], [0])"
    )
    limits = {"data.root": rooms, "train.steps": 6, "eval.ipbm.enabled": False}
    run("sweep", "sweep.py", "--plugin=own_network.py", "--workdir=sweep", **limits)
    results = json.loads(next(folder.glob("sweep/*/seed0/results.json")).read_text())
    assert results["regions"]["count"] > 1 and results["backbone"]["step"] == 4


@pytest.mark.slow
def test_a_tracker_a_loss_a_profile_and_no_evaluation(rooms, tmp_path, cli, monkeypatch):
    monkeypatch.setattr("iaf_jax.training.callbacks._registered", {})
    (plugin := tmp_path / "mine.py").write_text(
        "from iaf_jax.training import callbacks, losses\n"
        "losses.register_loss('seven', lambda logits, labels, labelled: 7.0)\n"
        "callbacks.register_callback('broken', lambda *event: 1 / 0)\n"
    )
    keys = TINY_LEAN | {"data.root": str(rooms), "train.steps": 4, "train.log_every": 2, "train.own_loss": "seven"}
    keys |= {"train.cross_entropy": 0, "train.dice": 0, "eval.augmentations": 1}
    flags, run = [f"--config.{key}={x}" for key, x in keys.items()], tmp_path / "run"
    status, output, log = cli(
        "--config=custom", f"--plugin={plugin}", f"--workdir={run}", "--no-eval", "--profile", *flags
    )
    assert (status, output, log.count("ZeroDivisionError")) == (0, "", 1)
    assert (
        "miou" not in json.loads((run / "results.json").read_text())
        and cli("report", f"--workdir={run}", "--scenes=0")[0] == 0
    )
    assert b"pmap" in gzip.decompress(next(run.glob("profile/**/perfetto_trace.json.gz")).read_bytes()).lower()

    events, settings = [], load_settings("custom", keys | {"train.steps": 6})
    results = train_and_evaluate(settings, run, callback=lambda *event: events.append(event))
    assert [event[:2] for event in events] == [("config", 4), ("train", 6), ("validation", 6), ("results", 6)]
    assert events[1][2] | {"step": 6} == read_rows(run / "metrics.jsonl")[-1] and events[1][2]["loss"] == 7
    assert events[0][2]["train"]["steps"] == 6 and events[3][2] == results and "miou" in results
