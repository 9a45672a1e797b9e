"""Simulated airborne surveys: a sensor scans a site, which is a terrain with bodies on it. Lengths are in metres."""

import numpy as np

from iaf_jax.data.scene import RawScene
from iaf_jax.data.survey import buildings, earthworks, furniture, plants
from iaf_jax.data.survey.parcels import draw_parcels
from iaf_jax.data.survey.sensor import Sensor
from iaf_jax.data.survey.site import Site
from iaf_jax.data.survey.terrain import draw_terrain


def simulate(rng: np.random.Generator) -> RawScene:
    """One survey of one site, with ASPRS codes."""
    sensor = Sensor.draw(rng)
    site = Site(rng, draw_terrain(rng, sensor.site_side))
    parcels = draw_parcels(rng, site.terrain.side)
    earthworks.build(site, parcels)
    buildings.build(site, parcels)
    furniture.place(site, parcels)
    plants.grow(site, parcels)
    return sensor.scan(site)
