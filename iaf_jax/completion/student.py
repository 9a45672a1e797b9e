"""Training a network on the spread labels, to label what lies far from the dabs, and other scans."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import jax
import msgspec
import numpy as np
from msgspec.structs import replace

from iaf_jax import io
from iaf_jax.completion.models import load_sparingly
from iaf_jax.completion.site import Site
from iaf_jax.data.cache import forget
from iaf_jax.data.classes import IGNORED
from iaf_jax.data.datasets import list_dataset
from iaf_jax.data.datasets.description import NAME, Description
from iaf_jax.errors import UserError
from iaf_jax.inference.prediction import Prediction, scratch_folder
from iaf_jax.inference.segmenter import Segmenter
from iaf_jax.io.channels import channel
from iaf_jax.runtime.atomic import check_room, scratch_name, write_json
from iaf_jax.runtime.heap import release_freed_memory
from iaf_jax.settings.configs import load_settings, with_values
from iaf_jax.storage.run_folder import RunFolder
from iaf_jax.training.run import train_and_evaluate

_DATA = "model-labelled"  # In the run folder. It also marks the run as one that `complete` may replace.
_UNSURE = 0.3  # This share of each class's nodes is not taught.


class Lesson(NamedTuple):
    workdir: str | Path | None
    minutes: float
    started: float  # On `time.monotonic`.
    donor: str  # The model to start from, if the workdir has none.
    unit: str | None  # These two are how the user's file was read.
    up_axis: str | None


@contextmanager
def reserved(workdir: str | Path) -> Iterator[None]:
    """Refuses, before any work, a folder whose run would be lost."""
    folder = RunFolder(workdir)
    if folder.manifest_file.exists() and not (folder.path / _DATA).is_dir():
        raise UserError(
            f"{folder.path} holds a run that `complete` did not make, and would be replaced. To start from it, pass "
            "it as --model, and choose another --workdir."
        )
    theirs = [path for path in (folder.tensorboard, folder.path / _DATA) if path.exists()]
    if theirs and not folder.manifest_file.exists():
        raise UserError(
            f"{theirs[0]} exists but is not part of a run, and would be replaced. Choose another --workdir."
        )
    check_room(folder.manifest_file, 0)
    with folder.claim():
        yield


def train_student(site: Site, found: Prediction, lesson: Lesson) -> Segmenter:
    """The run is made aside, so an earlier one stays whole until the new one is."""
    release_freed_memory()
    kept = lesson.workdir and RunFolder(lesson.workdir)
    donor = str(kept.path) if kept and kept.has_checkpoint() else lesson.donor
    with tempfile.TemporaryDirectory(prefix=scratch_name(), dir=kept.path if kept else scratch_folder()) as scratch:
        fresh = RunFolder(Path(scratch, "run"))
        _write_data(fresh.path / _DATA, site, found)
        keys = {"data.root": str(fresh.path / _DATA), "data.holdout": 0.0, "train.minutes": lesson.minutes}
        keys |= {"train.init_from": donor, "crop.buckets": 1} if donor else {"data.scale": site.scale}
        settings = load_settings("custom", keys)
        try:
            train_and_evaluate(settings, fresh.path, lesson.started, evaluate=False)
        finally:
            forget(list_dataset(settings.data).train[0])
        jax.clear_caches()  # Labelling needs the memory that the training step holds.
        window = fresh.read()[0].eval.window
        student = load_sparingly(fresh.path, window and window / 2)  # The model's own labels bring the wider view.
        if kept:
            _move_in(fresh, kept, Path(scratch), lesson)
    return student


def _write_data(root: Path, site: Site, found: Prediction) -> None:
    rows, classes = site.nodes.rows, site.classes
    scan, codes, confidence = site.scan.select(rows), found.labels[rows], found.confidence[rows]
    for code in np.unique(codes):
        codes[(codes == code) & (confidence < np.quantile(confidence[codes == code], _UNSURE))] = IGNORED
    fields = dict(zip("xyz", scan.xyz.T, strict=True))
    for name, values in scan.channels.items():
        fields |= zip(channel(name).fields[0], values.reshape(len(values), -1).T, strict=True)
    io.write(root / "scan.ply", io.Cloud(fields | {"label": codes}))
    write_json(root / NAME, msgspec.to_builtins(Description(dict(zip(classes.codes, classes.names, strict=True)))))


def _move_in(fresh: RunFolder, kept: RunFolder, aside: Path, lesson: Lesson) -> None:
    """Whatever else the user keeps in the folder stays."""
    settings, manifest = fresh.read()
    settings = with_values(settings, {"data.root": str(kept.path / _DATA)})
    fresh.write(settings, replace(manifest, unit=lesson.unit, up_axis=lesson.up_axis))
    for entry in sorted(fresh.path.glob("[!.]*"), key=lambda path: path.name != _DATA):
        if (target := kept.path / entry.name).is_dir():
            target.rename(aside / entry.name)
        entry.replace(target)
