"""Dividing a site into parcels with streets between them, and choosing what each is used for."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

import numpy as np

from iaf_jax.data.survey.bodies import beside, bodies, changed
from iaf_jax.data.survey.chance import log_uniform

Use = Literal["houses", "block", "flats", "hall", "yard", "park", "field", "orchard", "wood", "wild"]
URBAN = ("houses", "block", "flats", "hall", "yard")

# For each kind of landscape: how common it is, the range of its parcels' sizes, and the weight of each use.
_LANDSCAPES = {
    "suburb": (0.24, (45, 130), (10, 0.5, 1, 0.7, 0.7, 1.5, 0.5, 0.3, 1, 0.5)),
    "city": (0.18, (35, 120), (1, 10, 2.5, 1.5, 1, 1.5, 0, 0, 0.2, 0.2)),
    "industry": (0.11, (70, 330), (0.3, 0.5, 2.5, 8, 3, 1.5, 0.5, 0, 0.5, 1)),
    "village": (0.2, (40, 160), (3, 0.4, 0, 0.7, 0.3, 1.5, 4, 1, 2, 2)),
    "forest": (0.17, (100, 400), (0.2, 0, 0, 0, 0, 0.3, 0.5, 0, 10, 1.5)),
    "open": (0.1, (100, 400), (0.3, 0, 0, 0.1, 0, 0.3, 4, 0.5, 1, 8)),
}


class Parcel(NamedTuple):
    use: Use
    outline: np.ndarray  # One body, in an array.
    street: float  # Half the width of the streets around it.


def draw_parcels(rng: np.random.Generator, side: float) -> list[Parcel]:
    kinds = list(_LANDSCAPES.values())
    _, sizes, weights = kinds[rng.choice(len(kinds), p=[kind[0] for kind in kinds])]
    chances, street = rng.dirichlet(np.add(weights, 0.02)), log_uniform(rng, 2, 9)
    x, y = side / 2 + rng.uniform(-100, 100, 2)
    whole = bodies(1, x=x, y=y, heading=rng.uniform(0, np.pi), length=0.71 * side + 145, width=0.71 * side + 145)
    parcels = []
    for outline in _split(rng, whole, log_uniform(rng, *sizes), side):
        use = get_args(Use)[rng.choice(len(chances), p=chances)]
        gap = min(street * rng.uniform(0.7, 1.4) if use in URBAN else 0.0, 0.4 * outline["width"][0])
        parcels.append(Parcel(use, changed(outline, length=outline["length"] - gap, width=outline["width"] - gap), gap))
    return parcels


def _split(rng: np.random.Generator, area: np.ndarray, longest: float, side: float) -> Iterator[np.ndarray]:
    """Halves an outline again and again, and leaves out the parts that miss the site."""
    x, y, heading, length, width = area[["x", "y", "heading", "length", "width"]][0].item()
    if width > length:
        area, length, width = changed(area, heading=heading + np.pi / 2, length=width, width=length), width, length
    if max(abs(x - side / 2), abs(y - side / 2)) > side / 2 + np.hypot(length, width):
        return
    if 2 * length < longest * rng.uniform(1, 1.7):
        yield changed(area, heading=area["heading"] + rng.normal(0, 0.03))
        return
    share = rng.uniform(0.35, 0.65)
    for middle, part in ((share - 1, share), (share, 1 - share)):
        yield from _split(rng, beside(area, middle * length, 0, length=part * length, width=width), longest, side)
