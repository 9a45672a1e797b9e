"""The default recipe, trained on clean generated scans, on the traits of real sites."""

import json

import numpy as np
import pytest

import iaf_jax
from iaf_jax.data.ground import elevation, floor_height
from iaf_jax.data.scene import RawScene, Scene
from iaf_jax.data.surfaces import kind_of, storey_height
from iaf_jax.io.frame import turn_upright
from iaf_jax.metrics import reliability
from tests import sites
from tests.helpers import launch, write_scan


@pytest.mark.parametrize(("count", "shallowest", "deepest"), [(20, 2, 2), (20, 50, 50), (150, 0.7, 0.7), (400, 1, 30)])
def test_strays_move_neither_the_floor_nor_the_elevation(count, shallowest, deepest):
    room = sites.room(0, 300)
    clean, dirty = room[0], sites.with_strays(room, count, shallowest, deepest)[0]
    assert floor_height(clean) == np.quantile(clean[:, 2], 0.01)
    assert floor_height(dirty) == pytest.approx(0, abs=0.02)
    np.testing.assert_allclose(elevation(dirty)[: len(clean)], clean[:, 2], atol=0.03)


@pytest.mark.parametrize("grade", [0, 0.4])
def test_low_noise_does_not_move_the_ground(grade):
    clean = sites.village(0, 12)
    clean, dirty = (sites.on_slope(site, grade)[0] / 8 for site in (clean, sites.with_strays(clean, 100, 5, 20)))
    assert floor_height(clean) == np.quantile(clean[:, 2], 0.01)
    assert np.quantile(np.abs(elevation(dirty)[: len(clean)] - elevation(clean)), 0.9) < 0.03


def test_lone_points_under_a_canopy_are_the_ground():
    rng = np.random.default_rng(0)
    xyz = np.r_[rng.uniform([0, 0, 2], [8, 8, 3], (60_000, 3)), rng.uniform(0, [8, 8, 0.01], (300, 3))]
    np.testing.assert_allclose(elevation(xyz), xyz[:, 2], atol=0.02)


def test_kinds_of_place():
    hall = np.random.default_rng(0).uniform(0, [90, 60, 1], (40_000, 3))
    hall[:, 2] = 6 * hall[:, 2].round()
    room, village = sites.room(0), sites.village(0)
    indoors = [room[0], room[0][room[0][:, 2] < 2.2], sites.in_storeys(room, 4, 0.3)[0], hall]
    outdoors = [village[0], sites.on_slope(village, 0.7)[0], sites.village(1, 0.2, 600)[0]]
    kinds = [kind_of(Scene.of(RawScene(xyz, {}))) for xyz in [*indoors, *outdoors, village[0][:, ::-1]]]
    assert kinds == ["indoor"] * 4 + ["aerial"] * 3 + ["other"]


@pytest.mark.parametrize("count", [1, 3, 10])
def test_a_storey_is_as_high_in_a_stack_as_alone(count):
    room = sites.room(0)
    stack = Scene.of(RawScene(sites.in_storeys(room, count, 0.4)[0], {}))
    assert storey_height(stack) == pytest.approx(np.ptp(room[0][:, 2]), abs=0.3)


