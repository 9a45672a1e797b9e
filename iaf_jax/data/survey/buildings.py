"""Houses, barns, dense blocks with courtyards, flats and halls. While they are planned, `top` is above the ground."""

import numpy as np

from iaf_jax.data.survey.bodies import beside, bodies, changed, divided, pieces, scattered, sides
from iaf_jax.data.survey.chance import log_uniform, some
from iaf_jax.data.survey.parcels import Parcel
from iaf_jax.data.survey.site import Site
from iaf_jax.data.survey.terrain import Surface
from iaf_jax.io.conventions import Asprs


def build(site: Site, parcels: list[Parcel]) -> None:
    rng, terrain = site.rng, site.terrain
    planners = {"houses": _houses, "block": _block, "flats": _flats, "hall": _hall} | dict.fromkeys(
        ("field", "park"), _barns
    )
    style = rng.choice([0.05, 0.5, 0.9], p=[0.2, 0.3, 0.5]), log_uniform(rng, 0.25, 1.5)
    planned = [_roofed(rng, planners[use](site, outline), *style) for use, outline, _ in parcels if use in planners]
    plans = np.concatenate([bodies(0), *planned])
    plans = np.concatenate([plans, _towers(rng, plans)])
    plans = plans[terrain.is_free(plans)]
    if rng.random() < 0.6:  # The others are built into the slope.
        levelled = some(rng, plans[plans["length"] > 3.5], 0.7)
        margin = rng.uniform(0.5, 4, len(levelled))
        pads = changed(levelled, length=levelled["length"] + margin, width=levelled["width"] + margin)
        terrain.level(changed(pads, top=terrain.height(pads)), log_uniform(rng, 0.8, 8))
    ground = terrain.height(plans)
    standing = changed(plans, top=ground + plans["top"], bottom=ground, code=Asprs.BUILDING)
    terrain.paint(terrain.surface, standing, Surface.BUILT)
    _raise_walls(site, standing)
    _screen_walls(site, standing)
    _dress_pitched_roofs(site, standing[standing["ridge"] > 0.8])
    _dress_flat_roofs(site, standing[standing["ridge"] <= 0.8])


def _roofed(rng: np.random.Generator, plans: np.ndarray, share: float, usual_pitch: float) -> np.ndarray:
    """Gabled, hipped, mansard, single-sloped or flat. A plan that has its roof keeps it."""
    count, width = len(plans), plans["width"]
    pitch = usual_pitch * log_uniform(rng, 0.65, 1.4, count) * np.minimum(1, 7 / width) ** 1.5
    ridge = pitch * width * (rng.random(count) < share * np.where(plans["top"] > 22, 0.2, 1))
    mansard = rng.random(count) < 0.1
    pitch, ridge = np.where(mansard, 2.5 * pitch, pitch), np.where(mansard, 0.7 * ridge, ridge)
    hip = np.where(rng.random(count) < rng.random() ** 1.5, pitch, plans["hip"])
    lean = (ridge == 0) * (rng.random(count) < 0.3) * rng.normal(0, 0.15, count) * np.minimum(1, 3 / width)
    return np.where(plans["ridge"] > 0, plans, changed(plans, pitch=pitch, hip=hip, ridge=ridge, lean=lean))


def _with_wings(rng: np.random.Generator, plans: np.ndarray, chance: float) -> np.ndarray:
    """Adds parts that stick out of them, most of which are lower."""
    parts = [plans]
    for _ in range(3):
        main = some(rng, plans, chance)
        along, across, long, wide, lower = rng.uniform(
            [-1, -1.3, 0.35, 0.4, 0.4], [1, 1.3, 1, 1, 1.15], (len(main), 5)
        ).T
        length, width = long * np.minimum(main["length"], 2.5 * main["width"]), wide * main["width"]
        wing = beside(main, along * main["length"], across * main["width"], top=np.maximum(2.2, lower * main["top"]))
        turn = np.pi / 2 * (rng.random(len(main)) < 0.7)
        sizes = {"length": np.maximum(length, width), "width": np.minimum(length, width)}
        parts.append(changed(wing, heading=wing["heading"] + turn, **sizes))
    return np.concatenate(parts)


