"""A whole run: open the data, train or resume, evaluate."""

import logging
import time
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from iaf_jax.data.crops import Cropper
from iaf_jax.data.dataset import open_dataset, summarise
from iaf_jax.data.scale import choose_scale, measure, resolution
from iaf_jax.errors import UserError
from iaf_jax.files import write_json
from iaf_jax.settings.schema import Settings
from iaf_jax.settings.stages import stage_settings
from iaf_jax.storage.run_folder import Manifest, RunFolder

log = logging.getLogger(__name__)


def train_and_evaluate(settings: Settings, workdir: str | Path, started: float | None = None) -> dict[str, Any]:
    """Returns what it writes to results.json. The time budget runs from `started`, on `time.monotonic`."""
    started = time.monotonic() if started is None else started
    folder, data = RunFolder(workdir), settings.data
    # A run that goes on from earlier weights must read what they read.
    earlier = (
        folder.path
        if folder.has_checkpoint()
        else settings.train.init_from or (settings.joint and settings.joint.backbone_run)
    )
    if earlier:
        theirs = RunFolder(earlier).read()[1]
        channels = (
            tuple(name for name in theirs.channels if name != "region") if data.channels is None else data.channels
        )
        data = replace(data, channels=channels, scale=data.scale or theirs.scale)  # type: ignore[arg-type]
    dataset = open_dataset(data, settings.needs_regions, can_drop=not settings.required_channels(("rgb",)))
    scale = data.scale or choose_scale(
        [measure(scene.open()) for scene in dataset.train[:: len(dataset.train) // 12 + 1]], settings.crop
    )
    settings = replace(
        settings, data=replace(settings.data, root=str(Path(settings.data.root).expanduser().absolute()))
    )
    manifest = Manifest(
        dataset.classes, dataset.channels, {scene.name: summarise(scene) for scene in dataset.train}, scale
    )
    if settings.joint and settings.joint.backbone_run and not folder.has_checkpoint():
        _check_backbone_run(RunFolder(settings.joint.backbone_run), settings, manifest)
    with folder.claim():
        resuming = folder.has_checkpoint()
        if resuming:
            manifest = folder.check_same_run(settings, manifest)
        # Imported only now, so that a mistake in the config or the data is reported at once.
        from iaf_jax.training.calibration import with_ladders
        from iaf_jax.training.stages import run_stages

        log.info("%d training and %d validation scenes.", len(dataset.train), len(dataset.validation))
        log.info("Classes: %s. Channels: %s.", ", ".join(dataset.classes.names), ", ".join(dataset.channels) or "none")
        crop = Cropper(settings.crop, (), scale).metric
        log.info(
            "Scale: %g (data.scale), so crops are up to %g m wide, with detail of %.2g m.",
            scale,
            crop.size,
            resolution(crop),
        )
        manifest = manifest if resuming else with_ladders(manifest, settings, dataset)
        folder.write(settings, manifest)
        results = run_stages(settings, manifest, dataset, folder, started)
        write_json(folder.results_file, results)
    return results


def _check_backbone_run(folder: RunFolder, settings: Settings, manifest: Manifest) -> None:
    theirs, their_manifest = folder.read()
    comparisons = {
        "network": (theirs.model, stage_settings(settings, "backbone").model),
        "classes": (their_manifest.classes.codes, manifest.classes.codes),
        "channels": (their_manifest.channels, tuple(name for name in manifest.channels if name != "region")),
        "crop.extras": (theirs.crop.extras, settings.crop.extras),
    }
    for what, (found, wanted) in comparisons.items():
        if found != wanted:
            raise UserError(
                f"{folder.path} cannot be `joint.backbone_run`: for its {what} it has {found}, not {wanted}."
            )
