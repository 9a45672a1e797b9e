"""The training loop of one stage: steps, logs, validation and checkpoints."""

import itertools
import logging
from contextlib import closing
from typing import NamedTuple

import jax
import msgspec
from tqdm import tqdm

from iaf_jax.data.dataset import Dataset
from iaf_jax.errors import UserError
from iaf_jax.inference.evaluation import score_scenes, validate_on
from iaf_jax.inference.segmenter import Segmenter
from iaf_jax.inputs.feed import Feed
from iaf_jax.inputs.sampler import Sampler
from iaf_jax.runtime import cluster
from iaf_jax.runtime.threads import prefetch
from iaf_jax.storage.checkpoints import Checkpoints
from iaf_jax.storage.logs import Logs
from iaf_jax.storage.run_folder import RunFolder
from iaf_jax.training import snapshots
from iaf_jax.training.console import progress_bar, stop_requests
from iaf_jax.training.progress import TICKS, Progress
from iaf_jax.training.step import State, StepMetrics, compile_update
from iaf_jax.training.tally import Record, Tally

log = logging.getLogger(__name__)

_MOST_SKIPS_IN_A_ROW = 20
_STEPS_BETWEEN_AGREEMENTS = 5  # Several processes must wait for their devices to compare clocks and signals.
_LOGGED = ("oa", "macc", "miou", "iou", "protocol")


class Context(NamedTuple):
    """What the stages of a run share."""

    dataset: Dataset
    record: Record
    progress: Progress
    checkpoints: Checkpoints
    logs: Logs
    folder: RunFolder


class Trainer:
    def __init__(self, context: Context, segmenter: Segmenter, state: State, span: tuple[int, int]) -> None:
        """Trains the segmenter's network over a span of the run's ticks, and lends it the weights to validate."""
        self._context, self._segmenter, self._settings, self._span = context, segmenter, segmenter.settings, span
        self.state, self.record = state, context.record
        sampler = Sampler(context.dataset, self._settings, segmenter.cropper)
        self._feed = Feed(
            sampler, segmenter.batcher, segmenter.manifest.training_ladder, self._settings.train.batch_size
        )
        self._unread: list[tuple[int, StepMetrics, list[str]]] = []

    def run(self) -> None:
        """Takes at least one step. After Ctrl-C or SIGTERM it saves, then raises KeyboardInterrupt."""
        record, limits, progress = self.record, self._settings.train, self._context.progress
        update, (start, end) = compile_update(self._segmenter.network, self._settings), self._span
        class_weights = self._context.dataset.class_weights(limits.class_balance)
        share, stopping = cluster.agree(progress.share, False)
        ticks, compiled, done = progress.ticks(record.step, share), set(), False
        log.info("Compiling the training step for %d %s device(s).", jax.device_count(), jax.default_backend())
        with (
            closing(prefetch(self._feed.batch, itertools.count(record.step))) as batches,
            progress_bar(ticks, TICKS, cluster.is_leader()) as bar,
            stop_requests() as stop,
        ):
            while not done:
                batch, scenes = next(batches)
                if compiling := batch.capacities not in compiled:
                    progress.pause()
                in_stage = min(TICKS, max(0, (ticks - start) * TICKS // (end - start)))
                self.state, metrics = update(self.state, batch, class_weights, in_stage)
                self._read_metrics(bar)  # The step before's, so that the device always has work queued.
                record.step += 1
                self._unread.append((record.step, metrics, scenes))
                if compiling:
                    compiled.add(batch.capacities)
                    self._read_metrics(bar)
                    progress.resume()
                    bar.unpause()
                if cluster.size() == 1 or record.step % _STEPS_BETWEEN_AGREEMENTS == 0:
                    share, stopping = cluster.agree(progress.share, stop.is_set())
                before, ticks = ticks, progress.ticks(record.step, share)
                bar.update(ticks - before)
                self._segmenter.variables = self.state.variables
                if self._segmenter.network.mines and snapshots.is_due(before, ticks) and cluster.is_leader():
                    snapshots.save_mined_points(
                        self._context.folder.mined, record.step, self._segmenter, self._context.dataset
                    )
                done = ticks >= end
                due = ticks * limits.validations // TICKS > before * limits.validations // TICKS
                if done or due or stopping or record.step % limits.checkpoint_every == 0:
                    self._read_metrics(bar)
                    if done:
                        progress.pause()  # Or validating would eat the next stage's warm-up.
                    if done and end == TICKS and record.step % limits.log_every:
                        self._log_row(bar, record.step)
                    self._save(done or due, done)
                if stopping and not (done and end == TICKS):
                    log.info("Stopped and saved at step %d. The same command resumes.", record.step)
                    raise KeyboardInterrupt

    def _read_metrics(self, bar: tqdm) -> None:
        record = self.record
        while self._unread:
            step, metrics, scenes = self._unread.pop(0)
            metrics = jax.device_get(metrics)
            record.tally.add(metrics)
            record.skipped_in_a_row = 0 if metrics.finite else record.skipped_in_a_row + 1
            if not metrics.finite:
                record.skipped_steps += 1
                names = ", ".join(itertools.chain.from_iterable(cluster.gather(scenes)))
                log.warning("Step %d was not finite and was skipped. Its scenes: %s.", step, names)
            if record.skipped_in_a_row >= _MOST_SKIPS_IN_A_ROW:
                raise UserError(
                    f"{record.skipped_in_a_row} steps in a row were not finite. Check the scenes named above, or "
                    "start a new run with a lower --config.optimizer.rate."
                )
            if step % self._settings.train.log_every == 0:
                self._log_row(bar, step)

    def _log_row(self, bar: tqdm, step: int) -> None:
        row, self.record.tally = self.record.tally.means(), Tally()
        self._context.logs.write(
            "train", step, row | {"stage": self.record.stage, "skipped_steps": self.record.skipped_steps}
        )
        bar.set_postfix({"step": str(step), "loss": row["loss"], "accuracy": row["accuracy"]}, refresh=False)

    def _save(self, validate: bool, stage_done: bool) -> None:
        context, record, segmenter, miou = self._context, self.record, self._segmenter, None
        record.share, record.seconds = context.progress.share, context.progress.seconds
        if validate:
            scores, record.calibration, record.usual = validate_on(segmenter, context.dataset)
            if context.dataset.validation:
                row = {key: scores[key] for key in _LOGGED} | {"stage": record.stage}
                context.logs.write("validation", record.step, row)
            if (miou := scores["miou"]) is not None:
                log.info("Step %d: validation mIoU %.1f, OA %.1f.", record.step, miou, scores["oa"])
            if stage_done and record.stage == "backbone":
                record.backbone_scores = score_scenes(segmenter, context.dataset) | {"step": record.step}
        # Only the final stage competes for best, so that a run's default checkpoint is always its whole model.
        best_by = miou if record.stage == "final" else None
        context.checkpoints.save(record.step, *self.state, msgspec.to_builtins(record), best_by)
