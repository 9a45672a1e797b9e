"""Airborne lidar and photogrammetry: where the pulses go, which echoes are kept, and what goes wrong."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from jaxtyping import Float
from scipy import ndimage

from iaf_jax.data.scene import RawScene
from iaf_jax.data.survey.bodies import changed
from iaf_jax.data.survey.chance import log_uniform
from iaf_jax.data.survey.rays import trace
from iaf_jax.data.survey.site import Site
from iaf_jax.data.survey.terrain import Surface
from iaf_jax.host.compiling import kernel
from iaf_jax.io.conventions import VEGETATION, VEGETATION_BORDERS, Asprs

Echoes = Literal["all", "first and last", "last", "first", "photogrammetry"]

_ECHOES: dict[Echoes, float] = {
    "all": 0.66,
    "first and last": 0.13,
    "last": 0.09,
    "first": 0.05,
    "photogrammetry": 0.07,
}
_DENSITIES = {(0.1, 0.5): 0.14, (0.5, 2.5): 0.27, (2.5, 15): 0.42, (15, 100): 0.17}  # Pulses per m², and how often.
_PULSES = 70_000  # In a survey, roughly.
_SURROUNDINGS = 0.2  # Pulses per m² around a dense survey, which give its points their wider context.
_TURF = 0.2  # Producers count plants below this height as ground.


@dataclass(frozen=True)
class Sensor:
    density: float
    side: float  # Of the square that it covers at that density.
    site_side: float
    echoes: Echoes
    penetration: float  # The chance that a pulse goes on after a leaf.
    dead_zone: float  # Echoes closer together than this are one.
    noise: float
    sward: tuple[float, float]  # The chance that grass or a crop gives an echo, and how deep in it that tends to be.

    @staticmethod
    def draw(rng: np.random.Generator) -> "Sensor":
        echoes = list(_ECHOES)[rng.choice(len(_ECHOES), p=list(_ECHOES.values()))]
        span = list(_DENSITIES)[rng.choice(len(_DENSITIES), p=list(_DENSITIES.values()))]
        density = log_uniform(rng, *((1.5, 50) if echoes == "photogrammetry" else span))
        side = float(np.clip(np.sqrt(_PULSES / density), 45, 360))
        site_side = max(side, rng.uniform(150, 260)) if rng.random() < 0.5 else side
        noise = log_uniform(rng, 0.01, 0.05 if density > 2.5 and rng.random() < 0.8 else 0.11)
        foliage, sward = (
            (rng.uniform(0.35, 0.85), log_uniform(rng, 0.4, 3)),
            (rng.uniform(0.1, 1), rng.uniform(0.15, 1)),
        )
        return Sensor(density, side, site_side, echoes, *foliage, noise, sward)

    def scan(self, site: Site) -> RawScene:
        rng, bodies, middle = site.rng, np.concatenate(site.parts), self.site_side / 2
        if self.echoes == "photogrammetry":
            strips = [self._match_images(site, changed(bodies, leaves=3 + 12 * bodies["leaves"], through=0), bodies)]
        else:
            count, slant = rng.choice([1, 2, 3], p=[0.45, 0.4, 0.15]), rng.uniform(0.05, 0.55)
            strips = [self._fly(site, bodies, self._aim(rng, self.density / count, n > 0), slant) for n in range(count)]
        if self.site_side > self.side:
            around = rng.uniform(0, self.site_side, (int(_SURROUNDINGS * self.site_side**2), 2))
            if len(around := around[np.abs(around - middle).max(axis=1) > self.side / 2]):
                strips.append(self._fly(site, bodies, around, 0.1))
        xyz, codes, returns = map(np.concatenate, zip(*strips, strict=True))
        scan = RawScene(xyz, {"returns": returns} if self.echoes in ("all", "first and last") else {}, codes)
        return _warped(_with_outliers(_with_gaps(_sorted_by_height(scan, site), site), site), site)

    def _aim(self, rng: np.random.Generator, density: float, partial: bool) -> Float[np.ndarray, "pulses 2"]:
        """A strip's targets, on scan lines or at random. A `partial` one may end within the survey."""
        stretch, jitter = 1 + rng.random() ** 3, rng.choice([0.05, 0.2, 1])
        steps = np.array([stretch, 1 / stretch]) / np.sqrt(density)
        lines, spots = (np.arange(-0.71 * self.side, 0.71 * self.side, step) for step in steps)
        across = spots + rng.random((len(lines), 1)) * steps[1]
        along = (
            lines[:, None] + rng.choice([0, 1]) * steps[0] * spots / self.side * (-1) ** np.arange(len(lines))[:, None]
        )
        turned = (along + 1j * across).ravel() * np.exp(1j * rng.uniform(0, np.pi))
        inside = np.maximum(abs(turned.real), abs(turned.imag)) < self.side / 2
        if partial and rng.random() < 0.5:
            inside &= across.ravel() > rng.uniform(-0.4, 0.2) * self.side
        xy = turned[inside].view(float).reshape(-1, 2)
        return xy + self.site_side / 2 + jitter / np.sqrt(density) * rng.uniform(-1, 1, xy.shape)

    def _fly(self, site: Site, bodies: np.ndarray, xy: Float[np.ndarray, "pulses 2"], most_slant: float) -> tuple:
        """One strip's positions, codes and returns. Strips do not fit each other exactly."""
        rng, slant = site.rng, most_slant * site.rng.uniform(-0.75, 0.75, 2)
        targets, codes, sward = _targets(site, xy)
        hits = trace(rng, targets, codes, (slant[0], slant[1]), bodies, rng.uniform(0, 0.25))
        chances = self.penetration, *self.sward, rng.random() ** 3
        most = 7 if self.echoes != "all" else rng.integers(3, 8)
        pulses, z, codes, returns = _echoes(rng, tuple(hits), sward, chances, self.dead_zone, most)
        first, last = returns[:, 0] == 1, returns[:, 0] == returns[:, 1]
        kept = {"all": slice(None), "last": last, "first and last": first | last}.get(self.echoes, first)
        if self.echoes == "first and last":
            returns = np.minimum(returns, 2)
        targets = targets[pulses[kept]]
        xyz = targets + (z[kept] - targets[:, 2])[:, None] * [*slant, 1]
        xyz += self.noise * (rng.standard_normal(xyz.shape, np.float32) + rng.normal(0, [2, 2, 0.7]))
        return xyz, codes[kept], returns[kept]

    def _match_images(self, site: Site, opaque: np.ndarray, bodies: np.ndarray) -> tuple:
        """A surface with nothing under the canopy, whose edges are rounded off."""
        rng, cells = site.rng, int(self.side * np.sqrt(self.density))
        xy = (np.indices((cells, cells)).reshape(2, -1).T / cells - 0.5) * self.side + self.site_side / 2
        targets, codes, sward = _targets(
            site, xy + rng.choice([0, 0.4]) * self.side / cells * rng.uniform(-1, 1, xy.shape)
        )
        hits = trace(
            rng,
            targets,
            codes,
            (0.0, 0.0),
            np.where(bodies["leaves"] > 0, opaque, bodies)[bodies["through"] < 0.7],
            0.0,
        )
        grown = (hits.number == 1) & (hits.code[:, 0] == Asprs.GROUND)
        z = hits.z[:, 0] + 0.8 * sward * grown + 3 * self.noise * rng.standard_normal(len(xy))
        targets[:, 2] = ndimage.gaussian_filter(z.reshape(cells, cells), rng.uniform(0.3, 1)).ravel()
        codes = np.where(grown & (0.8 * sward > _TURF), Asprs.HIGH_VEGETATION, hits.code[:, 0]).astype(np.int32)
        return targets, codes, np.ones((len(xy), 2), np.uint8)


