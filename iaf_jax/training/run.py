"""A whole run: open the data, train or resume, evaluate."""

import logging
import time
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from iaf_jax.data.census import check_labels, check_units, format_census, remarks
from iaf_jax.data.dataset import Dataset, open_dataset, summarise
from iaf_jax.data.datasets.folder import stated_frame
from iaf_jax.data.experience import Experience
from iaf_jax.data.scale import choose_scale, measure, resolution
from iaf_jax.data.surfaces import kind_of
from iaf_jax.errors import UserError
from iaf_jax.inputs.crops import Cropper
from iaf_jax.io.channels import REGION, own_fields
from iaf_jax.runtime.atomic import write_json
from iaf_jax.settings.configs import with_values
from iaf_jax.settings.inheritance import as_fine_tuned, as_resumed, differences, with_defaults, with_model
from iaf_jax.settings.schema import Settings, to_plain
from iaf_jax.storage.run_folder import Manifest, RunFolder
from iaf_jax.storage.weights import find_run
from iaf_jax.training.callbacks import Callback, all_callbacks
from iaf_jax.training.progress import first_steps

log = logging.getLogger(__name__)

_SCENES_MEASURED = 12
_FEATURE_KEYS = ("lead", "extras", "colors")


def train_and_evaluate(
    settings: Settings,
    workdir: str | Path,
    started: float | None = None,
    *,
    callback: Callback | None = None,
    profile: bool = False,
    evaluate: bool = True,
) -> dict[str, Any]:
    """Returns what it writes to results.json. The time budget runs from `started`, on `time.monotonic`."""
    started = time.monotonic() if started is None else started
    folder = RunFolder(workdir)
    settings = _with_inheritance(settings, folder)
    dataset, manifest = _survey(settings, folder)
    root = str(Path(settings.data.root).expanduser().absolute())
    settings = replace(settings, data=replace(settings.data, root=root))
    if settings.joint and settings.joint.backbone_run and not folder.has_checkpoint():
        _check_backbone_run(find_run(settings.joint.backbone_run), settings, manifest)
    from iaf_jax.runtime import cluster  # These import JAX, which importing this module must not.
    from iaf_jax.training.ladders import with_ladders
    from iaf_jax.training.losses import find_loss
    from iaf_jax.training.stages import run_stages

    if settings.train.own_loss:
        find_loss(settings.train.own_loss)
    with cluster.held_by_leader(folder.claim()):
        if resuming := folder.has_checkpoint():
            manifest = folder.check_same_run(settings, manifest)
        _announce(settings, dataset, manifest.scale)
        manifest = manifest if resuming else with_ladders(manifest, settings, dataset)
        notify = all_callbacks(callback)
        cluster.on_leader(lambda: folder.write(settings, manifest))
        cluster.on_leader(lambda: notify("config", max(folder.checkpoint_steps(), default=0), to_plain(settings)))
        results = run_stages(
            settings, manifest, dataset, folder, started, notify=notify, profile=profile, evaluate=evaluate
        )
        if evaluate or not folder.results_file.exists():  # Scores that are still true are kept.
            cluster.on_leader(lambda: write_json(folder.results_file, results))
        cluster.on_leader(lambda: notify("results", results["steps_trained"], results))
    return results


def _donor(settings: Settings) -> str:
    return settings.train.init_from or (settings.joint.backbone_run if settings.joint else "")


def _with_inheritance(settings: Settings, folder: RunFolder) -> Settings:
    if not (resuming := folder.has_checkpoint()) and not _donor(settings):
        return settings
    earlier = folder if resuming else find_run(_donor(settings))
    theirs = earlier.read()[0]
    if settings.train.init_from:
        if settings.name != (settings := with_model(settings, theirs.name)).name:
            log.info("The model is %s, as in %s.", settings.name, earlier.path.name)
        if RunFolder(settings.train.init_from).path == folder.path:  # The new run takes a shipped model's name.
            settings = with_values(settings, {"train.init_from": str(earlier.path)})
    elif not resuming and theirs.joint:  # Only its first stage is taken, so its second lends nothing.
        theirs = replace(theirs.for_stage("backbone"), name=theirs.name.removeprefix("refl_"))
    inherited = (as_resumed if resuming else as_fine_tuned)(settings, theirs)
    if taken := differences(inherited, settings):
        log.info("As in %s: %s.", earlier.path, ", ".join(f"{key}={value}" for key, value in taken.items()))
    return inherited if resuming else _less_first_stage(inherited)


