"""Best-of-n timing. The peers' environment imports this too, so it needs only the standard library."""

import time
from collections.abc import Callable

_ENOUGH_SECONDS = 2


def best_seconds(work: Callable[[], object], repeats: int = 5, warm_up: bool = True) -> float:
    """Slow work is repeated less, as its noise averages out within one run."""
    if warm_up:
        work()
    times: list[float] = []
    while len(times) < repeats and sum(times) < _ENOUGH_SECONDS:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