def _houses(site: Site, outline: np.ndarray) -> np.ndarray:
    rng, frontage = site.rng, log_uniform(site.rng, 11, 34)
    lots = divided(outline[0], frontage, rng.uniform(18, 38))
    site.gardens.append(lots)
    lots = some(rng, lots, rng.uniform(0.45, 1.2))
    count, askew = len(lots), rng.choice([0.02, 0.1, 0.8])
    along, across = rng.uniform(-0.3, 0.3, (2, count))
    houses = beside(lots, along * lots["length"], across * lots["width"], width=rng.uniform(2.8, 6, count))
    houses["length"] = np.minimum(houses["width"] * rng.uniform(1, 2.2, count), np.maximum(lots["length"], 5))
    houses["heading"] += rng.normal(0, askew, count) + np.pi / 2 * (rng.random(count) < 0.3)
    houses["top"] = 2.3 + rng.uniform(0.5, 6) * rng.random(count)
    sheds, _ = scattered(rng, lots, rng.uniform(0, 0.004))
    width, stretch, top = rng.uniform([1, 1, 1.9], [2.6, 1.8, 3.2], (len(sheds), 3)).T
    sheds = changed(sheds, length=width * stretch, width=width, top=top)
    return np.concatenate([_with_wings(rng, houses, rng.uniform(0.2, 0.7)), sheds])


def _barns(site: Site, outline: np.ndarray) -> np.ndarray:
    """Long, low and alone, so that their shape does not pass for a bridge's."""
    rng = site.rng
    barns = scattered(rng, outline, log_uniform(rng, 1e-5, 3e-4))[0]
    width, stretch, top = log_uniform(rng, [2, 1.5, 2.2], [10, 9, 7], (len(barns), 3)).T
    return _with_wings(rng, changed(barns, length=np.minimum(width * stretch, 55), width=width, top=top), 0.15)


def _towers(rng: np.random.Generator, plans: np.ndarray) -> np.ndarray:
    """At one end of a few buildings. Most have a spire."""
    hosts = some(rng, plans[plans["length"] > 6], 0.015)
    half, rise, pitch = rng.uniform([1.5, 4, -1], [4.5, 25, 5], (len(hosts), 3)).T
    spires = {"pitch": abs(pitch), "hip": abs(pitch), "ridge": half * pitch.clip(0)}
    return beside(hosts, hosts["length"], 0, length=half, width=half, top=hosts["top"] + rise, **spires)


def _block(site: Site, outline: np.ndarray) -> np.ndarray:
    """Rows of houses around a court, which is built over in part or nearly whole."""
    rng, height, uneven = site.rng, log_uniform(site.rng, 5, 24), site.rng.uniform(0.02, 0.3)
    depth = min(rng.uniform(3.5, 8), outline["width"][0])
    rows = some(rng, pieces(sides(outline, -depth), log_uniform(rng, 5, 30)), rng.uniform(0.85, 1.2))
    rows = changed(
        rows, width=depth * rng.uniform(0.8, 1.2, len(rows)), top=height * rng.lognormal(0, uneven, len(rows))
    )
    crosswise = changed(rows, heading=rows["heading"] + np.pi / 2, length=rows["width"], width=rows["length"])
    rows = np.where((rows["length"] < rows["width"]) & (rng.random(len(rows)) < rng.random()), crosswise, rows)
    court = changed(outline, **{key: np.maximum(outline[key] - 1.6 * depth, 1) for key in ("length", "width")})
    inner = divided(court[0], *rng.uniform(4, 14, 2))
    site.gardens.append(inner)
    crowded = rng.random() < 0.4
    inner = some(rng, inner, rng.uniform(0.6, 0.95) if crowded else rng.uniform(0, 0.45))
    inner["top"] = np.maximum(2.3, height * rng.uniform(0.5 * crowded, 1.1 if crowded else 0.5, len(inner)))
    return np.concatenate([_with_wings(rng, rows, rng.uniform(0, 0.3)), inner])