def test_calibration_recovers_a_known_curve():
    rng = np.random.default_rng(0)
    claimed = rng.uniform(0.3, 1, 200_000)
    counts = reliability.tally(claimed, right := rng.random(len(claimed)) < claimed**2)
    calibration, asked = reliability.fit_calibration(counts, 20), np.array([0.4, 0.6, 0.9])
    np.testing.assert_allclose(calibration(asked), asked**2, atol=0.01)
    assert reliability.calibration_error(counts, lambda x: x) == pytest.approx(100 * np.mean(claimed - right))
    assert reliability.calibration_error(counts, calibration) < 0.5
    assert reliability.fit_calibration(reliability.tally(claimed[:50], right[:50]), 20) is None


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Trained side by side, each in a process with one device and the compiler's usual effort."""
    root, processes = tmp_path_factory.mktemp("sites"), []
    keys = {"model.widths": (24, 32, 48, 48), "model.blocks": (1, 1, 2, 2), "model.neighbors": (11,) * 4}
    keys |= {"crop.points": 2500, "eval.ipbm.enabled": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XLA_FLAGS", "")
        for name, site, steps in (("indoor", sites.room, 2000), ("aerial", sites.village, 400)):
            for seed in range(16):
                xyz, rgb, codes = site(seed)
                write_scan(root / name / ("train" if seed < 12 else "val") / f"{seed}.ply", xyz, rgb, label=codes)
            own = keys | {"data.root": root / name, "train.steps": steps}
            flags = [f"--config.{key}={value}" for key, value in own.items()]
            processes.append(launch("--config=custom", f"--workdir={root / f'{name}-run'}", *flags, devices=1))
    for process in processes:
        errors = process.communicate()[1]
        assert process.returncode == 0, errors
    return {name: root / f"{name}-run" for name in ("indoor", "aerial")}


@pytest.fixture(scope="module")
def models(runs):
    return {name: iaf_jax.load(run) for name, run in runs.items()}


def accuracy(model, scans):
    return np.mean([(model.predict(xyz, rgb).labels == codes)[codes >= 0].mean() for xyz, rgb, codes in scans])


INDOOR_TRAITS = {
    "storeys": (lambda seed: sites.in_storeys(sites.room(seed), 3, 0.4), 0.02),
    "strays": (lambda seed: sites.with_strays(sites.room(seed), 40, 0.5, 9), 0.01),
    "yard": (lambda seed: sites.with_yard(sites.room(seed), 1.5), 0.02),
    "a tenth": (lambda seed: sites.room(seed, 15), 0.12),
    "twenty times": (lambda seed: sites.room(seed, 3000), 0.02),
    "tripod": (lambda seed: sites.around_tripod(sites.room(seed, 300)), 0.04),
}
AERIAL_TRAITS = {
    "low noise": lambda seed: sites.with_strays(sites.village(seed), 80, 3, 25),
    "slope": lambda seed: sites.on_slope(sites.village(seed), 0.55),
    "a tenth": lambda seed: sites.village(seed, 0.4, 90),
    "twenty times": lambda seed: sites.village(seed, 80),
}


@pytest.mark.slow
@pytest.mark.parametrize("trait", INDOOR_TRAITS)
def test_rooms_hold_up(models, trait):
    (scan, allowance), seeds = INDOOR_TRAITS[trait], range(20, 32)  # One sparse room's score is 0.06 either way.
    clean = accuracy(models["indoor"], map(sites.room, seeds))
    assert clean > 0.88 and accuracy(models["indoor"], map(scan, seeds)) > clean - allowance


@pytest.mark.slow
@pytest.mark.parametrize("trait", AERIAL_TRAITS)
def test_surveys_hold_up(models, trait):
    assert accuracy(models["aerial"], map(AERIAL_TRAITS[trait], (20, 21))) > 0.95


@pytest.mark.slow
def test_confidence_is_the_share_that_is_right(models, runs):
    scans = [sites.room(seed) for seed in range(20, 26)]
    labels, confidence = map(np.concatenate, zip(*(models["indoor"].predict(*scan[:2]) for scan in scans), strict=True))
    right, order = labels == np.concatenate([scan[2] for scan in scans]), np.argsort(confidence)
    assert np.mean([abs(right[rows].mean() - confidence[rows].mean()) for rows in np.array_split(order, 10)]) < 0.02
    assert json.loads((runs["indoor"] / "results.json").read_text())["calibration_error"] < 1


def as_saved(xyz, up_axis="z", metres=1.0):
    return xyz @ turn_upright(np.eye(3), up_axis).T / metres


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "site", "frame", "remedy"),
    [
        ("indoor", sites.room, ("y",), "--up-axis=y"),
        ("indoor", sites.room, ("-x",), "--up-axis=-x"),
        ("indoor", sites.room, ("z", 0.3048), "--unit=ft"),
        ("indoor", sites.room, ("y", 0.3048), "--unit=ft --up-axis=y"),
        ("indoor", sites.room, ("z", 0.01), "--unit=cm"),
        ("indoor", sites.village, (), "--no-check"),
        ("aerial", sites.room, (), "--no-check"),
        ("aerial", sites.village, ("y",), "--up-axis=y"),
        ("aerial", sites.village, ("z", 0.001), "--unit=mm"),
    ],
)
def test_a_scan_out_of_its_depth_is_refused_with_the_remedy(runs, tmp_path, cli, model, site, frame, remedy):
    xyz, rgb, _ = site(20)
    scan, output = write_scan(tmp_path / "scan.ply", as_saved(xyz, *frame), rgb), tmp_path / "out.ply"
    status, _, log = cli("predict", f"--workdir={runs[model]}", f"--output={output}", scan)
    assert status == 1 and remedy in log and not output.exists()
    assert cli("predict", f"--workdir={runs[model]}", f"--output={output}", scan, *remedy.split())[0] == 0


@pytest.mark.slow
def test_what_is_stated_is_believed_and_the_unusual_gets_a_warning(runs, tmp_path, cli):
    def predict(xyz, rgb, *flags):
        scan = write_scan(tmp_path / "scan.ply", xyz, rgb)
        status, _, log = cli("predict", f"--workdir={runs['indoor']}", f"--output={tmp_path / 'out.ply'}", scan, *flags)
        return status, "Check the result" in log

    xyz, rgb, _ = sites.room(20)
    assert predict(xyz, rgb) == (0, False)
    assert predict(as_saved(xyz, "y"), rgb, "--up-axis=z")[0] == predict(xyz / 0.3048, rgb, "--unit=m")[0] == 0
    assert predict(as_saved(xyz, "y"), rgb, "--unit=m")[0] == 1
    rough = xyz + np.random.default_rng(0).normal(0, 0.12, xyz.shape)
    assert predict(rough, rgb) == (0, True)
