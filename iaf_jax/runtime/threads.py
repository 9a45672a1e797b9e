"""Preparing inputs in background threads."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

_THREAD_NAME = "prefetch"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def prefetch(work: Callable[[Job], Result], jobs: Iterable[Job]) -> Generator[Result, None, None]:
    """`map`, in order, running a few jobs ahead of the consumer. `jobs` may be endless."""
    workers = min(usable_cores(), 8)
    pool = ThreadPoolExecutor(workers, _THREAD_NAME)
    pending: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(work, job))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def in_parts(work: Callable[[slice], None], rows: int, size: int) -> None:
    """Shares the rows among threads, unless this is a background thread, whose siblings keep the cores busy."""
    if rows <= size or usable_cores() == 1 or threading.current_thread().name.startswith(_THREAD_NAME):
        work(slice(None))
        return
    size = max(size, rows // (16 * usable_cores()))
    deque(prefetch(work, (slice(start, start + size) for start in range(0, rows, size))), maxlen=0)
