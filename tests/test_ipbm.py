import math

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from iaf_jax.metrics.ipbm import SUBSETS, ipbm, ipbm_in_detail
from iaf_jax.metrics.neighborhoods import count_neighborhoods
from iaf_jax.metrics.regions import boundary_recall, cluster_entropy
from iaf_jax.settings.schema import Ipbm
from tests.helpers import cloud_of_kind


def scene(kind, count, seed=0):
    rng = np.random.default_rng(seed)
    xyz = cloud_of_kind(kind, count, rng).astype(float)
    truth = (xyz[:, 0] > 0.3).astype(int) + (xyz[:, 1] > 1.5)
    wrong = rng.random(count) < 1 / (1 + np.exp(np.clip(-3 * xyz[:, 2], -30, 30)))
    return xyz, truth, truth + wrong, rng.integers(0, 256, (count, 3), np.uint8)


def brute_force(xyz, truth, prediction, rgb, settings):
    def kinds(rows):
        k = min(settings.k, len(rows))
        near = rows[np.argsort(cdist(xyz[rows], xyz[rows]), axis=1)[:, :k]]
        share = (truth != prediction)[near].sum(axis=1) / k
        return near, (truth != prediction)[rows] * (1 + (share >= settings.zeta[0]) + (share >= settings.zeta[1]))

    near, everywhere = kinds(np.arange(len(xyz)))
    traits = np.c_[xyz, rgb / 255 * settings.color_weight]
    difference = (np.linalg.norm(traits[near] - traits[:, None], axis=-1) ** (1 + settings.squared)).sum(axis=1)
    category = np.flatnonzero((truth[near] != truth[:, None]).mean(axis=1) >= settings.rho)
    geometry = np.argsort(-difference)[: math.floor(settings.epsilon * len(xyz))]
    inside = [kinds(rows)[1] if settings.within_subset else everywhere[rows] for rows in (category, geometry)]
    return [np.bincount(found, minlength=4).tolist() for found in (everywhere, *inside)], everywhere, category, geometry


@pytest.mark.parametrize("kind", ["random", "planar", "collinear", "uneven"])
@pytest.mark.parametrize(
    ("count", "settings"),
    [
        (2000, Ipbm()),
        (120, Ipbm()),
        (1500, Ipbm(k=40, zeta=(0.25, 0.5), rho=0.1, epsilon=0.5, color_weight=3, squared=True)),
        (1500, Ipbm(k=60, within_subset=True)),
    ],
)
def test_ipbm_equals_brute_force_and_sums_to_the_error_rate(kind, count, settings):
    xyz, truth, prediction, rgb = scene(kind, count)
    counts, kinds, found = ipbm_in_detail(xyz, truth, prediction, rgb, settings)
    want_counts, want_kinds, category, geometry = brute_force(xyz, truth, prediction, rgb, settings)
    assert set(found.rows[found.category]) == set(category) and set(found.rows[found.geometry]) == set(geometry)
    assert counts.kinds.tolist() == want_counts and kinds.tolist() == want_kinds.tolist()
    assert sum(counts.scores()["original"].values()) == pytest.approx(100 * np.mean(truth != prediction))
    assert counts.curve.sum() == np.sum(truth != prediction)


@pytest.mark.parametrize("kind", ["duplicates", "identical", "lattice"])
@pytest.mark.parametrize("k", [1, 7, 100])
def test_ties_leave_exactly_k_neighbours_with_the_point_among_them(kind, k):
    xyz, blank = scene(kind, 1500)[0], np.zeros((1500, 3))
    near = count_neighborhoods(xyz, blank, np.arange(1500), np.ones(1500, bool), k)
    assert (near.wrong == k).all() and (near.foreign == k - 1).all()
    np.testing.assert_allclose(near.difference, np.sort(cdist(xyz, xyz))[:, :k].sum(axis=1), rtol=1e-5)


@pytest.mark.parametrize(("wrong", "kind"), [(164, 1), (165, 2), (329, 2), (330, 3)])
def test_the_borders_between_kinds(wrong, kind):
    kinds = ipbm(scene("random", 500)[0], np.zeros(500, int), (np.arange(500) < wrong).astype(int))[1]
    assert set(kinds[:wrong]) == {kind}


def test_ignored_points_are_removed_first_and_an_empty_subset_is_undefined():
    xyz, _, prediction, _ = scene("random", 900)
    truth = np.where(np.arange(900) < 200, -1, 0)
    counts, kinds = ipbm(xyz, truth, prediction)
    assert counts.kinds.tolist() == ipbm(xyz[200:], truth[200:], prediction[200:])[0].kinds.tolist()
    assert set(kinds[:200]) == {-1} and counts.scores()[SUBSETS[1]]["isa"] is None


def test_thinning_evens_out_the_density():
    xyz, truth, prediction, _ = scene("random", 2000)
    kept = ipbm(xyz, truth, prediction, settings=Ipbm(k=20, spacing=0.5))[1] >= 0
    assert (cdist(xyz[kept], xyz[kept]) + np.eye(kept.sum())).min() >= 0.5 > cdist(xyz, xyz[kept]).min(axis=1).max()


def test_cluster_entropy_by_hand():
    regions, labels = np.array([5, 5, 5, 5, 9, 9, 2]), np.array([0, 0, 1, 1, 3, -1, -1])
    assert cluster_entropy(regions, labels) == pytest.approx(np.log(2) / 2)


@pytest.mark.parametrize("both_ends", [True, False])
def test_boundary_recall_equals_a_plain_loop(both_ends):
    xyz, labels, _, _ = scene("random", 400)
    labels[::9], regions = -1, (xyz[:, 0] > 0.8).astype(int)
    edges = [(a, b) for a, row in enumerate(np.argsort(cdist(xyz, xyz))) for b in row[1:6] if min(labels[[a, b]]) >= 0]
    touched = {end for edge in edges if regions[edge[0]] != regions[edge[1]] for end in edge}
    want = [b in touched or (both_ends and a in touched) for a, b in edges if labels[a] != labels[b]]
    assert 0 < boundary_recall(xyz, regions, labels, both_ends) == pytest.approx(100 * np.mean(want))
