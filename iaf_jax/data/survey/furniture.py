"""What stands about on a site and is neither building nor plant: vehicles, walls, poles, pylons and wires."""

import numpy as np

from iaf_jax.data.survey.bodies import along_path, beside, bodies, changed, divided, pieces, scattered, sides
from iaf_jax.data.survey.chance import log_uniform, some
from iaf_jax.data.survey.parcels import URBAN, Parcel
from iaf_jax.data.survey.site import Site
from iaf_jax.data.survey.terrain import Surface
from iaf_jax.io.conventions import Asprs

_OTHER = Asprs.UNCLASSIFIED


def place(site: Site, parcels: list[Parcel]) -> None:
    rng, roads = site.rng, np.concatenate([bodies(0), *site.roads])
    kerbs = some(rng, pieces(roads, 5.5), rng.uniform(0, 0.7))
    _add_cars(site, beside(kerbs, 0, rng.uniform(-1, 1, len(kerbs)) * kerbs["width"]))
    posts = some(rng, pieces(roads, 20), rng.random())
    _add_poles(site, beside(posts, 0, posts["width"] + 0.5), rng.uniform(3, 10))
    for use, outline, _ in parcels:
        if use == "yard":
            _fill_yard(site, outline)
        if use == "field" and rng.random() < 0.04:
            _add_solar_panels(site, outline)
        if use in URBAN:
            _add_clutter(site, outline)
    for lots in site.gardens:
        _add_fences(site, some(rng, sides(lots), rng.uniform(0, 0.5)))
    for railway in site.railways:
        _add_trains(site, railway)
    for _ in range(rng.poisson(0.3)):
        _add_power_line(site)


def _in_the_open(site: Site, places: np.ndarray) -> np.ndarray:
    return places[site.terrain.read(site.terrain.surface, places) <= Surface.PAVED]


def _add_cars(site: Site, places: np.ndarray) -> None:
    rng, places = site.rng, _in_the_open(site, places)
    length, width, height = rng.uniform([1.8, 0.8, 0.75], [2.5, 0.95, 1.05], (len(places), 3)).T
    size = np.where(rng.random(len(places)) < 0.1, rng.uniform(1.2, 2.6, len(places)), 1)  # Vans and lorries.
    cars = site.draped(changed(places, length=length * size, width=width * size**0.3, code=_OTHER))
    site.stand(cars, height * size**1.2, 0.25, ridge=0.55, pitch=2.5, hip=0.5 * size**3)


def _add_poles(site: Site, places: np.ndarray, height: float) -> None:
    places = changed(_in_the_open(site, places), code=_OTHER, through=0.7)
    site.stand(places, height, length=0.12, width=0.12)
    site.stand(places, height, height - 0.2, length=0.18, width=site.rng.uniform(0.3, 1.2))


def _fill_yard(site: Site, outline: np.ndarray) -> None:
    """A car park, or a depot."""
    rng = site.rng
    site.terrain.paint(site.terrain.surface, outline, Surface.PAVED)
    if rng.random() < 0.7:
        _add_cars(site, some(rng, divided(outline[0], rng.uniform(5.5, 9), 2.6), rng.uniform(0.1, 0.8)))
        return
    stacks = some(rng, divided(outline[0], rng.uniform(8, 20), rng.uniform(3, 6)), rng.uniform(0.05, 0.4))
    site.stand(stacks, rng.uniform(1, 3.2, len(stacks)), length=0.7 * stacks["length"], width=1.2, code=_OTHER)


def _add_solar_panels(site: Site, outline: np.ndarray) -> None:
    rng, width = site.rng, site.rng.uniform(1, 2.5)
    tables = divided(outline[0], 12, width * rng.uniform(3, 5))
    tables, height = site.draped(_in_the_open(site, tables)), 0.8 + 0.5 * width
    site.stand(tables, height, height - 0.1, width=width, lean=rng.uniform(0.25, 0.55), code=_OTHER)


def _add_clutter(site: Site, outline: np.ndarray) -> None:
    """Bins, benches, people and the like."""
    places = _in_the_open(site, scattered(site.rng, outline, log_uniform(site.rng, 0.0003, 0.008))[0])
    length, width, height = log_uniform(site.rng, [0.2, 0.2, 0.5], [1.2, 0.7, 1.9], (len(places), 3)).T
    site.stand(places, height, length=length, width=width, code=_OTHER)


def _add_fences(site: Site, lines: np.ndarray) -> None:
    rng = site.rng
    width, height = rng.uniform([0.03, 0.7], [0.2, 2.2], (len(lines), 2)).T
    fences = _in_the_open(site, pieces(changed(lines, width=width, top=height, through=0.8 * (width < 0.1)), 5))
    site.stand(site.draped(fences), fences["top"], code=_OTHER)


def _add_trains(site: Site, railway: np.ndarray) -> None:
    """Trains on some tracks, and a platform's roof over others."""
    rng, width = site.rng, railway["width"][0]
    for across in np.arange(2 - width, width - 1.9, 4.5):
        first, kind = rng.integers(len(railway)), rng.random()
        run = railway[first : first + rng.integers(3, 15)]
        track = beside(run, 0, across, length=run["length"], grade=run["grade"])
        if kind < 0.4:
            site.stand(track, rng.uniform(2.5, 3.7), 0.5, width=1.45, pitch=0.6, ridge=0.4, code=_OTHER)
        elif kind < 0.6:
            site.stand(track, 4.6, 4.3, width=rng.uniform(2, 5), pitch=0.15, ridge=0.5, code=Asprs.BUILDING)


def _add_power_line(site: Site) -> None:
    """Sagging wires, between poles or lattice pylons."""
    rng, large = site.rng, site.rng.random() < 0.4
    least, most = ([120, 20, 3], [300, 45, 9]) if large else ([25, 6, 0.3], [60, 12, 1.2])
    span, height, arm = rng.uniform(least, most)
    supports = site.route(span, 0.1)
    supports = beside(supports, rng.uniform(-0.5, 0.5) * span, 0)
    if large:
        site.stand(
            supports, 0, length=3, width=3, pitch=height / 2.5, hip=height / 2.5, ridge=height, leaves=0.15, code=_OTHER
        )
        site.stand(supports, height, height - 1.5, length=0.6, width=arm, leaves=0.6, code=_OTHER)
    else:
        _add_poles(site, supports, height)
    steps, sag = np.arange(0, len(supports) - 1, 6 / span), rng.uniform(0.01, 0.03) * span
    for drop in np.arange(rng.integers(1, 4)) * 0.12 * height:
        for across in np.linspace(-arm, arm, rng.integers(2, 4)):
            ends = beside(supports, 0, across)
            tops = site.terrain.height(supports) + height - drop
            x, y, z = (np.interp(steps, np.arange(len(ends)), values) for values in (ends["x"], ends["y"], tops))
            wire = along_path(np.c_[x, y, z - 4 * sag * (steps % 1) * (1 - steps % 1)], width=rng.uniform(0.03, 0.12))
            site.add(wire, bottom=wire["top"] - 0.03, through=0.97, code=Asprs.WIRE)
