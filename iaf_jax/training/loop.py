"""The training loop of one stage: steps, logs, validation and checkpoints."""

import itertools
import logging
import time
from contextlib import closing
from typing import NamedTuple

import jax
import msgspec
from msgspec.structs import replace
from tqdm import tqdm

from iaf_jax.data.dataset import Dataset
from iaf_jax.errors import UserError
from iaf_jax.inference.evaluation import score_scenes, validate_on
from iaf_jax.inference.model import Model
from iaf_jax.inference.segmenter import Segmenter
from iaf_jax.inputs.feed import Feed
from iaf_jax.inputs.sampler import Sampler
from iaf_jax.runtime import cluster
from iaf_jax.runtime.console import progress_bar, stop_requests
from iaf_jax.runtime.threads import prefetch
from iaf_jax.storage.checkpoints import Checkpoints
from iaf_jax.storage.logs import Logs
from iaf_jax.storage.run_folder import RunFolder
from iaf_jax.training import snapshots
from iaf_jax.training.curve import Curve
from iaf_jax.training.profiling import profiled
from iaf_jax.training.progress import TICKS, Progress
from iaf_jax.training.step import State, StepMetrics, compile_update
from iaf_jax.training.tally import Pace, Record, Tally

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
    profile: bool = False


class Trainer:
    def __init__(self, context: Context, model: Model, state: State, span: tuple[int, int]) -> None:
        """Trains the model's network over a span of the run's ticks."""
        self._context, self._model, self._settings, self._span = context, model, model.settings, span
        self.state, self.record, self._pace = state, context.record, Pace()
        sampler = Sampler(context.dataset, self._settings, model.cropper)
        self._feed = Feed(sampler, model.batcher, model.manifest.training_ladder, self._settings.train.batch_size)
        self._curve = Curve.of(context.dataset, model)
        self._unread: list[tuple[int, StepMetrics, list[str], Pace]] = []

    @property
    def segmenter(self) -> Segmenter:
        """With the weights as they stand, which the next step consumes."""
        return Segmenter(self._model, self.state.variables, self.record.step)

    def run(self) -> None:
        """Takes at least one step, unless only a validation was left.

        After Ctrl-C or SIGTERM it saves, then raises KeyboardInterrupt.
        """
        record, limits, progress = self.record, self._settings.train, self._context.progress
        update = compile_update(self._model.network, self._settings, self._context.dataset.groups)
        end, profile = self._span[1], self._context.folder.profile if self._context.profile else None
        class_weights = self._context.dataset.class_weights(limits.class_balance)
        share, stopping = cluster.agree(progress.share, False)
        ticks, compiled, done = progress.ticks(record.step, share), set(), False
        if record.validation_due:
            self._validate(stage_done=ticks >= end)
            if ticks >= end:
                return
        log.info("Compiling the training step for %d %s device(s).", jax.device_count(), jax.default_backend())
        with (
            closing(prefetch(self._feed.batch, itertools.count(record.first_batch + record.step))) as prepared,
            closing(profiled(prepared, profile)) as batches,
            progress_bar(ticks, TICKS, cluster.is_leader()) as bar,
            stop_requests() as stop,
        ):
            while not done:
                began, (batch, scenes), fed = time.monotonic(), next(batches), time.monotonic()
                if compiling := batch.capacities not in compiled:
                    progress.pause()
                in_stage = progress.within(self._span, record.step, share)
                self.state, metrics = update(self.state, batch, class_weights, in_stage)
                self._read_metrics(bar)  # The step before's, so that the device always has work queued.
                record.step += 1
                pace = Pace() if compiling else Pace(seconds=time.monotonic() - began, waited=fed - began)
                self._unread.append((record.step, metrics, scenes, pace))
                if compiling:
                    compiled.add(batch.capacities)
                    self._read_metrics(bar)
                    progress.resume()
                    bar.unpause()
                if cluster.size() == 1 or record.step % _STEPS_BETWEEN_AGREEMENTS == 0:
                    share, stopping = cluster.agree(progress.share, stop.is_set())
                before, ticks = ticks, progress.ticks(record.step, share)
                bar.update(ticks - before)
                if self._model.network.mines and snapshots.is_due(before, ticks) and cluster.is_leader():
                    snapshots.save_mined_points(self._context.folder.mined, self.segmenter, self._context.dataset)
                done = ticks >= end
                due = done or _passes_a_mark(before, ticks, limits.validations)
                if self._curve and _passes_a_mark(before, ticks, limits.curve_points):
                    self._context.logs.write("validation", record.step, self._curve.row(self.segmenter))
                if due or stopping or record.step % limits.checkpoint_every == 0:
                    self._read_metrics(bar)
                    if done:
                        progress.pause()  # Or validating would eat the next stage's warm-up.
                    if done and end == TICKS and record.step % limits.log_every:
                        self._log_row(bar, record.step)
                    self._save(due, wait=due or stopping)
                if stopping:
                    log.info("Stopped and saved at step %d. The same command resumes.", record.step)
                    raise KeyboardInterrupt
                if due:
                    self._validate(stage_done=done)

    def _read_metrics(self, bar: tqdm) -> None:
        record = self.record
        while self._unread:
            step, metrics, scenes, pace = self._unread.pop(0)
            metrics = jax.device_get(metrics)
            record.tally.add(metrics)
            self._pace.add(replace(pace, points=int(metrics.points) if pace.seconds else 0))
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
        row = self.record.tally.means(self._model.classes.names) | self._pace.means()
        self.record.tally, self._pace = Tally(), Pace()
        self._context.logs.write(
            "train", step, row | {"stage": self.record.stage, "skipped_steps": self.record.skipped_steps}
        )
        bar.set_postfix({"step": str(step), "loss": row["loss"], "accuracy": row["accuracy"]}, refresh=False)

    def _save(self, validation_due: bool, wait: bool) -> None:
        context, record = self._context, self.record
        record.share, record.seconds = context.progress.share, context.progress.seconds
        record.validation_due = validation_due
        context.checkpoints.save(record.step, *self.state, msgspec.to_builtins(record))
        if wait:
            context.checkpoints.settle()

    def _validate(self, stage_done: bool) -> None:
        context, record, segmenter = self._context, self.record, self.segmenter
        scores, record.calibration, record.usual = validate_on(segmenter, context.dataset)
        if context.dataset.validation:
            context.logs.write(
                "validation", record.step, {key: scores[key] for key in _LOGGED} | {"stage": record.stage}
            )
        if (miou := scores["miou"]) is not None:
            log.info("Step %d: validation mIoU %.1f, OA %.1f.", record.step, miou, scores["oa"])
        if stage_done and record.stage == "backbone":
            record.backbone_scores = score_scenes(segmenter, context.dataset) | {"step": record.step}
        record.validation_due = False
        # Only the final stage competes for best, so that a run's default checkpoint is always its whole model.
        context.checkpoints.amend(record.step, msgspec.to_builtins(record), miou if record.stage == "final" else None)


def _passes_a_mark(before: int, now: int, marks: int) -> bool:
    """Of that many, evenly spread over the run."""
    return now * marks // TICKS > before * marks // TICKS
