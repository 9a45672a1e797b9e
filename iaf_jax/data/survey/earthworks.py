"""What reshapes the terrain: roads, embankments, cuttings, ditches and water, with the bridges that cross them."""

import numpy as np

from iaf_jax.data.survey.bodies import beside, changed, pieces, sides
from iaf_jax.data.survey.chance import log_uniform
from iaf_jax.data.survey.parcels import URBAN, Parcel
from iaf_jax.data.survey.site import Site
from iaf_jax.data.survey.terrain import Surface
from iaf_jax.io.conventions import Asprs

_STEP = 12.0  # The length of a route's straight pieces.


def build(site: Site, parcels: list[Parcel]) -> None:
    rng, terrain = site.rng, site.terrain
    _lay_out_parcels(site, parcels)
    for _ in range(rng.poisson(0.6)):  # Ditches and dykes.
        route, rise = site.route(_STEP, rng.uniform(0, 0.3)), log_uniform(rng, 0.4, 2.5) * rng.choice([-1, -1, 1])
        terrain.level(changed(route, top=route["top"] + rise, width=log_uniform(rng, 0.2, 2)), rng.uniform(0.5, 1.5))
    for _ in range(rng.poisson(0.7)):
        rise = rng.choice([0, 0, 1, -1]) * log_uniform(rng, 0.5, 9)
        _pave(site, site.route(_STEP, rng.uniform(0, 0.6)), rise, log_uniform(rng, 1.5, 10))
    if rng.random() < 0.08:
        route = site.route(_STEP, rng.uniform(0, 0.15))
        site.railways.append(_pave(site, route, rng.uniform(-4, 4), log_uniform(rng, 3, 25)))
    if rng.random() < 0.18:
        _add_crossing(site)
    if rng.random() < 0.07 + 0.3 * (terrain.surface == Surface.ROCK).any():
        _flood(site)


def _bank(rng: np.random.Generator) -> float:
    """Of earth, or a retaining wall."""
    return rng.uniform(0.4, 1.3) if rng.random() < 0.65 else rng.uniform(3, 12)


def _lay_out_parcels(site: Site, parcels: list[Parcel]) -> None:
    rng, terrain, levelled = site.rng, site.terrain, site.rng.random() ** 2
    for use, outline, street in parcels:
        if use not in URBAN:
            continue
        if (
            rng.random() < (0.8 if use in ("hall", "yard") else levelled)
            and np.ptp(terrain.height(sides(outline))) < 14
        ):
            pad = changed(outline, top=terrain.height(outline) + rng.normal(0, 0.5), grade=rng.normal(0, 0.01))
            terrain.level(pad, _bank(rng))
        streets = changed(sides(outline, street), width=0.7 * street)
        terrain.paint(terrain.surface, streets, Surface.PAVED)
        site.roads.append(streets)


def _pave(site: Site, route: np.ndarray, rise: np.ndarray | float, width: float) -> np.ndarray:
    road = changed(route, top=route["top"] + rise, width=width, length=route["length"] + 0.3)
    site.terrain.level(road, _bank(site.rng))
    site.terrain.paint(site.terrain.surface, changed(road, width=width + 0.5), Surface.PAVED)
    site.roads.append(road)
    return road


def _add_crossing(site: Site) -> None:
    """A road on a bridge, over a river, a canal or another road."""
    rng, terrain = site.rng, site.terrain
    x, y, heading = *rng.uniform(0.3 * terrain.side, 0.7 * terrain.side, 2), rng.uniform(0, np.pi)
    below = site.route(_STEP, rng.uniform(0, 0.4), (x, y, heading))
    above = site.route(_STEP, 0, (x, y, heading + np.pi / 2 + rng.normal(0, 0.25)))
    wet, gap, width, bank = rng.random() < 0.6, log_uniform(rng, 3, 45), log_uniform(rng, 1.5, 9), _bank(rng)
    clearance, raised = rng.uniform(2 if wet else 4.5, 9), rng.choice([0, rng.random(), 0.8 if wet else 1])
    middle = len(above) // 2
    base, away = above["top"][middle], np.hypot(above["x"] - x, above["y"] - y)
    span = gap + min(clearance / bank, 12) + 1
    nearness = (1 - (away - span - _STEP) / rng.uniform(50, 120)).clip(0, 1)
    top = above["top"] + nearness * (base + raised * clearance - above["top"])
    _pave(site, changed(above, top=top, grade=np.gradient(top) / _STEP), 0, width)
    bed = changed(below, width=gap, length=below["length"] + 1, top=below["top"] - (1 - raised) * clearance)
    if wet and np.ptp(below["top"]) < 8:
        bed = changed(bed, top=base - (1 - raised) * clearance, grade=0)
    terrain.level(bed, bank)
    terrain.paint(terrain.surface, bed, Surface.WATER if wet and not bed["grade"].any() else Surface.PAVED)
    deck = changed(above[[middle]], x=x, y=y, length=span, width=width, grade=0, top=base + raised * clearance)
    site.add(deck, bottom=deck["top"] - rng.uniform(0.3, 1.5), code=Asprs.BRIDGE)
    rails = beside(deck, 0, np.array([-width, width]), length=span, width=0.1, bottom=deck["top"], top=deck["top"] + 1)
    site.add(pieces(rails, 10), through=rng.random(), code=Asprs.BRIDGE)


def _flood(site: Site) -> None:
    terrain = site.terrain
    terrain.heights -= site.rng.uniform(1, 6) * (terrain.field(site.rng, 80, 300) - 0.3).clip(0)
    level = np.quantile(terrain.heights[::4, ::4], site.rng.uniform(0.05, 0.55))
    terrain.surface[terrain.heights < level] = Surface.WATER
    waves = log_uniform(site.rng, 0.002, 0.15) * terrain.field(site.rng, 3, 15)
    np.maximum(terrain.heights, level + waves, out=terrain.heights)