def _less_first_stage(settings: Settings) -> Settings:
    """A preset's limit covers both stages, so `joint.backbone_run` takes the first one's part off. A user's stands."""
    if not (settings.joint and settings.joint.backbone_run):
        return settings
    steps, minutes, share = settings.train.steps, settings.train.minutes, settings.joint.share
    rest = {
        "train.steps": steps and steps - first_steps(steps, 1 - share),
        "train.minutes": minutes and minutes * share,
    }
    return with_defaults(settings, rest)


def _survey(settings: Settings, folder: RunFolder) -> tuple[Dataset, Manifest]:
    """Opens the data and works out what the config leaves open. Earlier weights must go on reading what they read."""
    data, trained_on, scales, learned = settings.data, {}, {}, tuple[int, ...]()
    if earlier := folder.path if (resuming := folder.has_checkpoint()) else _donor(settings):
        theirs = find_run(earlier).read()[1]
        channels = _without_regions(theirs) if data.channels is None else data.channels
        data = replace(data, channels=channels, scale=data.scale or theirs.scale)
        trained_on, scales = theirs.train_scenes if resuming else {}, theirs.field_scales
        learned = theirs.classes.codes
    try:
        dataset = open_dataset(data, settings.needs_regions, settings.drops_channels, trained_on, learned)
    except UserError as error:
        if resuming and Path(data.root).expanduser().absolute() != (own := Path(folder.read()[0].data.root)):
            raise UserError(
                f"{folder.path} holds another run, which was trained on {own}. Choose another --workdir to start "
                f"afresh. It cannot go on with {data.root}: {error}"
            ) from None
        raise
    if not resuming:
        check_labels(dataset, data.root)
        if data.kind == "folder" and data.scale is None:
            check_units(dataset)
    sample = [scene.open() for scene in dataset.labelled[:: len(dataset.labelled) // _SCENES_MEASURED + 1]]
    dimensions = [measure(scene) for scene in sample]
    return dataset, Manifest(
        dataset.classes,
        dataset.channels,
        {scene.name: summarise(scene) for scene in dataset.train},
        data.scale or choose_scale(dimensions, settings.crop),
        *stated_frame(data),
        experience=Experience.of([kind_of(scene) for scene in sample], dimensions, dataset.class_counts),
        field_scales={name: scales.get(name) or dataset.field_scale(name) for name in own_fields(dataset.channels)},
        legends=dataset.legends,
        chosen_keys=settings.chosen,
    )


def _without_regions(manifest: Manifest) -> tuple[str, ...]:
    return tuple(name for name in manifest.channels if name != REGION)


def _announce(settings: Settings, dataset: Dataset, scale: float) -> None:
    crop = Cropper(settings.crop, (), scale).metric
    fields = dict.fromkeys(scene.label_field for scene in dataset.train if scene.label_field)
    log.info("%d training and %d validation scenes.", len(dataset.train), len(dataset.validation))
    if fields:
        log.info("Label field: %s.", ", ".join(fields))
    log.info("%s", format_census(dataset))
    for remark in remarks(dataset):
        log.warning("%s", remark)
        dataset.notes.append(remark)
    log.info("Channels: %s.", ", ".join(dataset.channels) or "none")
    log.info("Scale: %g, so crops are up to %g m wide, with detail of %.2g m.", scale, crop.size, resolution(crop))


def _check_backbone_run(folder: RunFolder, settings: Settings, manifest: Manifest) -> None:
    from iaf_jax.storage.checkpoints import first_stage_step  # It imports JAX.

    theirs, their_manifest = folder.read()
    if theirs.joint and first_stage_step(folder.checkpoints) is None:
        source = theirs.joint.backbone_run
        advice = f"Use {source}, from which it took its own." if source else "Finish it, or train the backbone alone."
        raise UserError(f"{folder.path} cannot be `joint.backbone_run`: it holds no finished first stage. {advice}")
    classes = their_manifest.classes, manifest.classes
    # The order of a one-stage run's classes can be changed, if their names say which is which.
    reordered = not theirs.joint and len({frozenset(zip(each.codes, each.names, strict=True)) for each in classes}) == 1
    comparisons = {
        "network": (theirs.for_stage("backbone").model, settings.for_stage("backbone").model),
        **({} if reordered else {"classes": tuple(each.codes for each in classes)}),
        "channels": (_without_regions(their_manifest), _without_regions(manifest)),
        **{f"crop.{key}": (getattr(theirs.crop, key), getattr(settings.crop, key)) for key in _FEATURE_KEYS},
    }
    for what, (found, wanted) in comparisons.items():
        if found != wanted:
            raise UserError(
                f"{folder.path} cannot be `joint.backbone_run`: for its {what} it has {found}, not {wanted}."
            )
