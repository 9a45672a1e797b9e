"""Generated scans with the traits of real sites. Each is positions, colours and codes, with -1 for added points."""

import numpy as np

from iaf_jax.data.datasets.rooms import generate_room


def room(seed, density=150):
    cloud = generate_room(np.random.default_rng([7, seed]), density)
    return cloud.xyz, cloud.rgb, cloud.labels()


def village(seed, density=4, side=60):
    """Level ground (2) with trees (5) and houses (6), as seen from the air."""
    rng = np.random.default_rng([8, seed])
    xy = rng.uniform(0, side, (int(density * side**2), 2))
    z, codes = rng.normal(0, 0.03, len(xy)), np.full(len(xy), 2)
    for corner in np.indices((side // 15,) * 2).reshape(2, -1).T * 15:
        offsets = np.abs(xy - corner - rng.uniform(6, 9, 2))
        if rng.random() < 0.5:
            hit = (offsets < rng.uniform(2.5, 5.5, 2)).all(axis=1)
            z[hit], codes[hit] = z[hit] + rng.uniform(4, 8) - rng.uniform(0, 0.4) * offsets[hit, 0], 6
        else:
            hit = (np.hypot(*offsets.T) < rng.uniform(2.5, 5)) & (rng.random(len(xy)) < 0.8)
            z[hit], codes[hit] = rng.uniform(3, 9, hit.sum()), 5
    return np.c_[xy, z], None, codes


def _plus(site, added):
    xyz, rgb, codes = site
    return np.r_[xyz, added], rgb if rgb is None else np.r_[rgb, rgb[: len(added)]], np.r_[codes, [-1] * len(added)]


def _rows(site, rows):
    return tuple(values if values is None else values[rows] for values in site)


def with_strays(site, count, shallowest, deepest):
    rng = np.random.default_rng(count)
    return _plus(site, np.c_[rng.choice(site[0], count)[:, :2], -rng.uniform(shallowest, deepest, count)])


def with_yard(site, depth):
    return _plus(site, np.random.default_rng(0).uniform([-3, 0, -depth], [-0.2, 4, -depth], (1500, 3)))


def in_storeys(site, count, slab):
    xyz, *rest = _rows(site, np.tile(np.arange(len(site[0])), count))
    return xyz + np.outer(np.arange(len(xyz)) // len(site[0]), [0, 0, np.ptp(xyz[:, 2]) + slab]), *rest


def on_slope(site, grade):
    return site[0] + np.outer(site[0][:, :2] @ [0.6, 0.8], [0, 0, grade]), *site[1:]


def around_tripod(site):
    distance = np.linalg.norm(site[0] - [1.5, 1.5, 1.5], axis=1)
    return _rows(site, np.random.default_rng(0).random(len(distance)) < 1 / distance**2)
