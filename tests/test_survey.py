"""The survey simulator, and the heights that the aerial model reads and writes."""

import numpy as np
import pytest
from scipy import ndimage

from iaf_jax.data.classes import Classes
from iaf_jax.data.dataset import open_dataset
from iaf_jax.data.ground_surface import heights_above_ground
from iaf_jax.data.relief import relief
from iaf_jax.data.scene import RawScene, Scene
from iaf_jax.data.survey import simulate
from iaf_jax.data.survey.bodies import bodies
from iaf_jax.data.survey.rays import trace
from iaf_jax.data.survey.terrain import Terrain
from iaf_jax.inference.layering import layered
from iaf_jax.inference.sheets import mistaken
from iaf_jax.inference.voting import Poll
from iaf_jax.inputs.crops import Cropper
from iaf_jax.inputs.sampler import Sampler
from iaf_jax.io.conventions import Asprs
from iaf_jax.settings.configs import load_settings


def shoot(body, slant=(0.0, 0.0), count=4000):
    rng = np.random.default_rng(0)
    targets = np.c_[rng.uniform(-12, 12, (count, 2)), np.zeros(count)]
    return targets, trace(rng, targets, np.full(count, 2, np.uint8), slant, body, 0.0)


def in_house(x, y, z):
    along, across = abs(0.8 * x + 0.6 * y), abs(0.8 * y - 0.6 * x)
    return (along < 7) & (across < 4) & (z < 5 + np.minimum(np.minimum(0.9 * (4 - across), 0.5 * (7 - along)), 3))


def in_egg(x, y, z):
    return (x / 6) ** 2 + (y / 3) ** 2 + ((z - 7) / 2) ** 2 < 1


HOUSE = {"heading": np.arctan2(0.6, 0.8), "length": 7, "width": 4, "top": 5, "pitch": 0.9, "hip": 0.5, "ridge": 3}
EGG = {"length": 6, "width": 3, "bottom": 5, "top": 9, "round": 1}


@pytest.mark.parametrize("slant", [(0.0, 0.0), (0.4, -0.25)])
@pytest.mark.parametrize(("shape", "inside"), [(HOUSE, in_house), (EGG, in_egg)])
def test_a_pulse_ends_where_small_steps_first_enter_a_solid(shape, inside, slant):
    targets, hits = shoot(bodies(1, code=6, **shape), slant)
    z = np.arange(0, 10, 0.01)
    entered = (inside(targets[:, :1] + slant[0] * z, targets[:, 1:2] + slant[1] * z, z) * z).max(axis=1)
    assert 0.05 < np.mean(hits.code[:, 0] == 6) < 0.5
    assert np.mean(np.abs(hits.z[:, 0] - entered) < 0.011) > 0.998


def test_foliage_is_entered_by_an_exponential_law():
    hits = shoot(bodies(1, length=20, width=20, bottom=6, top=10, leaves=0.3, code=5), count=20_000)[1]
    assert np.mean(hits.number == 1) == pytest.approx(np.exp(-0.3 * 4), abs=0.01)
    assert np.mean(hits.z[:, 0] > 9) == pytest.approx(1 - np.exp(-0.3), abs=0.01)
    assert (hits.code[np.arange(20_000), hits.number - 1] == 2).all()


def test_levelling_leaves_a_bank_of_the_given_slope():
    terrain = Terrain(100.0, np.zeros((101, 101), np.float32), np.zeros((101, 101), np.uint8))
    terrain.level(bodies(1, x=50, y=50, length=10, width=5, top=3), 0.5)
    places = {"x": np.array([50, 59, 62, 50, 50.0]), "y": np.array([50, 54, 50, 59, 70.0])}
    np.testing.assert_allclose(terrain.height(places), [3, 3, 2, 1, 0], atol=1e-5)


