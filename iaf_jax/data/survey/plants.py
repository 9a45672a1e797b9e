"""Grass, crops, hedges, shrubs and trees, from street trees to closed forest."""

from typing import Any

import numpy as np

from iaf_jax.data.survey.bodies import beside, bodies, changed, divided, pieces, scattered, sides
from iaf_jax.data.survey.chance import log_uniform, some
from iaf_jax.data.survey.parcels import URBAN, Parcel
from iaf_jax.data.survey.site import Site
from iaf_jax.data.survey.terrain import Surface
from iaf_jax.io.conventions import Asprs

_PLANT = Asprs.HIGH_VEGETATION  # The sensor sorts their echoes by height.
_CLUMPS = 5  # In a crown, besides its core.
_MOST_PLANTS = 6000  # Of one kind in one parcel.


def grow(site: Site, parcels: list[Parcel]) -> None:
    grower = _Grower(site)
    for use, outline, _ in parcels:
        if use == "wood":
            grower.wood(outline)
        elif use == "orchard":
            grower.orchard(outline)
        elif use == "field":
            grower.field(outline)
        elif use != "yard":
            grower.scatter(outline, tended=use in URBAN)
    for lots in site.gardens:
        grower.hedges(some(site.rng, sides(lots), grower.lushness * site.rng.uniform(0, 0.4)))
    for road in site.roads:
        grower.avenue(road)
    grower.finish()


