"""The entry point: sets up the process, runs one command, and turns its failure into a message and a status."""

import argparse
import io
import logging
import os
import signal
import sys
import time
import traceback
from collections.abc import Sequence

from iaf_jax.cli import command_word
from iaf_jax.errors import UserError
from iaf_jax.runtime.huge_pages import computes_on_cpu, restart_with_huge_pages

log = logging.getLogger("iaf_jax")

_RUN_NETWORKS = ("train", "crossval", "eval", "predict", "complete", "report", "submit")


def _join_cluster(flags: argparse.Namespace) -> None:
    from iaf_jax.runtime import cluster

    # Gloo, which connects CPU processes, prints to standard output. Only our results may go there.
    sys.stdout = os.fdopen(os.dup(1), "w", errors="backslashreplace")
    os.dup2(2, 1)
    flags.process = cluster.join(flags.coordinator, flags.processes, flags.process)
    log.setLevel(logging.ERROR if flags.process else logging.INFO)


def main(arguments: Sequence[str] | None = None) -> int:
    from iaf_jax.cli.commands import COMMANDS  # Only now, so that the restart costs almost nothing.
    from iaf_jax.cli.flags import parse_flags
    from iaf_jax.report.text import check_csv
    from iaf_jax.runtime.plugins import load_plugin

    started = time.monotonic()
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal may not have a class name's letters.
    for name in ("absl", "asyncio"):  # Orbax's running commentary, and its traceback for each array of a failed save.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        flags = parse_flags(arguments := sys.argv[1:] if arguments is None else arguments)
        flags.started, flags.arguments = started, list(arguments)
        if getattr(flags, "coordinator", None):
            _join_cluster(flags)
        if getattr(flags, "csv", None):
            check_csv(flags.csv)
        for plugin in getattr(flags, "plugins", ()):
            load_plugin(plugin)
        COMMANDS[flags.command](flags)
    except KeyboardInterrupt:
        return 130
    except (UserError, OSError) as error:
        log.error("error: %s", error)
        return 1
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        log.error(
            "error: Out of memory. Lower --config.train.batch_size, .crop.points, .eval.batch_size or .eval.memory_gb."
        )
        return 1
    return 0


def run() -> None:
    """The program. A process that fails must not wait for the rest of its cluster, which is waiting for it."""
    if command_word(sys.argv[1:]) in _RUN_NETWORKS and not {"-h", "--help"} & set(sys.argv) and computes_on_cpu():
        restart_with_huge_pages()
    from iaf_jax.runtime.console import STOP_SIGNALS

    for number in STOP_SIGNALS[1:]:  # They unwind as Ctrl-C does, so that scratch files are removed.
        signal.signal(number, signal.default_int_handler)
    status = 1
    try:
        status = main()
    except Exception:
        traceback.print_exc()
    if status not in (0, 130) and "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        os._exit(status)
    sys.exit(status)


if __name__ == "__main__":
    run()