def _targets(site: Site, xy: Float[np.ndarray, "n 2"]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The points on the terrain, their codes, and the height of the grass or crop there."""
    terrain, places = site.terrain, {"x": xy[:, 0], "y": xy[:, 1]}
    codes = np.where(terrain.read(terrain.surface, places) == Surface.WATER, Asprs.WATER, Asprs.GROUND)
    return np.c_[xy, terrain.height(places)], codes.astype(np.uint8), terrain.read(site.sward, places)


@kernel
def _echoes(rng: np.random.Generator, hits: Any, sward: np.ndarray, chances: Any, dead_zone: float, most: int) -> Any:
    """The pulse, height, code and returns of each echo."""
    counts, heights, codes, porous = hits
    penetration, sward_cover, sward_depth, water_echoes = chances
    room = int(counts.sum()) + len(counts)
    pulses, z, found, returns = (
        np.empty(room, np.int64),
        np.empty(room),
        np.empty(room, np.int32),
        np.empty((room, 2), np.uint8),
    )
    total = 0
    for pulse in range(len(counts)):
        begun, hit, in_sward = total, 0, False
        while hit < counts[pulse] and total - begun < most:
            height, code, leafy = float(heights[pulse, hit]), int(codes[pulse, hit]), porous[pulse, hit] != 0
            if code == Asprs.GROUND.value and not in_sward and rng.random() < sward_cover:
                height += sward[pulse] * rng.random() ** sward_depth
                code, leafy, in_sward = Asprs.HIGH_VEGETATION.value if sward[pulse] > _TURF else code, True, True
            else:
                hit += 1
            apart = total == begun or z[total - 1] - height > dead_zone
            if apart and (code != Asprs.WATER.value or rng.random() < water_echoes):
                pulses[total], z[total], found[total], returns[total, 0] = pulse, height, code, total - begun + 1
                total += 1
            if leafy and rng.random() > penetration:
                break
        returns[begun:total, 1] = total - begun
    return pulses[:total], z[:total], found[:total], returns[:total]


def _above_ground(xyz: Float[np.ndarray, "n 3"], site: Site) -> Float[np.ndarray, " n"]:
    return xyz[:, 2] - site.terrain.height({"x": xyz[:, 0], "y": xyz[:, 1]})


def _sorted_by_height(scan: RawScene, site: Site) -> RawScene:
    assert scan.codes is not None
    scan.codes[scan.codes == Asprs.WATER] = Asprs.GROUND  # Positions alone do not tell it from level ground.
    plants = scan.codes == Asprs.HIGH_VEGETATION
    layers = np.digitize(_above_ground(scan.xyz[plants], site), (_TURF, *VEGETATION_BORDERS))
    scan.codes[plants] = np.take((Asprs.GROUND, *VEGETATION), layers)
    return scan


def _with_gaps(scan: RawScene, site: Site) -> RawScene:
    """Holes, a ragged outline, or a file that was thinned out afterwards."""
    rng, terrain, places = site.rng, site.terrain, {"x": scan.xyz[:, 0], "y": scan.xyz[:, 1]}
    kept = rng.random(len(scan.xyz)) < (log_uniform(rng, 0.25, 1) if rng.random() < 0.25 else 1)
    if rng.random() < 0.25:
        kept &= terrain.read(terrain.field(rng, 6, 150), places) < rng.uniform(0.8, 2.2)
    return scan if kept.all() or kept.mean() < 0.2 else scan.select(np.flatnonzero(kept))


def _with_outliers(scan: RawScene, site: Site) -> RawScene:
    """Moves some points far below the ground or into the sky, singly or in a cluster."""
    rng, xyz = site.rng, scan.xyz
    assert scan.codes is not None
    for code, chance, reach in ((Asprs.LOW_NOISE, 0.3, (-1, -40)), (Asprs.HIGH_NOISE, 0.12, (45, 200))):
        if rng.random() > chance:
            continue
        rows = rng.integers(len(xyz), size=1 + int(len(xyz) * log_uniform(rng, 2e-5, 3e-3)))
        offsets = np.sign(reach[0]) * log_uniform(rng, abs(reach[0]), abs(reach[1]), len(rows))
        if rng.random() < 0.3:
            xyz[rows, :2] = xyz[rows[0], :2] + rng.normal(0, log_uniform(rng, 1, 15), (len(rows), 2))
            offsets = offsets[0] * log_uniform(rng, 1, rng.uniform(1.02, 2), len(rows))
        xyz[rows, 2] += offsets - _above_ground(xyz[rows], site)
        scan.codes[rows] = code
    return scan


def _warped(scan: RawScene, site: Site) -> RawScene:
    """Real roofs sag and real streets bend, so perfect planes and lines must not be what tells a building."""
    rng, terrain, places = site.rng, site.terrain, {"x": scan.xyz[:, 0].copy(), "y": scan.xyz[:, 1].copy()}
    for axis, chance, wavelengths, steepest in ((rng.integers(2), 0.4, (40, 150), 0.03), (2, 0.5, (2, 15), 0.012)):
        if rng.random() < chance:
            size = log_uniform(rng, *wavelengths)
            bumps = replace(terrain, heights=terrain.field(rng, size, size))
            scan.xyz[:, axis] += size * rng.uniform(0, steepest) * bumps.height(places)
    return scan