def _flats(site: Site, outline: np.ndarray) -> np.ndarray:
    rng = site.rng
    lots = some(rng, divided(outline[0], rng.uniform(35, 100), rng.uniform(28, 55)), 0.9)
    length, width, tall = rng.uniform([0.4, 5, 0.7], [0.95, 12, 1.3], (len(lots), 3)).T
    flats = changed(lots, length=length * lots["length"], width=width, top=log_uniform(rng, 7, 50) * tall)
    flats["heading"] += rng.normal(0, rng.choice([0.01, 0.4]), len(flats))
    return _with_wings(rng, flats, 0.5)


def _hall(site: Site, outline: np.ndarray) -> np.ndarray:
    """One roof, a row of gables, tall wings with lower roofs between, or parts of several heights and courts."""
    rng, height = site.rng, log_uniform(site.rng, 3.5, 18)
    hall = changed(outline, **{key: outline[key] * rng.uniform(0.5, 0.95) for key in ("length", "width")}, top=height)
    kind = rng.random()
    if kind < 0.35:
        return _with_wings(rng, hall, 0.35)
    if kind < 0.52:
        wings, pitch = divided(hall[0], np.inf, rng.uniform(10, 30)), rng.uniform(0.05, 0.35)
        low = (np.arange(len(wings)) + rng.integers(2)) % 2
        vault = low * rng.uniform(0, 1.5) * height * (rng.random() < 0.5)
        tops = height + (1 - low) * (vault.max() + rng.uniform(2, 15))
        return changed(wings, top=tops, hip=pitch, ridge=0.01 + vault)
    if kind < 0.72:
        bays, pitch = divided(hall[0], np.inf, log_uniform(rng, 4, 25)), rng.uniform(0.1, 0.6)
        glass = rng.uniform(0.2, 0.8) * (rng.random() < 0.15)
        saw = pitch * (rng.random() < 0.3) * (bays["width"] < 5)
        return changed(
            bays, top=height, pitch=pitch, ridge=0.01 + pitch * bays["width"] * (saw == 0), lean=saw, through=glass
        )
    parts = some(rng, divided(hall[0], *rng.uniform(12, 50, 2)), 0.88)
    atria = rng.uniform(0.2, 0.9, len(parts)) * (rng.random(len(parts)) < 0.12)
    return changed(parts, top=height * rng.choice([0.3, 0.6, 1, 1, 1, 1.4], len(parts)), ridge=0.01, through=atria)


def _raise_walls(site: Site, standing: np.ndarray) -> None:
    """A roof overhangs its walls. A few have none, and some walls have balconies."""
    rng = site.rng
    site.add(standing, bottom=standing["top"] - 0.25)
    glazed = standing[standing["through"] > 0]
    site.add(glazed, top=glazed["bottom"] + rng.uniform(0, 1.2), through=0, ridge=0, lean=0)
    walled = some(rng, standing[standing["through"] == 0], 0.95)
    overhang = rng.uniform(-0.3, 0.7, len(walled)).clip(0)
    sizes = {key: np.maximum(walled[key] - overhang, 0.3) for key in ("length", "width")}
    walls = changed(walled, top=walled["top"] - 0.1, ridge=0, **sizes)
    site.add(walls, bottom=walls["bottom"] - 15, through=(windows := rng.uniform(-0.4, 0.4)) * (windows > 0))
    for storey in range(3 * (windows > 0)):  # What pulses meet behind the windows.
        floors = walls[walls["top"] > walls["bottom"] + 3 * storey + 2]
        site.add(floors, top=floors["bottom"] + 3 * storey + 0.3, lean=0)
    tall = walled[walled["top"] - walled["bottom"] > 6]
    balconies = some(rng, pieces(sides(tall), 3), rng.uniform(0, 0.5))
    floor = balconies["bottom"] + 2.5 + (balconies["top"] - balconies["bottom"] - 4) * rng.random(len(balconies))
    site.add(balconies, width=rng.uniform(0.5, 1.6), bottom=floor, top=floor + 0.3, code=Asprs.BUILDING)


