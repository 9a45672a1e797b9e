"""Holding a folder for one process, in a way that no kill can leave it held."""

import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from iaf_jax.errors import UserError

_BEAT_SECONDS = 2.0
_MISSED_BEATS = 8


@contextmanager
def exclusively(folder: Path, refusal: str) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    if not _has_locks(folder):
        with _heartbeat(folder / ".lock", refusal):
            yield
        return
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(refusal) from None
    with lock:
        yield


def _has_locks(folder: Path) -> bool:
    """Some network file systems have none."""
    if os.name == "posix":
        import fcntl

        with tempfile.TemporaryFile(dir=folder) as probe:
            try:
                fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                return False
    return True


@contextmanager
def _heartbeat(file: Path, refusal: str) -> Iterator[None]:
    """The holder keeps rewriting a file. One that stays the same for long enough is a dead process's."""

    def pulse() -> bytes | None:
        return file.read_bytes() if file.exists() else None

    def beat() -> None:
        while not ended.wait(_BEAT_SECONDS):
            with suppress(OSError):
                file.write_bytes(os.urandom(8))

    seen = pulse()
    for _ in range(0 if seen is None else _MISSED_BEATS):
        time.sleep(_BEAT_SECONDS)
        if pulse() not in (seen, None):
            raise UserError(refusal)
    file.write_bytes(os.urandom(8))
    ended, beating = threading.Event(), threading.Thread(target=beat, daemon=True)
    beating.start()
    try:
        yield
    finally:
        ended.set()
        beating.join()
        file.unlink(missing_ok=True)