def test_surveys_repeat_by_seed_and_have_every_class_and_sensor():
    scans = [simulate(np.random.default_rng([5, seed])) for seed in range(40)]
    np.testing.assert_array_equal(scans[3].xyz, simulate(np.random.default_rng([5, 3])).xyz)
    assert {code for scan in scans for code in np.unique(scan.codes)} == set(Asprs) - {Asprs.WATER}
    assert all(np.isfinite(scan.xyz).all() for scan in scans)
    densities = [np.unique(scan.xyz[:, :2] // 5 @ [1, 1000], return_counts=True)[1].max() / 25 for scan in scans]
    assert min(densities) < 1.5 and max(densities) > 50
    with_returns = [scan for scan in scans if scan.channels]
    assert 20 < len(with_returns) < 40
    for scan in with_returns:
        number, count = scan.channels["returns"].T
        assert (number <= count).all() and np.mean((number == count)[scan.codes == Asprs.GROUND]) > 0.99


def test_training_never_returns_to_a_survey():
    settings = load_settings("aerial")
    dataset = open_dataset(settings.data, can_drop=True)
    first, second = (Sampler(dataset, settings, Cropper(settings.crop, dataset.channels)) for _ in range(2))
    early, late = ([first.example(start + step, 0) for step in range(4)] for start in (0, 1000))
    assert not {each.scene for each in early} & {*(each.scene for each in late), *(s.name for s in dataset.validation)}
    np.testing.assert_array_equal(late[2].crop.features, second.example(1002, 0).crop.features)


def test_relief_is_the_height_over_an_opening():
    z = np.random.default_rng(0).uniform(0, 9, (60, 60))
    xyz = np.c_[np.indices(z.shape).reshape(2, -1).T + 500_000.5, z.ravel()]
    scene = Scene.of(RawScene(xyz, {}))
    heights = np.expm1(4 * (relief(scene, xyz - scene.origin, 1.0) + 0.4)) / 4
    coarse = z.reshape(15, 4, 15, 4).min(axis=(1, 3))
    for column, (grid, window) in {1: (z, 5), 2: (z, 13), 4: (coarse, 9)}.items():
        floor = np.kron(ndimage.grey_opening(grid, window, mode="nearest"), np.ones((60 // len(grid),) * 2))
        np.testing.assert_allclose(heights[:, column], (z - floor).ravel(), atol=1e-3)


@pytest.mark.parametrize("density", [0.2, 20])
def test_heights_are_measured_from_a_hillside_even_under_a_large_roof(density):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0, 120, (2, int(density * 120**2)))
    roofed = (abs(x - 60) < 25) & (abs(y - 60) < 20)
    above = np.where(roofed, 9, rng.uniform(1, 20, len(x)) * (rng.random(len(x)) < 0.4))
    got = heights_above_ground(np.c_[x, y, 0.6 * x - 0.2 * y + np.sin(x / 30) + above], above == 0, np.zeros(3)).above
    assert np.quantile(abs(got - above)[~roofed], 0.98) < 0.1 and abs(got - above)[roofed].max() < 1
    assert np.isnan(heights_above_ground(np.c_[x, y, x], x < 0, np.zeros(3)).above).all()


@pytest.mark.parametrize(
    ("height", "first", "second", "settled"),
    [
        (0.1, 5, 6, 2),
        (0.4, 5, 6, 3),
        (1, 3, 6, 4),
        (3, 3, 6, 5),
        (0.05, 6, 5, 2),
        (0.2, 6, 5, 6),
        (0.4, 2, 6, 6),
        (0.4, 2, 5, 3),
        (0.1, 2, 6, 2),
    ],
)
def test_height_settles_a_points_class(height, first, second, settled):
    """On a lawn, of a point to which the network gave a first and a second choice."""
    classes = Classes(tuple(range(1, 7)), tuple("abcdef"))
    lawn = np.indices((20, 20, 1)).reshape(3, -1).T / 2
    scene = Scene.of(RawScene(np.r_[[[5.2, 5.2, height]], lawn], {}))
    odds = np.eye(6, dtype=np.float32)[np.ones(len(scene), int)]
    odds[row := scene.points["row"].argmin()] = 0.7 * np.eye(6)[first - 1] + 0.3 * np.eye(6)[second - 1]
    poll = layered(Poll.of(odds), scene, classes)
    assert classes.codes[poll.numbers[row]] == settled and poll.heights[row] == pytest.approx(height, abs=1e-4)


@pytest.mark.parametrize("grade", [0, 0.12])
@pytest.mark.parametrize("density", [0.5, 10])
def test_roofs_and_ground_are_told_by_their_edges(density, grade):
    x, y = np.random.default_rng(0).uniform(0, 200, (2, int(density * 200**2)))

    def square(east, north, half):
        return np.maximum(abs(x - east), abs(y - north)) < half

    hall, block = square(50, 50, 35), square(150, 50, 30) & ~square(150, 50, 15)
    dug_in, terrace = square(50, 150, 8), square(100, 170, 12)
    roof = hall | block | dug_in
    z = grade * x + 9 * (hall | block) + 3 * terrace + np.select([dug_in, square(50, 168, 10)], [4, (178 - y) / 5])
    wrong = square(50, 50, 18) | square(150, 150, 12)
    found = mistaken(np.c_[x, y, z], roof == wrong, roof != wrong, np.zeros(3))
    assert not found[~wrong].any() and found[wrong].mean() > 0.999  # A corner's last point may be out of reach.
