"""Running one iaf-jax command as a process of its own, which a request to stop reaches."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from threading import Event

STOPPED = 130  # The exit status of a command that saved and left because it was asked to.


def run_child(
    arguments: Sequence[str], log_file: Path | None, stop: Event, environment: Mapping[str, str] | None = None
) -> int:
    """Returns the exit status. Once `stop` is set, the command saves and exits."""
    if log_file:
        log_file.parent.mkdir(parents=True, exist_ok=True)
    with log_file.open("ab") if log_file else nullcontext() as output:
        command = [sys.executable, "-m", "iaf_jax.main", *arguments]
        child = subprocess.Popen(command, stdout=output, stderr=output, env={**os.environ, **(environment or {})})
        while child.poll() is None and not stop.is_set():
            time.sleep(0.1)
        child.terminate()
        return child.wait()