class _Grower:
    """Plans all the trees of a site, with `top` as their height and `width` as their radius, and then grows them."""

    def __init__(self, site: Site) -> None:
        self._site, self._rng, rng = site, site.rng, site.rng
        self.lushness = log_uniform(rng, 0.3, 2.2)
        self._leaves = log_uniform(rng, 0.12, 1.6)  # From bare branches to full leaf.
        self._patches = site.terrain.field(rng, 15, 120)
        self._plans = [bodies(0)]

    def scatter(self, outline: np.ndarray, tended: bool) -> None:
        """The trees and shrubs of gardens, parks and wild land."""
        rng, terrain = self._rng, self._site.terrain
        bare = rng.uniform(-2.5, 0) if tended else rng.uniform(-2, 1)
        trees = self._places(outline, self.lushness * log_uniform(rng, 0.002, 0.015), bare)
        self._plan(trees, rng.uniform(3, rng.uniform(9, 26), len(trees)), rng.uniform(0.2, 0.5, len(trees)))
        self._shrubs(self._places(outline, self.lushness * log_uniform(rng, 0.002, 0.03 if tended else 0.12), bare))
        terrain.paint(self._site.sward, outline, log_uniform(rng, 0.02, 0.2 if tended else 0.9))

    def wood(self, outline: np.ndarray) -> None:
        rng = self._rng
        height, slender, bare = log_uniform(rng, 6, 38), rng.uniform(0.12, 0.33), rng.uniform(-3, -0.3)
        for layer, cover in ((1, log_uniform(rng, 0.4, 3)), (0.45, log_uniform(rng, 0.03, 1.5))):
            trees = self._places(outline, cover / (np.pi * max(layer * height * slender, 1.3) ** 2), bare)
            heights = layer * height * rng.lognormal(0, rng.uniform(0.08, 0.3), len(trees))
            self._plan(trees, heights, slender * rng.uniform(0.8, 1.25, len(trees)))
        self._shrubs(self._places(outline, log_uniform(rng, 0.002, 0.12), bare))
        self._site.terrain.paint(self._site.sward, outline, log_uniform(rng, 0.05, 1.5))

    def orchard(self, outline: np.ndarray) -> None:
        """Or a vineyard."""
        rng, gap = self._rng, self._rng.uniform(3.5, 9)
        if rng.random() < 0.35:
            self.hedges(divided(outline[0], np.inf, gap / 1.7), (0.25, 1.3), (0.4, 2))
        else:
            trees = some(rng, divided(outline[0], gap, gap * rng.uniform(1, 1.5)), 0.93)[:_MOST_PLANTS]
            self._plan(trees, gap * rng.uniform(0.5, 1) * rng.uniform(0.8, 1.2, len(trees)), 0.45)

    def field(self, outline: np.ndarray) -> None:
        rng = self._rng
        self._site.terrain.paint(self._site.sward, outline, log_uniform(rng, 0.02, 2.2))
        rows = some(rng, pieces(some(rng, sides(outline), 0.4 * self.lushness), rng.uniform(1.5, 4)), 0.85)
        self._shrubs(rows)
        trees = some(rng, rows, rng.uniform(0, 0.4))
        self._plan(trees, rng.uniform(5, 20, len(trees)), 0.35)

    def hedges(self, lines: np.ndarray, least: Any = (0.3, 0.8), most: Any = (1.1, 3.5)) -> None:
        """Clipped ones, within these limits of half width and height."""
        site, (width, height) = self._site, self._rng.uniform(least, most, (len(lines), 2)).T
        hedges = pieces(changed(lines, width=width, top=height, leaves=log_uniform(self._rng, 1, 6, len(lines))), 4)
        hedges = site.draped(hedges[site.terrain.is_free(hedges)])
        site.stand(hedges, hedges["top"] * self._rng.uniform(0.9, 1.05, len(hedges)), 0, code=_PLANT)

    def avenue(self, road: np.ndarray) -> None:
        rng = self._rng
        if rng.random() < 0.35 * self.lushness + 0.1:
            places, height = some(rng, pieces(road, rng.uniform(6, 14)), 0.8), log_uniform(rng, 5, 22)
            trees = beside(places, 0, rng.choice([-1, 1], len(places)) * (places["width"] + 1.2))
            self._plan(trees, height * rng.uniform(0.8, 1.2, len(trees)), rng.uniform(0.25, 0.45))

    def finish(self) -> None:
        site, rng, terrain = self._site, self._rng, self._site.terrain
        site.sward *= (terrain.surface == Surface.SOIL) * (1 + rng.uniform(0, 0.6) * terrain.field(rng, 3, 25)).clip(0)
        trees = np.concatenate(self._plans)
        trees = trees[terrain.is_free(trees)]
        count, ground, radius = len(trees), terrain.height(trees), trees["width"]
        conifer = rng.random(count) < rng.choice([0, 0.15, 0.5, 1], p=[0.35, 0.35, 0.15, 0.15])
        depth = trees["top"] * (rng.uniform(0.4, 0.8) + rng.uniform(-0.15, 0.2, count))
        leaves = np.where(conifer, max(self._leaves, 0.7), self._leaves) * rng.lognormal(0, 0.4, count)
        top = ground + trees["top"]
        crowns = changed(trees, round=1, top=top, bottom=top - depth, leaves=leaves, code=_PLANT)
        girth = 0.05 + 0.012 * trees["top"]
        site.add(trees, length=girth, width=girth, bottom=ground - 1, top=top - depth / 2, through=0.3, code=_PLANT)
        core = radius * np.where(conifer, 0.2, 0.8)
        site.add(crowns, length=core, width=core, leaves=0.6 * leaves)
        for number in range(_CLUMPS):
            out, up, size = rng.uniform([0.35, 0.25, 0.3], [0.8, 0.85, 0.6], (count, 3)).T
            tier = (number + 0.5) / _CLUMPS
            out, up = np.where(conifer, 0.1 * out, out * np.sqrt(1.15 - up**2)), np.where(conifer, 0.9 * tier, up)
            size, half = np.where(conifer, 1 - 0.85 * tier, size), depth * np.where(conifer, 0.15, 0.45 * size)
            middle = top - depth * (1 - up)
            places = beside(changed(trees, heading=rng.uniform(0, 2 * np.pi, count)), out * radius, 0)
            sizes = {"length": size * radius, "width": size * radius, "top": middle + half, "bottom": middle - half}
            site.add(crowns, x=places["x"], y=places["y"], **sizes)

    def _places(self, outline: np.ndarray, per_m2: float, bare: float) -> np.ndarray:
        """Those on the site, and outside the clearings."""
        terrain, margin = self._site.terrain, 10
        places = scattered(self._rng, outline, per_m2)[0]
        near = np.maximum(*(abs(places[axis] - terrain.side / 2) for axis in "xy")) < terrain.side / 2 + margin
        return places[near & (terrain.read(self._patches, places) > bare)][:_MOST_PLANTS]

    def _plan(self, places: np.ndarray, height: Any, slenderness: Any) -> None:
        self._plans.append(changed(places, top=height, width=np.clip(height * slenderness, 0.8, 11)))

    def _shrubs(self, places: np.ndarray) -> None:
        rng, places = self._rng, places[self._site.terrain.is_free(places)]
        height = log_uniform(rng, 0.6, rng.uniform(1.5, 5), len(places))
        length, width = np.sqrt(height) * rng.uniform(0.5, 1.4, (2, len(places)))
        leaves = (0.6 + 2 * self._leaves) * rng.lognormal(0, 0.5, len(places))
        self._site.stand(places, height, -0.4 * height, length=length, width=width, round=1, leaves=leaves, code=_PLANT)
