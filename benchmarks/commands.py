"""Each command from process start to exit: cold, with every cache empty, and then warm."""

import shutil
import time
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np

from benchmarks.inputs import Inputs
from benchmarks.measure import cost_of_command
from benchmarks.table import Case, Result, duration
from iaf_jax import io

_SWEEP = Path(__file__).parent.parent / "launch/sweeps/iaf_net_table5.py"


def cases(inputs: Inputs) -> Iterator[Case]:
    scratch, room = inputs.scratch, inputs.room_file
    run, caches = scratch / "run", scratch / "caches"
    environment = {"IAF_JAX_CACHE": str(caches), "NUMBA_CACHE_DIR": str(caches / "numba")}

    def timed(arguments: tuple, cold: bool) -> Result:
        if cold:
            shutil.rmtree(caches, ignore_errors=True)
        return Result(cost_of_command(*arguments, environment=environment))

    def one_step(config: str, root: Path, folder: Path) -> tuple[str, ...]:
        shutil.rmtree(folder, ignore_errors=True)
        keys = {"data.root": root, "train.steps": 1, "train.log_every": 1}
        return f"--config={config}", f"--workdir={folder}", *(f"--config.{key}={value}" for key, value in keys.items())

    def train(model: str, cold: bool) -> Result:
        start, result = time.time(), timed(one_step(f"custom:{model}", inputs.data, run / model), cold)
        first_step = (run / model / "metrics.jsonl").stat().st_mtime - start
        return result._replace(remark=f"first step after {duration(first_step)}")

    def crossval(cold: bool) -> Result:
        root = _as_s3dis(inputs.room, scratch / "s3dis")
        return timed(("crossval", *one_step("s3dis:lean_small", root, run / "folds")), cold)

    def submit(cold: bool) -> Result:
        if not (folder := run / "scannet").exists():
            timed(one_step("scannet:lean_small", _as_scannet(inputs.room, scratch / "scannet"), folder), False)
        return timed(("submit", f"--workdir={folder}", f"--output={scratch / 'submission.zip'}"), cold)

    @cache
    def scan_of(count: int) -> Path:
        io.write(path := scratch / f"{count}.ply", inputs.labelled(count))
        return path

    def other(name: str, count: int, cold: bool) -> Result:
        if name in ("eval", "predict", "report", "export") and not (run / "lean_small").exists():
            train("lean_small", False)
        scan, workdir = scan_of(count) if count else room, f"--workdir={run / 'lean_small'}"
        flags = {
            "--help": (),
            "info": (scan,),
            "score": (f"--truth={scan}", f"--prediction={scan}"),
            "sweep": (_SWEEP, "--dry-run", f"--config.data.root={inputs.data}", f"--workdir={scratch / 'sweep'}"),
            "eval": (workdir,),
            "report": (workdir,),
            "export": (workdir, f"--output={scratch / 'model.bin'}"),
            "predict": (workdir, f"--output={scratch / 'labelled.ply'}", scan),
        }[name]
        if count and name == "predict":  # Windows of a new size compile once.
            timed((name, *flags), False)
        return timed((name, *flags), cold)

    for model in ("iaf_net_small", "lean_small"):
        for state in ("Cold", "Warm"):
            yield Case(f"`train`, one step of `{model}`", state, partial(train, model, state == "Cold"))
    for name in ("--help", "sweep", "info", "score", "eval", "report", "export", "predict"):
        work, size = f"`{name}{' --dry-run' * (name == 'sweep')}`", 74_000 // inputs.shrink if name == "score" else 0
        for state in ("Cold", "Warm"):
            yield Case(work, state, partial(other, name, size, state == "Cold"))
        if name in ("info", "score", "predict"):
            for count in (300_000 // inputs.shrink, 3_000_000 // inputs.shrink):
                yield Case(work, f"Warm, {count:,}", partial(other, name, count, False), f"Warm, {count // 10:,}")
    for work, measure in (("`crossval`, two folds of one step", crossval), ("`submit`, one scan", submit)):
        for state in ("Cold", "Warm"):
            yield Case(work, state, partial(measure, state == "Cold"))


def _as_s3dis(room: io.Cloud, root: Path) -> Path:
    """Two areas of one room each."""
    if not root.exists():
        root.mkdir()
        for area in (1, 2):
            np.save(root / f"Area_{area}_office_1.npy", np.c_[room.xyz, room.rgb, room.labels() % 13])
    return root


def _as_scannet(room: io.Cloud, root: Path) -> Path:
    for number, split in enumerate(("train", "val", "test")):
        (folder := root / split / f"scene000{number}_00").mkdir(parents=True)
        for name, values in {"coord": room.xyz, "color": room.rgb, "segment20": room.labels() % 20}.items():
            np.save(folder / f"{name}.npy", values)
    return root
