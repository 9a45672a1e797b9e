"""Training a backbone once for all the trials whose first stage it is.

Such a trial is given a copy of the other run's checkpoint and logs, and resumes from them as if they were its own.
"""

import json
import logging
import shutil
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from iaf_jax.runtime.atomic import replacing
from iaf_jax.settings.configs import with_values
from iaf_jax.settings.schema import Settings
from iaf_jax.storage.checkpoints import copy_checkpoint, first_stage_step, read_record
from iaf_jax.storage.logs import read_rows
from iaf_jax.storage.run_folder import RunFolder
from iaf_jax.training.progress import first_steps

log = logging.getLogger(__name__)


def first_stage(settings: Settings) -> tuple[Settings, bool, bool] | None:
    """All that shapes it: trials in which this is equal can share it. A model with one stage is a first stage too.

    None for a run that starts from other weights, as part of its recipe then comes from them.
    """
    if settings.train.init_from or (settings.joint and not settings.backbone_share):
        return None
    alone, (steps, minutes) = settings.for_stage("backbone"), _limits(settings)
    data = replace(alone.data, root=str(Path(alone.data.root).expanduser().absolute()))
    train = replace(alone.train, steps=steps, minutes=minutes, validations=1)
    # Dropping channels in the second stage lets in those that only some scans have, which no benchmark does.
    partial_channels = settings.drops_channels and data.kind not in ("s3dis", "scannet")
    alone = replace(alone, name="", data=data, train=train, chosen=(), open_config="")
    return alone, settings.needs_regions, partial_channels


def runs_in(folder: Path) -> list[RunFolder]:
    """The run in a trial's folder or the folds of its cross-validation, once they have a checkpoint."""
    return [run for run in map(RunFolder, (folder, *sorted(folder.glob("Area_*")))) if run.has_checkpoint()]


def finished_first_stage(run: RunFolder, settings: Settings) -> tuple[int, dict[str, Any]] | None:
    """The step and the record of the run's checkpoint that ends the first stage of `settings`, if it has one."""
    theirs = run.read()[0]
    if first_stage(theirs) != first_stage(_for_fold(settings, run)):
        return None
    if theirs.joint:
        if (step := first_stage_step(run.checkpoints)) is None:
            return None
        record = read_record(run.checkpoints, step)
    else:
        if not (scores := run.final_scores()) or scores["step"] != scores["steps_trained"]:
            return None
        step = int(scores["step"])
        record = read_record(run.checkpoints, step)
        record |= {"stage": "backbone", "backbone_scores": scores, "share": record["share"] * settings.backbone_share}
    steps, minutes = _limits(settings)  # The run's limit may have been changed after that stage was over.
    in_time = minutes and settings.train.minutes and minutes <= record["seconds"] / 60 < settings.train.minutes
    return (step, record) if step == steps or in_time else None


def adopt_first_stage(source: Path, destination: Path, settings: Settings) -> None:
    """From one trial's folder to another's, for each run that the first can start and the second has not begun."""
    for run in runs_in(source):
        own = RunFolder(destination / run.path.relative_to(source))
        if own.has_checkpoint() or not (found := finished_first_stage(run, settings)):
            continue
        step, record = found
        with own.claim():
            own.write(_for_fold(settings, run), replace(run.read()[1], chosen_keys=settings.chosen))
            for theirs, ours in ((run.metrics_file, own.metrics_file), (run.validation_file, own.validation_file)):
                rows = [row | {"stage": "backbone"} for row in read_rows(theirs) if row["step"] <= step]
                with replacing(ours) as temporary:
                    temporary.write_text("".join(json.dumps(row) + "\n" for row in rows))
            for snapshot in run.mined.glob("[0-9]*.npz"):
                if int(snapshot.stem) <= step:
                    with replacing(own.mined / snapshot.name) as temporary:
                        shutil.copyfile(snapshot, temporary)
            copy_checkpoint(run.checkpoints, own.checkpoints, step, record)
        log.info("%s starts from the first stage of %s.", own.path, run.path)


def _limits(settings: Settings) -> tuple[int | None, float | None]:
    """The first stage's steps and minutes."""
    train, share = settings.train, settings.backbone_share
    if not settings.joint:
        return train.steps, train.minutes
    return train.steps and first_steps(train.steps, share), train.minutes and train.minutes * share


def _for_fold(settings: Settings, run: RunFolder) -> Settings:
    if not run.path.name.startswith("Area_"):
        return settings
    return with_values(settings, {"data.test_area": int(run.path.name.removeprefix("Area_"))})
