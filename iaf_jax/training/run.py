"""A whole run: open the data, train or resume, evaluate."""

import logging
import time
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from iaf_jax.data.dataset import open_dataset, summarise
from iaf_jax.files import write_json
from iaf_jax.settings.schema import Settings
from iaf_jax.storage.run_folder import Manifest, RunFolder

log = logging.getLogger(__name__)


def train_and_evaluate(settings: Settings, workdir: str | Path, started: float | None = None) -> dict[str, Any]:
    """Returns what it writes to results.json. The time budget runs from `started`, on `time.monotonic`."""
    started = time.monotonic() if started is None else started
    dataset = open_dataset(settings.data)
    settings = replace(settings, data=replace(settings.data, root=str(Path(settings.data.root).expanduser().absolute())))
    manifest = Manifest(dataset.classes, dataset.channels, {scene.name: summarise(scene) for scene in dataset.train})
    folder = RunFolder(workdir)
    with folder.claim(settings, manifest):
        # Imported only now, so that a mistake in the config or the data is reported at once.
        from iaf_jax.inference.evaluation import score_scenes
        from iaf_jax.inference.segmenter import Segmenter
        from iaf_jax.storage.checkpoints import Checkpoints
        from iaf_jax.storage.logs import Logs
        from iaf_jax.training.loop import Trainer, count_parameters

        log.info("%d training and %d validation scenes.", len(dataset.train), len(dataset.validation))
        log.info("Classes: %s. Channels: %s.", ", ".join(dataset.classes.names), ", ".join(dataset.channels) or "none")
        segmenter = Segmenter(settings, manifest)
        with Checkpoints(folder.checkpoints, writable=True) as checkpoints:
            trainer = Trainer(settings, dataset, segmenter, checkpoints, started)
            if not trainer.finished:
                folder.results_file.unlink(missing_ok=True)
                with Logs(folder, trainer.record.step) as logs:
                    trainer.run(logs)
        segmenter.restore(folder)
        record = trainer.record
        results = (trainer.scores.get(segmenter.step) or score_scenes(segmenter, dataset)) | {
            "model": settings.name,
            "parameters": count_parameters(segmenter.variables),
            "step": segmenter.step,
            "steps_trained": record.step,
            "skipped_steps": record.skipped_steps,
            "minutes": record.seconds / 60,
        }
        write_json(folder.results_file, results)
    return results