def _screen_walls(site: Site, standing: np.ndarray) -> None:
    """Louvres, railings and scaffolding, which scatter a pulse as leaves do."""
    rng = site.rng
    screens = sides(some(rng, standing[standing["top"] - standing["bottom"] > 6], rng.uniform(-0.2, 0.3)), 0.3)
    screens = pieces(some(rng, screens, 0.6), 10)
    site.add(screens, width=rng.uniform(0.2, 1), leaves=log_uniform(rng, 0.1, 0.8), code=Asprs.BUILDING)


def _on_roofs(rng: np.random.Generator, roofs: np.ndarray, per_m2: np.ndarray | float) -> np.ndarray:
    """Places whose `bottom` is on the roofs."""
    places, roofs = scattered(rng, changed(roofs, length=0.9 * roofs["length"], width=0.9 * roofs["width"]), per_m2)
    (east, north), heading = (places[axis] - roofs[axis] for axis in "xy"), roofs["heading"]
    along, across = east * np.cos(heading) + north * np.sin(heading), north * np.cos(heading) - east * np.sin(heading)
    rises = roofs["hip"] * (roofs["length"] / 0.9 - abs(along)), roofs["pitch"] * (roofs["width"] / 0.9 - abs(across))
    height = roofs["top"] + roofs["lean"] * across + np.minimum(np.minimum(*rises), roofs["ridge"])
    return changed(places, bottom=height, code=Asprs.BUILDING)


def _dress_pitched_roofs(site: Site, roofs: np.ndarray) -> None:
    """Chimneys, and dormers."""
    rng = site.rng
    for most, low, high in ((0.025, (0.2, 0.2, 0.6), (0.7, 0.4, 2)), (0.02, (0.6, 0.7, 0.3), (2, 1.4, 1.3))):
        places = _on_roofs(rng, roofs, rng.uniform(0, most))
        length, width, tall = rng.uniform(low, high, (len(places), 3)).T
        site.add(places, length=length, width=width, top=places["bottom"] + tall, bottom=places["bottom"] - 1)


def _dress_flat_roofs(site: Site, roofs: np.ndarray) -> None:
    """Parapets, machinery, rows of panels or skylights, and now and then a dome."""
    rng = site.rng
    parapets = sides(some(rng, roofs[roofs["width"] > 2.5], rng.random()), -0.15)
    raised = changed(parapets, width=0.18, bottom=parapets["top"], top=parapets["top"] + rng.uniform(0.2, 1.2))
    site.add(pieces(raised, 15), code=Asprs.BUILDING)
    places = _on_roofs(rng, roofs, log_uniform(rng, 0.0005, 0.04, len(roofs)) * np.minimum(1, 12 / roofs["width"]))
    width, stretch, tall = log_uniform(rng, [0.3, 1, 0.3], [2.2, 2.5, 3], (len(places), 3)).T
    tangled = 1.5 * (rng.random(len(places)) < 0.15)
    site.add(places, length=width * stretch, width=width, top=places["bottom"] + tall, leaves=tangled)
    for roof in some(rng, roofs[roofs["width"] > 6], 0.2):
        rows = divided(
            changed(roof[None], length=0.8 * roof["length"], width=0.8 * roof["width"])[0], 20, rng.uniform(2, 9)
        )
        heights = {"bottom": roof["top"], "top": roof["top"] + 0.5, "lean": rng.uniform(0, 0.5)}
        site.add(some(rng, rows, 0.8), width=0.7, through=rng.uniform(0, 0.3), code=Asprs.BUILDING, **heights)
    screened = some(rng, roofs[roofs["width"] > 4], 0.08)  # By louvres or a pergola.
    level = screened["top"] + rng.uniform(1, 3)
    site.add(
        screened,
        length=screened["length"] * rng.uniform(0.2, 1),
        bottom=level,
        top=level + 0.3,
        leaves=rng.uniform(1, 5),
    )
    domed = some(rng, roofs[roofs["width"] > 4], 0.04)
    rise = np.minimum(domed["width"] * rng.uniform(0.2, 1, len(domed)), domed["top"] - domed["bottom"])
    site.add(domed, round=1, bottom=domed["top"] - rise, top=domed["top"] + rise)
