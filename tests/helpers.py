import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np

import iaf_jax
from iaf_jax import io
from iaf_jax.inputs.batches import Batcher, initial_variables
from iaf_jax.models import build_network
from iaf_jax.storage.logs import read_rows
from iaf_jax.training.stages import count_parameters

REPOSITORY = Path(__file__).parent.parent
STEPS = 60
MINIATURE = {
    "model.widths": (16, 24),
    "model.neighbors": ((6,), (4,)),
    "model.aux_weights": (0.1, 0.1),
    "model.context_level": 2,
    "model.correlations": False,
    "model.dropout": 0.1,
    "crop.points": 128,
    "train.batch_size": 3,
    "train.steps": STEPS,
    "train.log_every": 4,
    "train.checkpoint_every": 25,
    "train.validations": 2,
    "eval.votes": 1,
    "optimizer.kind": "adam",
}
TINY_LEAN = {"model.widths": (16, 24), "model.blocks": (1, 1), "model.neighbors": (7, 7), "crop.points": 400}


def train_arguments(root, workdir, config="custom:iaf_net_small", **changes):
    keys = MINIATURE | {"data.root": root} | changes
    return [f"--config={config}", f"--workdir={workdir}", *(f"--config.{key}={value}" for key, value in keys.items())]


def launch(*arguments, devices=4, **options):
    """Starts a command as a process of its own."""
    command = [sys.executable, "-m", "iaf_jax.main", *map(str, arguments)]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": REPOSITORY}
    return subprocess.Popen(command, env=environment, **streams | options)


def run_process(*arguments, **options):
    process = launch(*arguments, **options)
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output


def count_weights(options, classes, channels):
    network = build_network(options, classes)
    return count_parameters(
        jax.eval_shape(partial(initial_variables, network), Batcher(network, channels).template(), 0)
    )


def write_scan(path, xyz, rgb=None, **fields):
    colors = {} if rgb is None else dict(zip(("red", "green", "blue"), rgb.T, strict=True))
    io.write(path, io.Cloud(dict(zip("xyz", xyz.T, strict=True)) | colors | fields))
    return path


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def assert_trees_close(got, want, **tolerance):
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, equal_nan=False, err_msg=jax.tree_util.keystr(path), **tolerance)


def normal(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def assert_same_with_gradients(function, formula, inputs, tolerance):
    got, pullback = jax.vjp(function, *inputs)
    (probe,) = normal(got.shape, seed=1)
    got = got, pullback(probe)
    with jax.enable_x64():
        want, pullback = jax.vjp(formula, *(x.astype(float) for x in inputs))
        assert_trees_close(got, (want, pullback(probe.astype(float))), atol=tolerance, rtol=1e-5)


def cloud_of_kind(kind, count, rng):
    points = rng.normal(size=(count, 3))
    shapes = {
        "random": points,
        "duplicates": points[rng.integers(max(1, count // 20), size=count)],
        "identical": np.ones((count, 3)),
        "planar": points @ rng.normal(size=(3, 2)) @ rng.normal(size=(2, 3)),
        "collinear": points[:, :1] * [1, 2, -1],
        "lattice": np.round(points * 3),
        "uneven": points * 10 ** rng.uniform(-3, 2, (count, 1)),
    }
    return shapes[kind].astype(np.float32)


def with_padding(points, capacity, rng):
    """Scatters the points, in order, among NaN rows."""
    valid = np.zeros(capacity, bool)
    valid[rng.choice(capacity, len(points), replace=False)] = True
    padded = np.full((capacity, *points.shape[1:]), np.nan, points.dtype)
    padded[valid] = points
    return padded, valid


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()
        time.sleep(0.005)


def untimed_rows(log):
    return [{key: x for key, x in row.items() if "second" not in key} for row in read_rows(log)]


def assert_same_run(workdir, other):
    assert_trees_close(*(iaf_jax.load(run, "latest").variables for run in (workdir, other)), rtol=0)
    for log in ("metrics.jsonl", "validation.jsonl"):
        assert untimed_rows(workdir / log) == untimed_rows(other / log)
