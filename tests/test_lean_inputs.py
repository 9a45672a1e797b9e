"""What the lean recipes do to a crop: turning it to its walls, its colours, and where it is cut."""

import numpy as np
import pytest
from msgspec.structs import replace
from scipy.spatial.transform import Rotation

import iaf_jax
from iaf_jax.data.dataset import open_dataset
from iaf_jax.data.scene import RawScene, Scene
from iaf_jax.inputs.colors import as_chroma
from iaf_jax.inputs.crops import Cropper
from iaf_jax.inputs.heading import wall_heading
from iaf_jax.inputs.sampler import Sampler
from iaf_jax.settings.configs import load_settings
from iaf_jax.settings.schema import Augment, Cropping


def box(degrees, rng, noise=0.01):
    """A floor and four walls, with as many points again strewn about inside."""
    xyz = rng.uniform(0, [5, 3, 2.5], (12_000, 3))
    xyz[:2000, 2], xyz[2000:4000, 0], xyz[4000:6000, 1] = 0, np.arange(2000) % 2 * 5, np.arange(2000) % 2 * 3
    return Rotation.from_euler("z", degrees, degrees=True).apply(xyz + rng.normal(0, noise, xyz.shape))


@pytest.mark.parametrize("degrees", [0, 0.7, 17.3, 44.9, 45.4, 89, 231])
def test_the_heading_is_that_of_the_walls_despite_strays(degrees):
    rng = np.random.default_rng(0)
    xyz = np.r_[rng.uniform(-900, 900, (60, 3)), box(degrees, rng)] + np.array([4e5, 6e6, 0])
    assert abs((np.degrees(wall_heading(xyz, 0.05)) - degrees + 45) % 90 - 45) < 0.5


def test_a_field_and_a_round_tower_have_no_heading():
    rng = np.random.default_rng(0)
    field, angles = rng.uniform(0, 5, (20_000, 3)), rng.uniform(0, 2 * np.pi, 20_000)
    assert wall_heading(field, 0.05) is None
    assert wall_heading(np.c_[2 * np.cos(angles), 2 * np.sin(angles), field[:, 2]], 0.05) is None


@pytest.mark.parametrize("count", [1, 2, 500])
def test_points_in_one_place_have_none(count):
    assert wall_heading(np.ones((count, 3)), 0.05) is None


@pytest.mark.parametrize(("augment", "aligned"), [(None, 8), (Augment(flip=True), 8), (Augment(askew=1.0), 0)])
def test_an_aligned_crop_has_its_walls_along_the_axes(augment, aligned):
    scene = Scene.of(RawScene(box(30, np.random.default_rng(1), noise=0), {}))
    cropper = Cropper(Cropping(size=20, voxel=0.05, points=20_000, align=True), ())
    crops = [
        cropper.cut(scene, np.arange(len(scene)), np.zeros(3), np.random.default_rng(seed), augment)
        for seed in range(8)
    ]
    assert sum(np.allclose(np.sort(np.ptp(crop.xyz[:, :2], axis=0)), [3, 5], atol=0.04) for crop in crops) == aligned


def test_chroma_keeps_grey_apart_from_tint():
    greys = np.linspace(0, 1, 5)[:, None].repeat(3, axis=1)
    np.testing.assert_allclose(as_chroma(greys - 0.5), (greys - 0.5) * [1, 0, 0], atol=1e-12)
    wood, in_shade, moss = as_chroma(np.array([[0.7, 0.6, 0.5], [0.49, 0.42, 0.35], [0.55, 0.7, 0.55]]) - 0.5)
    assert in_shade[1] == pytest.approx(wood[1], rel=0.1) and wood[1] > 0.25 and moss[2] > 0.25
    assert (wood[2], moss[1]) == pytest.approx((0, 0))


def test_rare_classes_get_their_share_of_the_centres(tmp_path):
    rng, counts = np.random.default_rng(0), np.array([30_000, 3000, 400, 3])
    for name, kept in (("plain", [1, 1, 0, 0]), ("rich", [1, 1, 1, 1])):
        codes = np.repeat([1, 2, 3, 4], counts * kept)
        xyz = rng.uniform(0, 1, (len(codes), 3)) + 10 * codes[:, None]  # A crop has one class.
        iaf_jax.write(tmp_path / f"{name}.ply", iaf_jax.Cloud(dict(zip("xyz", xyz.T, strict=True)) | {"label": codes}))
    keys = {"data.root": str(tmp_path), "data.holdout": 0.0, "crop.rare": 1.0, "crop.size": 0.1, "crop.align": False}
    settings = replace(load_settings("custom", keys), augment=Augment())
    sampler = Sampler(open_dataset(settings.data), settings, Cropper(settings.crop, ()))
    shares = np.bincount([sampler.example(step, 0).labels[0] for step in range(400)], minlength=4) / 400
    weights = (counts[:3] * [2, 2, 1] / 66_403 + 0.002) ** -0.5
    np.testing.assert_allclose(shares, [*weights / weights.sum(), 0], atol=0.05)


def test_only_the_class_in_the_middle_is_repainted_and_keeps_its_shading(tmp_path):
    rng, codes = np.random.default_rng(0), np.repeat([1, 2], [3000, 600])
    shade = rng.choice([0.6, 1.0], len(codes))
    rgb = (np.where(codes[:, None] == 1, 120, [200, 40, 40]) * shade[:, None]).astype("u1")
    columns = zip(["x", "y", "z", "red", "green", "blue"], [*rng.uniform(0, 1, (3, len(codes))), *rgb.T], strict=True)
    iaf_jax.write(tmp_path / "scan.ply", iaf_jax.Cloud(dict(columns) | {"label": codes}))
    keys = {"data.root": str(tmp_path), "data.holdout": 0.0, "crop.rare": 1.0, "crop.colors": "unit"}
    settings = replace(load_settings("custom", keys), augment=Augment(color_jitter=0, repaint=1.0))
    dataset, grey_reds = open_dataset(settings.data), 0
    sampler, stored = (
        Sampler(dataset, settings, Cropper(settings.crop, ("rgb",))),
        dataset.train[0].open().points["rgb"],
    )
    for crop, labels, *_ in (sampler.example(step, 0) for step in range(20)):
        before = stored[crop.rows] / 255
        (painted,) = np.unique(labels[np.abs(crop.features - before).max(axis=1) > 1e-6])
        own = labels == painted
        assert np.corrcoef(crop.features[own].sum(axis=1), before[own].sum(axis=1))[0, 1] > 0.99
        grey_reds += np.ptp(crop.features[labels == 1].mean(axis=0)) < 0.12
    assert grey_reds > 6
