"""The one kind of record that describes everything on a site: a roof, a car, a span of wire, a clump of leaves."""

from typing import Any

import numpy as np
from jaxtyping import Float

_SHEER = 50.0
_DEFAULTS = {
    "x": 0.0,
    "y": 0.0,
    "heading": 0.0,
    "length": 1.0,  # From the middle to an end ...
    "width": 1.0,  # ... and to a side.
    "bottom": 0.0,
    "top": 0.0,  # Of the walls.
    "grade": 0.0,  # The whole body rises by this much for each metre along it ...
    "lean": 0.0,  # ... and by this much across it.
    "pitch": _SHEER,  # The roof's slope up from the sides ...
    "hip": _SHEER,  # ... and from the ends, ...
    "ridge": 0.0,  # ... until it is this far above the walls.
    "round": 0.0,  # If set, it is instead the ellipsoid that fits between `bottom` and `top`.
    "leaves": 0.0,  # Echoes in each metre of a pulse's way through it. 0 is a solid.
    "through": 0.0,  # The chance that some of a pulse goes on past a solid, as with glass or wire.
    "code": 0.0,
}
BODY = np.dtype([(name, "f8") for name in _DEFAULTS])
_BLANK = np.array(tuple(_DEFAULTS.values()), BODY)


def bodies(count: int, **values: Any) -> np.ndarray:
    return changed(np.full(count, _BLANK), **values)


def changed(originals: np.ndarray, **values: Any) -> np.ndarray:
    result = originals.copy()
    for name, value in values.items():
        result[name] = value
    return result


def beside(parents: np.ndarray, along: Any, across: Any, **values: Any) -> np.ndarray:
    """Plain bodies with the parents' headings, this far from their middles. One parent may serve many."""
    cos, sin = np.cos(parents["heading"]), np.sin(parents["heading"])
    x, y = np.atleast_1d(parents["x"] + along * cos - across * sin, parents["y"] + along * sin + across * cos)
    return bodies(len(x), **{"x": x, "y": y, "heading": parents["heading"]} | values)


def scattered(rng: np.random.Generator, areas: np.ndarray, per_m2: Any) -> tuple[np.ndarray, np.ndarray]:
    """Random places in these bodies' outlines, and the one that each is in."""
    owners = np.repeat(areas, rng.poisson(4 * areas["length"] * areas["width"] * per_m2))
    along, across = rng.uniform(-1, 1, (2, len(owners)))
    return beside(owners, along * owners["length"], across * owners["width"]), owners


def divided(area: np.ndarray, length: float, width: float) -> np.ndarray:
    """One outline, cut into equal ones of about this whole length and width."""
    columns, rows = (max(1, round(2 * area[key] / size)) for key, size in (("length", length), ("width", width)))
    along, across = (2 * np.indices((columns, rows)).reshape(2, -1) + 1) / [[columns], [rows]] - 1
    sizes = {"length": area["length"] / columns, "width": area["width"] / rows}
    return beside(area, along * area["length"], across * area["width"], **sizes)


def sides(areas: np.ndarray, outwards: Any = 0.0) -> np.ndarray:
    """The four edges of each outline, with the inside on their left."""
    edges = []
    for turn in range(4):
        length, width = (areas[key] + outwards for key in (("length", "width"), ("width", "length"))[turn % 2])
        turned = changed(areas, heading=areas["heading"] + turn * np.pi / 2)
        edges.append(
            beside(turned, 0, -width, length=np.maximum(length, 0.1), bottom=areas["bottom"], top=areas["top"])
        )
    return np.concatenate(edges)


def pieces(lines: np.ndarray, length: Any) -> np.ndarray:
    """Each body, cut crosswise into equal ones of about this whole length."""
    counts = np.maximum(1, np.rint(2 * lines["length"] / length)).astype(int)
    owners, parts = np.repeat(lines, counts), np.repeat(counts, counts)
    number = np.arange(len(owners)) - np.repeat(np.cumsum(counts) - counts, counts)
    along = ((2 * number + 1) / parts - 1) * owners["length"]
    places, rise = beside(owners, along, 0), along * owners["grade"]
    heights = {"bottom": owners["bottom"] + rise, "top": owners["top"] + rise}
    return changed(owners, x=places["x"], y=places["y"], length=owners["length"] / parts, **heights)


def along_path(xyz: Float[np.ndarray, "n 3"], **values: Any) -> np.ndarray:
    """A body from each point to the next, with its top on the line between them."""
    (x, y, z), (east, north, rise) = (xyz[1:] + xyz[:-1]).T / 2, np.diff(xyz, axis=0).T
    run = np.hypot(east, north)
    course = {"heading": np.arctan2(north, east), "length": run / 2, "grade": rise / run}
    return bodies(len(x), x=x, y=y, top=z, bottom=z, **course | values)
