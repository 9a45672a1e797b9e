"""Benchmark cases, and the Markdown table that they fill."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from benchmarks.measure import YARDSTICK_FLOPS, Cost

_NOISE_MEGABYTES = 2


class Result(NamedTuple):
    cost: Cost
    peers: Mapping[str, float] = {}  # Their seconds.
    flops: float = 0  # In matrix products that cannot be avoided.
    remark: str = ""


class Case(NamedTuple):
    work: str
    given: str
    measure: Callable[[], Result]
    tenfold: str = ""  # The `given` of the same work on a tenth of the points.


class Table:
    HEAD = "| Work | Input | Time | MB | × floor | Tenfold time, MB | Peer's time ÷ ours |\n" + "|---" * 7 + "|"

    def __init__(self, yardstick: float) -> None:
        self._yardstick, self._costs = yardstick, dict[tuple[str, str], Cost]()

    def row(self, case: Case, result: Result) -> str:
        seconds, megabytes = self._costs[case.work, case.given] = result.cost
        floor, growth = result.flops / YARDSTICK_FLOPS * self._yardstick, ""
        if smaller := self._costs.get((case.work, case.tenfold)):
            measurable = smaller.megabytes > _NOISE_MEGABYTES
            growth = f"{seconds / smaller.seconds:.1f}" + measurable * f", {megabytes / max(smaller.megabytes, 1):.1f}"
        beside = [f"{name} {_figure(theirs / seconds)}" for name, theirs in result.peers.items()]
        cells = [
            case.work,
            case.given,
            duration(seconds),
            f"{megabytes:.0f}",
            _figure(seconds / floor) if floor else "",
        ]
        return f"| {' | '.join([*cells, growth, '; '.join(filter(None, [*beside, result.remark]))])} |"


def duration(seconds: float) -> str:
    return f"{_figure(1000 * seconds)} ms" if seconds < 1 else f"{_figure(seconds)} s"


def _figure(value: float) -> str:
    return f"{value:.{0 if value >= 20 else 1 if value >= 2 else 2}f}"
