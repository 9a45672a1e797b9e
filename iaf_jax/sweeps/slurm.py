"""Slurm jobs through submitit, which go back in the queue when they are pre-empted or run out of time."""

import ast
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Any

from iaf_jax.errors import UserError
from iaf_jax.runtime.console import STOP_SIGNALS
from iaf_jax.sweeps.child import STOPPED, run_child

try:
    import submitit
except ImportError:
    raise UserError("Slurm needs submitit. Install it with: pip install submitit") from None

DEFAULTS = {"job_name": "iaf-jax", "nodes": 1, "gpus_per_node": 1, "cpus_per_task": 8, "mem": "64G", "time": 1440}
_SECONDS_TO_SAVE = 120
_MOST_REQUEUES = 100  # After a time limit. Pre-emptions are not counted.


class Job:
    """One iaf-jax command. On several nodes, each runs it as one process of a cluster."""

    def __init__(
        self,
        arguments: Sequence[str],
        log_file: Path | None = None,
        then: Callable[[], None] | None = None,
        first: Callable[[], None] | None = None,
    ) -> None:
        """One node calls `first` before the command, and `then` if it succeeds."""
        self._recipe = (arguments, log_file, then, first)

    def __call__(self) -> None:
        (arguments, log_file, then, first), node = self._recipe, submitit.JobEnvironment()
        if node.num_tasks > 1:
            port = 20_000 + int(node.raw_job_id) % 10_000
            cluster = {"coordinator": f"{node.hostnames[0]}:{port}", "processes": node.num_tasks}
            arguments = [*arguments, *(f"--{key}={x}" for key, x in cluster.items()), f"--process={node.global_rank}"]
        self._stop = Event()
        signal.signal(signal.SIGTERM, lambda *_: self._stop.set())  # It may reach only us, and submitit ignores it.

        def run() -> int:
            if first and node.global_rank == 0:
                first()
            return run_child(arguments, log_file, self._stop)

        # In a thread, as `checkpoint` interrupts this one and must wait for the command too.
        self._running = ThreadPoolExecutor(1).submit(run)
        if (status := self._wait()) == STOPPED or -status in STOP_SIGNALS:
            time.sleep(_SECONDS_TO_SAVE)  # Slurm's SIGTERM came first. If it is a pre-emption, `checkpoint` follows.
        if status:
            raise RuntimeError(f"iaf-jax exited with status {status}.")
        if then and node.global_rank == 0:
            then()

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """submitit calls this on Slurm's warning signal, and queues what it returns."""
        self._stop.set()
        self._wait()
        arguments, log_file, then, first = self._recipe
        resuming = ["--skip-existing"] * (arguments[0] == "predict")
        return submitit.helpers.DelayedSubmission(Job([*arguments, *resuming], log_file, then, first))

    def _wait(self) -> int:
        while not self._running.done():
            time.sleep(0.1)
        return self._running.result()


def parse_resources(pairs: Sequence[str]) -> dict[str, Any]:
    """KEY=VALUE pairs, named as in sbatch, on top of the defaults."""
    resources: dict[str, Any] = dict(DEFAULTS)
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise UserError(f"Slurm resources are KEY=VALUE, as in partition=gpu or time=720, not `{pair}`.")
        resources[key := key.replace("-", "_")] = value
        with suppress(ValueError, SyntaxError):
            resources[key] = ast.literal_eval(value)
    if not isinstance(resources["time"], int):
        raise UserError(f"Give Slurm's time in minutes, as in time=720, not `{resources['time']}`.")
    return resources


def after(job_id: str, resources: Mapping[str, Any]) -> dict[str, Any]:
    """The resources of jobs that start once that one has ended, well or not."""
    return {**resources, "dependency": ",".join(filter(None, [resources.get("dependency"), f"afterany:{job_id}"]))}


def submit(jobs: Sequence[Job], folder: Path, resources: Mapping[str, Any]) -> list[str]:
    """Submits one job, or several as an array, and returns their ids. With cluster=local, it runs them here."""
    if resources.get("cluster") == "local":
        local = submitit.LocalExecutor(folder)
        local.update_parameters(timeout_min=resources["time"])
        started = local.submit_array(jobs)
        if failed := [job.job_id for job in started if job.exception()]:
            raise UserError(f"{len(failed)} of {len(jobs)} jobs failed. Their logs are in {folder}.")
        return [job.job_id for job in started]
    try:
        executor = submitit.SlurmExecutor(folder, max_num_timeout=_MOST_REQUEUES)
        executor.update_parameters(**{"signal_delay_s": _SECONDS_TO_SAVE, **resources, "ntasks_per_node": 1})
        return [job.job_id for job in executor.submit_array(jobs)]
    except (RuntimeError, ValueError) as error:
        raise UserError(f"Nothing was submitted to Slurm: {error}") from None
