"""The terminal during long work: a progress bar, and polite requests to stop."""

import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)]


class _Lines:
    """Gives a log file each redraw of a bar as a line of its own."""

    def write(self, text: str) -> None:
        if line := text.strip():
            print(line, file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


@contextmanager
def progress_bar(done: int, total: int, shown: bool) -> Iterator[tqdm]:
    layout = "Training {percentage:3.0f}%|{bar:20}| {elapsed}, ETA {remaining}{postfix}"
    interval = 0.5 if sys.stderr.isatty() else 30
    bar = tqdm(
        file=sys.stderr if sys.stderr.isatty() else _Lines(),
        total=total,
        disable=not shown,
        initial=done,
        bar_format=layout,
        mininterval=interval,
        miniters=1,
        maxinterval=60,
    )
    with bar, logging_redirect_tqdm([logging.getLogger("iaf_jax")]):
        yield bar


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Turns Ctrl-C and a scheduler's signals into a flag. A further Ctrl-C acts as usual; the others may repeat."""
    stop = threading.Event()
    on_main = threading.current_thread() is threading.main_thread()
    usual = {number: signal.getsignal(number) for number in STOP_SIGNALS if on_main}

    def request(*_: object) -> None:
        stop.set()
        signal.signal(signal.SIGINT, usual[signal.SIGINT])

    for number in usual:
        signal.signal(number, request)
    try:
        yield stop
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
