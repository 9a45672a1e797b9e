"""Running trials on this machine, one per device."""

import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event, Lock
from typing import NamedTuple

from iaf_jax.runtime.console import stop_requests
from iaf_jax.sweeps.child import run_child
from iaf_jax.sweeps.trials import Trial, leaders

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


class Slot(NamedTuple):
    """The part of the machine that one trial may use."""

    environment: dict[str, str]
    cores: tuple[int, ...] = ()  # Empty: any.


def find_devices() -> tuple[str, int]:
    """Asked of another process, as this one would hold on to the devices."""
    question = "import jax; print(jax.default_backend(), jax.local_device_count())"
    platform, count = subprocess.check_output([sys.executable, "-c", question], text=True).split()[-2:]
    return platform, int(count)


def divide_machine(platform: str, devices: int, jobs: int | None) -> list[Slot]:
    """By default a slot for each accelerator, or one for all of the CPU."""
    if platform == "cpu":
        cores, jobs = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [], jobs or 1
        return [Slot({}, tuple(cores[number::jobs])) for number in range(jobs)]
    count = min(jobs or devices, devices)
    if platform == "tpu":
        alone = {"TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1", "TPU_PROCESS_BOUNDS": "1,1,1"}
        chips = [Slot(alone | {"TPU_VISIBLE_CHIPS": str(number)}) for number in range(count)]
        return chips if count > 1 else [Slot({})]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(devices)))
    return [Slot({"CUDA_VISIBLE_DEVICES": ",".join(visible.split(",")[number::count])}) for number in range(count)]


def run_locally(trials: Sequence[Trial], slots: Sequence[Slot]) -> None:
    """A failed trial is logged and passed over. After Ctrl-C or SIGTERM the running ones save."""
    waiting, waits_for, ended, choosing = list(trials), leaders(trials), set[Path](), Lock()

    def is_ready(trial: Trial) -> bool:
        return trial.folder not in waits_for or waits_for[trial.folder] in ended or trial.can_share()

    def next_trial() -> Trial | None:
        with choosing:
            while waiting and not stop.is_set():
                if trial := next(filter(is_ready, waiting), None):
                    waiting.remove(trial)
                    return trial
                stop.wait(_POLL_SECONDS)
        return None

    def work(slot: Slot) -> None:
        if slot.cores:
            os.sched_setaffinity(0, slot.cores)  # Of this thread alone, and so of the processes that it starts.
        while trial := next_trial():
            try:
                _run_trial(trial, slot, stop)
            finally:
                ended.add(trial.folder)

    with stop_requests() as stop, ThreadPoolExecutor(len(slots)) as pool:
        list(pool.map(work, slots))
    if stop.is_set():
        log.info("Stopped. The same command resumes.")
        raise KeyboardInterrupt


def _run_trial(trial: Trial, slot: Slot, stop: Event) -> None:
    name = f"{trial.row.name}, seed {trial.settings.seed}"
    log.info("Started: %s. Its log is %s.", name, trial.log_file)
    trial.share_first_stage()
    if run_child(trial.arguments, trial.log_file, stop, slot.environment) == 0:
        trial.record_as_finished()
        log.info("Finished: %s.", name)
    elif not stop.is_set():
        log.warning("Failed: %s. See %s.", name, trial.log_file)
