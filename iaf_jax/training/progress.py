"""How far a run has come, by steps or by the clock."""

import time
from collections.abc import Callable

from iaf_jax.settings.schema import Train
from iaf_jax.training.optimizer import TICKS


class Progress:
    """Counts in ticks. The first limit to be reached ends the run.

    Compiling uses up the time budget but none of the schedule, which is spread over the time left after it.
    """

    def __init__(
        self,
        limits: Train,
        started: float,
        earlier_seconds: float = 0.0,
        earlier_stepping: float = 0.0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`started` is this process's start on `clock`. The earlier times are those of a checkpoint."""
        self._limits, self._clock, self._zero = limits, clock, started - earlier_seconds
        self._earlier = (earlier_seconds, earlier_stepping)
        self._warm_at: float | None = None

    def start_stepping(self) -> None:
        """Marks the end of compilation."""
        self._warm_at = self._clock()

    def times(self) -> tuple[float, float]:
        """The seconds spent in all, and those of them spent stepping."""
        now = self._clock()
        return now - self._zero, self._earlier[1] + (0 if self._warm_at is None else now - self._warm_at)

    def ticks(self, steps_done: int) -> int:
        ticks = steps_done * TICKS // self._limits.steps if self._limits.steps else 0
        if self._limits.minutes is not None:
            # Until then the checkpoint's times hold, so even a budget that start-up has eaten gets one step.
            seconds, stepping = self._earlier if self._warm_at is None else self.times()
            left = 60 * self._limits.minutes - seconds
            ticks = max(ticks, int(TICKS * stepping / (stepping + left)) if left > 0 else TICKS)
        return min(ticks, TICKS)
