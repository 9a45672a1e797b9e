"""The training loop: steps, logs, validation and checkpoints."""

import itertools
import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

import jax
import msgspec
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from iaf_jax import parallel
from iaf_jax.batching import Batch
from iaf_jax.data.dataset import Dataset
from iaf_jax.data.sampler import Sampler
from iaf_jax.errors import UserError
from iaf_jax.inference.evaluation import score_scenes
from iaf_jax.inference.segmenter import Segmenter
from iaf_jax.prefetch import prefetch
from iaf_jax.settings.schema import Settings
from iaf_jax.storage.checkpoints import Checkpoints
from iaf_jax.storage.logs import Logs
from iaf_jax.training.optimizer import TICKS
from iaf_jax.training.progress import Progress
from iaf_jax.training.step import State, StepMetrics, compile_update, initial_state
from iaf_jax.training.tally import Record, Tally

log = logging.getLogger(__name__)

_MOST_SKIPS_IN_A_ROW = 20


class Trainer:
    def __init__(
        self, settings: Settings, dataset: Dataset, segmenter: Segmenter, checkpoints: Checkpoints, started: float
    ) -> None:
        """Picks up the newest checkpoint, if there is one. `segmenter` is lent the weights for validation."""
        self._settings, self._dataset, self._segmenter, self._checkpoints = settings, dataset, segmenter, checkpoints
        self._sampler, self._batcher = Sampler(dataset, settings), segmenter.batcher
        self._update = compile_update(segmenter.network, settings)
        self._class_weights = dataset.class_weights(settings.train.class_balance)
        self._state, self.record = self._restore_or_start()
        self._progress = Progress(settings.train, started, self.record.seconds, self.record.stepping_seconds)
        self.scores: dict[int, dict] = {}  # Validations that the final evaluation would only repeat.
        self._unread: list[tuple[int, StepMetrics, list[str]]] = []

    @property
    def finished(self) -> bool:
        return self._progress.ticks(self.record.step) == TICKS

    def run(self, logs: Logs) -> None:
        """Trains to the limit. After Ctrl-C or SIGTERM it saves, then raises KeyboardInterrupt."""
        record, limits = self.record, self._settings.train
        first, ticks = record.step, self._progress.ticks(record.step)
        log.info("Compiling the training step for %d %s device(s).", jax.local_device_count(), jax.default_backend())
        with (
            closing(prefetch(self._batch, itertools.count(first))) as batches,
            _progress_bar(ticks) as bar,
            _stop_requests() as stop,
        ):
            while ticks < TICKS:
                batch, scenes = next(batches)
                self._state, metrics = self._update(self._state, batch, self._class_weights, ticks)
                self._read_metrics(logs, bar)  # The step before's, so that the device always has work queued.
                record.step += 1
                self._unread.append((record.step, metrics, scenes))
                if record.step == first + 1:
                    self._read_metrics(logs, bar)
                    self._progress.start_stepping()
                    bar.unpause()
                before, ticks = ticks, self._progress.ticks(record.step)
                bar.update(ticks - before)
                stopping = stop.is_set() and ticks < TICKS
                validating = ticks * limits.validations // TICKS > before * limits.validations // TICKS
                if validating or stopping or record.step % limits.checkpoint_every == 0:
                    self._read_metrics(logs, bar)
                    if ticks == TICKS and record.step % limits.log_every:
                        self._log_row(logs, bar, record.step)
                    self._save(logs, validating and not stopping)
                if stopping:
                    log.info("Stopped and saved at step %d. The same command resumes.", record.step)
                    raise KeyboardInterrupt

    def _restore_or_start(self) -> tuple[State, Record]:
        start = partial(initial_state, self._segmenter.network, self._settings)
        start = jax.jit(start, out_shardings=parallel.replicated())
        arguments = (self._batcher.stack([], 1), self._settings.seed % 2**31)
        shapes = start.eval_shape(*arguments)
        log.info("%s has %s parameters.", self._settings.name, f"{count_parameters(shapes.variables):,}")
        restored = self._checkpoints.restore_newest(**shapes._asdict())
        if restored is None:
            return start(*arguments), Record()
        record = msgspec.convert(restored.record, Record)
        log.info("Checkpoint found: resumed from step %d.", record.step)
        return State(restored.variables, restored.optimizer), record

    def _batch(self, step: int) -> tuple[Batch, list[str]]:
        size = self._settings.train.batch_size
        examples = [self._sampler.example(step, position) for position in range(size)]
        clouds = [self._batcher.pad(example.inputs, example.labels, example.key) for example in examples]
        batch = self._batcher.stack(clouds, parallel.round_up_to_devices(size))
        return parallel.shard(batch), [example.scene for example in examples]

    def _read_metrics(self, logs: Logs, bar: tqdm) -> None:
        record = self.record
        while self._unread:
            step, metrics, scenes = self._unread.pop(0)
            metrics = jax.device_get(metrics)
            record.tally.add(metrics)
            record.skipped_in_a_row = 0 if metrics.finite else record.skipped_in_a_row + 1
            if not metrics.finite:
                record.skipped_steps += 1
                log.warning("Step %d was not finite and was skipped. Its scenes: %s.", step, ", ".join(scenes))
            if record.skipped_in_a_row >= _MOST_SKIPS_IN_A_ROW:
                raise UserError(
                    f"{record.skipped_in_a_row} steps in a row were not finite. Check the scenes named above, or "
                    "start a new run with a lower --config.optimizer.rate."
                )
            if step % self._settings.train.log_every == 0:
                self._log_row(logs, bar, step)

    def _log_row(self, logs: Logs, bar: tqdm, step: int) -> None:
        row, self.record.tally = self.record.tally.means(), Tally()
        logs.write("train", step, row | {"skipped_steps": self.record.skipped_steps})
        bar.set_postfix({"step": str(step), "loss": row["loss"], "accuracy": row["accuracy"]}, refresh=False)

    def _save(self, logs: Logs, validate: bool) -> None:
        record, miou = self.record, None
        record.seconds, record.stepping_seconds = self._progress.times()
        if validate:
            self._segmenter.variables = self._state.variables
            scores = score_scenes(self._segmenter, self._dataset, "coverage")
            logs.write("validation", record.step, scores)
            if self._settings.eval.protocol == "coverage":
                self.scores[record.step] = scores
            if (miou := scores["miou"]) is not None:
                log.info("Step %d: validation mIoU %.1f, OA %.1f.", record.step, miou, scores["oa"])
        self._checkpoints.save(record.step, *self._state, msgspec.to_builtins(record), miou)


def count_parameters(variables: dict) -> int:
    return sum(weights.size for weights in jax.tree.leaves(variables["params"]))


@contextmanager
def _progress_bar(ticks: int) -> Iterator[tqdm]:
    layout = "Training {percentage:3.0f}%|{bar:20}| {elapsed}, ETA {remaining}{postfix}"
    interval = 0.5 if sys.stderr.isatty() else 30  # A log file keeps every redraw.
    bar = tqdm(total=TICKS, initial=ticks, bar_format=layout, mininterval=interval, miniters=1, maxinterval=60)
    with bar, logging_redirect_tqdm([logging.getLogger("iaf_jax")]):
        yield bar


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turns a first Ctrl-C or SIGTERM into a flag. A second one acts as usual."""
    stop = threading.Event()
    on_main = threading.current_thread() is threading.main_thread()
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if on_main}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def request(*_: object) -> None:
        stop.set()
        restore()

    for number in usual:
        signal.signal(number, request)
    try:
        yield stop
    finally:
        restore()
