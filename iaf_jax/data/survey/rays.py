"""Following parallel laser pulses down through a site's bodies."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Float32, UInt8

from iaf_jax.host.compiling import kernel

_MOST_HITS = 8
_PULSES_PER_CELL = 4


class Hits(NamedTuple):
    """What lies in each pulse's way, from the top down. The last of them is where it ends."""

    number: UInt8[np.ndarray, " pulses"]
    z: Float32[np.ndarray, "pulses most"]
    code: UInt8[np.ndarray, "pulses most"]
    porous: UInt8[np.ndarray, "pulses most"]  # Whether it is a leaf or the like, which may stop the pulse by chance.


def trace(
    rng: np.random.Generator,
    targets: Float[np.ndarray, "pulses 3"],
    codes: UInt8[np.ndarray, " pulses"],
    slant: tuple[float, float],
    bodies: np.ndarray,
    footprint: float,
) -> Hits:
    """Each pulse aims at a target on the ground. For each metre above that, it is `slant` further east and north."""
    shape = (len(targets), _MOST_HITS)
    hits = Hits(np.ones(len(targets), np.uint8), np.zeros(shape, np.float32), *np.zeros((2, *shape), np.uint8))
    hits.z[:, 0], hits.code[:, 0] = targets[:, 2], codes
    east, north = (targets[:, axis] - slant[axis] * targets[:, 2] for axis in range(2))  # Where they pass z = 0.
    _trace(rng, east, north, slant, bodies, footprint, tuple(hits))
    return hits


@kernel
def _trace(
    rng: np.random.Generator, east: np.ndarray, north: np.ndarray, slant: Any, bodies: Any, footprint: float, hits: Any
) -> None:
    west, south, width, depth = east.min(), north.min(), np.ptp(east) + 1, np.ptp(north) + 1
    cell = np.sqrt(_PULSES_PER_CELL * width * depth / len(east))
    first, following = np.full((int(width / cell) + 1, int(depth / cell) + 1), -1), np.empty(len(east), np.int64)
    for pulse in range(len(east)):
        i, j = int((east[pulse] - west) / cell), int((north[pulse] - south) / cell)
        following[pulse], first[i, j] = first[i, j], pulse
    for body in bodies:
        cos, sin = np.cos(body.heading), np.sin(body.heading)
        drift = slant[0] * cos + slant[1] * sin, slant[1] * cos - slant[0] * sin
        middle = (body.top + body.ridge + body.bottom) / 2
        half = middle - body.bottom + abs(body.grade) * body.length + abs(body.lean) * body.width
        x, y = body.x - slant[0] * middle - west, body.y - slant[1] * middle - south
        reach_x = abs(cos) * body.length + abs(sin) * body.width + abs(slant[0]) * half
        reach_y = abs(sin) * body.length + abs(cos) * body.width + abs(slant[1]) * half
        for i in range(max(0, int((x - reach_x) / cell)), min(first.shape[0], int((x + reach_x) / cell + 1))):
            for j in range(max(0, int((y - reach_y) / cell)), min(first.shape[1], int((y + reach_y) / cell + 1))):
                pulse = first[i, j]
                while pulse >= 0:
                    dx, dy = east[pulse] - body.x, north[pulse] - body.y
                    start = dx * cos + dy * sin, dy * cos - dx * sin
                    low, high = _in_ellipsoid(body, start, drift) if body.round else _in_prism(body, start, drift)
                    if low < high:
                        _strike(rng, body, low, high, start, drift, footprint, hits, pulse)
                    pulse = following[pulse]


@kernel
def _in_prism(body: Any, start: Any, drift: Any) -> tuple[float, float]:
    """The heights between which a pulse is inside. At height z it is `start + z * drift` along and across."""
    rise = -body.grade * start[0] - body.lean * start[1], 1 - body.grade * drift[0] - body.lean * drift[1]
    span = _clipped((-np.inf, np.inf), body.bottom - rise[0], -rise[1])
    span = _clipped(span, rise[0] - body.top - body.ridge, rise[1])
    for sign in (-1.0, 1.0):
        for axis, half, slope in ((0, body.length, body.hip), (1, body.width, body.pitch)):
            outside, rate = sign * start[axis] - half, sign * drift[axis]
            span = _clipped(span, outside, rate)
            if body.ridge:
                span = _clipped(span, rise[0] - body.top + slope * outside, rise[1] + slope * rate)
    return span


@kernel
def _clipped(span: tuple[float, float], offset: float, rate: float) -> tuple[float, float]:
    """The part of a span of heights z in which `offset + rate * z` is negative."""
    if rate == 0:
        return span if offset <= 0 else (np.inf, -np.inf)
    return (span[0], min(span[1], -offset / rate)) if rate > 0 else (max(span[0], -offset / rate), span[1])


@kernel
def _in_ellipsoid(body: Any, start: Any, drift: Any) -> tuple[float, float]:
    middle, half = (body.top + body.bottom) / 2, (body.top - body.bottom) / 2
    x, y = (start[0] + drift[0] * middle) / body.length, (start[1] + drift[1] * middle) / body.width
    dx, dy = drift[0] / body.length, drift[1] / body.width
    square, linear = dx * dx + dy * dy + 1 / half**2, x * dx + y * dy
    root = np.sqrt(max(linear**2 - square * (x * x + y * y - 1), 0.0))
    return middle - (linear + root) / square, middle - (linear - root) / square


@kernel
def _strike(
    rng: np.random.Generator,
    body: Any,
    low: float,
    high: float,
    start: Any,
    drift: Any,
    footprint: float,
    hits: Any,
    pulse: int,
) -> None:
    if body.leaves:
        for _ in range(3):
            high -= rng.standard_exponential() / body.leaves
            if high < low or not _insert(hits, pulse, high, body.code, True, False):
                break
        return
    # A pulse that grazes an edge gives an echo and goes on.
    edge = min(body.length - abs(start[0] + drift[0] * high), body.width - abs(start[1] + drift[1] * high))
    grazes = high - low < 2.5 and edge < footprint * rng.random()
    _insert(hits, pulse, high, body.code, False, not grazes and rng.random() >= body.through)


@kernel
def _insert(hits: Any, pulse: int, z: float, code: float, porous: bool, ends: bool) -> bool:
    """Whether the pulse gets that far. With no room left, it loses its lowest hit."""
    counts, heights, codes, porosity = hits
    place = int(counts[pulse])
    if z <= heights[pulse, place - 1]:
        return False
    last = min(place, _MOST_HITS - 1)
    place = last
    while place and heights[pulse, place - 1] < z:
        heights[pulse, place], codes[pulse, place] = heights[pulse, place - 1], codes[pulse, place - 1]
        porosity[pulse, place] = porosity[pulse, place - 1]
        place -= 1
    heights[pulse, place], codes[pulse, place], porosity[pulse, place] = z, code, porous
    counts[pulse] = (place if ends else last) + 1
    return True
