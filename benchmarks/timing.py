"""Best-of-n timing. The peers' environment imports this too, so it needs only the standard library."""

import time
from collections.abc import Callable


def best_seconds(work: Callable[[], object], repeats: int = 3, warm_up: bool = True) -> float:
    if warm_up:
        work()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
