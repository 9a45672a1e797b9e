"""How far a run has come, by steps or by the clock."""

import time
from collections.abc import Callable

from iaf_jax.settings.schema import Train

TICKS = 1_000_000  # A whole run. Progress is an integer so that a decay falls on exactly the paper's step.


def first_steps(steps: int, share: float) -> int:
    """A share of a run's steps, which leaves at least one for the rest."""
    return min(round(share * steps), steps - 1)


class Progress:
    """Counts in ticks. The first limit to be reached ends the run.

    Compiling uses up the time budget but none of the schedule, which is spread over the time left after it.
    """

    def __init__(
        self,
        limits: Train,
        started: float,
        seconds: float = 0.0,
        share: float = 0.0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`started` is this process's start on `clock`. `seconds` and `share` are a checkpoint's."""
        self._limits, self._clock, self._zero = limits, clock, started - seconds
        # A run that ended by the clock and is given more time goes on from the share that it has now used.
        extended = share >= 1 and limits.minutes is not None
        self._share = min(1.0, seconds / (60 * (limits.minutes or 1))) if extended else share
        self._running_since: float | None = None

    @property
    def seconds(self) -> float:
        return self._clock() - self._zero

    @property
    def share(self) -> float:
        """Of the schedule, by the clock. It stands still while paused, so even a spent budget gets one step."""
        if self._limits.minutes is None:
            return 0.0
        if self._running_since is None:
            return self._share
        now, budget = self.seconds, 60 * self._limits.minutes
        if now >= budget:
            return 1.0
        return self._share + (1 - self._share) * (now - self._running_since) / (budget - self._running_since)

    def pause(self) -> None:
        self._share, self._running_since = self.share, None

    def resume(self) -> None:
        self.pause()
        self._running_since = self.seconds

    def ticks(self, steps_done: int, share: float | None = None) -> int:
        """`share` is the one that several processes agreed on, in place of this one's own."""
        by_steps = steps_done * TICKS // self._limits.steps if self._limits.steps else 0
        return min(TICKS, max(by_steps, int((self.share if share is None else share) * TICKS)))

    def boundary(self, share: float) -> int:
        """The ticks at a share of the run, on a whole step."""
        steps = self._limits.steps
        return first_steps(steps, share) * TICKS // steps if steps else round(share * TICKS)

    def within(self, span: tuple[int, int], steps_done: int, share: float) -> int:
        """The ticks that a stage would count as a run of its own, so that it learns the same either way."""
        start, end = span
        ticks = (int(share * TICKS) - start) * TICKS // (end - start)
        if steps := self._limits.steps:
            first, last = (-(-mark * steps // TICKS) for mark in span)
            ticks = max(ticks, (steps_done - first) * TICKS // (last - first))
        return min(TICKS, max(0, ticks))
