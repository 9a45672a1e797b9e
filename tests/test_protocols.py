from collections import Counter

import numpy as np
import pytest

from iaf_jax.data.dataset import open_dataset
from iaf_jax.data.scene import RawScene, Scene
from iaf_jax.inference.evaluation import first_of_each_voxel
from iaf_jax.inference.model import Model
from iaf_jax.inference.protocols import PAPERS, Coverage, Windows
from iaf_jax.inputs import augment
from iaf_jax.inputs.buckets import Picker, calibrate, smallest_fitting
from iaf_jax.inputs.crops import Cropper
from iaf_jax.inputs.feed import Feed
from iaf_jax.inputs.sampler import Sampler
from iaf_jax.settings.configs import load_settings
from iaf_jax.settings.presets import model_names, preset
from iaf_jax.settings.schema import Cropping, Eval
from iaf_jax.storage.run_folder import Manifest
from iaf_jax.training.ladders import with_ladders
from tests.helpers import write_scan

_arm = np.random.default_rng(0).uniform(0, [12, 2, 1], (4000, 3))
L_SHAPE = np.r_[_arm, _arm[:, [1, 0, 2]], [[500, 500, 0]]]


def votes_per_point(kind, xyz, cropping, **options):
    scene, protocol = Scene.of(RawScene(xyz, {})), PAPERS.get(kind, Coverage)(Cropper(cropping, ()), Eval(**options))
    crops = [crop for job in protocol.plan(scene) for crop in job()]
    voters = np.concatenate([crop.members[protocol.weights(crop)[crop.slots] > 0] for crop in crops])
    return np.bincount(voters, minlength=len(scene)), crops


def test_the_papers_protocol_puts_400_columns_over_a_point():
    counts, _ = votes_per_point(
        "columns", np.random.default_rng(0).uniform(0, 2.5, (8000, 3)), Cropping(replace="never")
    )
    assert counts.max() == 400 and counts.min() >= 100


@pytest.mark.parametrize("votes", [1, 3])
@pytest.mark.parametrize(
    "cropping", [Cropping(replace="never"), Cropping(size=6, voxel=0.15, points=900, keep="nearest")]
)
def test_coverage_reaches_every_point_and_skips_empty_space(votes, cropping):
    counts, crops = votes_per_point("coverage", L_SHAPE, cropping, votes=votes)
    assert counts.min() >= votes and len(crops) < 80 * votes
    assert max(len(crop.xyz) for crop in crops) <= cropping.points


@pytest.mark.parametrize(
    ("kind", "cropping", "options"),
    [
        ("blocks", Cropping(size=1.5, points=256), {"stride": 0.75}),
        ("passes", Cropping(size=1000, voxel=0.3, points=700, keep="nearest"), {}),
        ("whole", Cropping(voxel=0.3, keep="nearest"), {}),
        ("spheres", Cropping(shape="sphere", size=2.4, voxel=0.1, keep="nearest"), {"sphere_votes": 3}),
    ],
)
def test_each_papers_protocol_gives_every_point_a_vote(kind, cropping, options):
    counts, crops = votes_per_point(kind, L_SHAPE, cropping, **options)
    assert counts.min() >= 1 and max(len(crop.xyz) for crop in crops) <= cropping.points
    if kind == "blocks":
        assert all(len(crop.xyz) == 256 and np.ptp(crop.xyz[:, :2], axis=0).max() < 1.501 for crop in crops)
    if kind == "whole":
        assert len(crops) == 1 and counts.max() == 1


def test_points_that_share_a_voxel_share_its_input():
    scene = Scene.of(RawScene(L_SHAPE[:3000], {}))
    cropper, xyz = Cropper(Cropping(voxel=0.4, keep="nearest"), ()), scene.points["xyz"]
    crop = cropper.cut(scene, np.arange(3000), xyz[0], np.random.default_rng(0))
    assert len(np.unique(np.floor(crop.xyz / 0.4), axis=0)) == len(crop.xyz) < 1000
    moved = xyz[crop.members] - xyz[crop.rows[0]] + crop.xyz[0]
    np.testing.assert_array_equal(np.floor(moved / 0.4), np.floor(crop.xyz[crop.slots] / 0.4))


def test_voxel_accuracy_reads_each_voxels_first_point():
    xyz, firsts = L_SHAPE[:3000], {}
    for row, cell in enumerate(np.ceil((xyz - xyz.min(axis=0)) / 0.484)):
        firsts.setdefault(tuple(cell), row)
    scene = Scene.of(RawScene(xyz, {}))
    assert set(scene.points["row"][first_of_each_voxel(scene, 0.484)]) == set(firsts.values())


@pytest.mark.parametrize("recipe", ["s3dis", "scannet"])
@pytest.mark.parametrize("name", [name for name in model_names() if "refl" not in name and "small" not in name])
def test_every_augmentation_survives_black_and_a_far_stray(name, recipe):
    settings = preset(name, recipe).augment
    for seed in range(12):
        rng = np.random.default_rng(seed)
        rgb = augment.recolor(np.zeros((50, 3), np.float32), settings, rng)
        assert ((rgb >= 0) & (rgb <= 1)).all()
    moved = augment.move(L_SHAPE, settings, rng)
    lengths = [np.linalg.norm(xyz, axis=1) for xyz in (moved, L_SHAPE)]
    np.testing.assert_allclose(*lengths, rtol=settings.scale + 0.01, atol=1.5)


def test_a_ladder_follows_the_clusters_in_the_sample():
    sample = [(100, 30)] * 10 + [(1000, 240), (990, 260)] * 5  # Parting the last two would save under 1%.
    assert calibrate(sample, 4) == ((100, 30), (1000, 260))
    assert calibrate(sample, 1) == ((1000, 260),)
    assert smallest_fitting(calibrate(sample, 4), (90, 31)) == (1000, 260)


def test_rooms_of_many_sizes_train_in_four_buckets_with_little_padding(tmp_path):
    rng = np.random.default_rng(0)
    for number, area in enumerate(rng.lognormal(2.5, 0.55, 45)):  # The largest is about ten times the smallest.
        xyz = rng.uniform(0, [area**0.5, area**0.5, 0.02], (int(area * 400), 3))
        write_scan(tmp_path / f"{number}.ply", xyz, label=np.ones(len(xyz), np.uint8))
    settings = load_settings("custom:minkunet18", {"data.root": str(tmp_path), "crop.voxel": 0.1, "crop.size": 99})
    dataset = open_dataset(settings.data)
    manifest = with_ladders(Manifest(dataset.classes, (), {}), settings, dataset)
    model = Model.of(settings, manifest)
    feed = Feed(Sampler(dataset, settings, model.cropper), model.batcher, manifest.training_ladder, 6)
    steps = [feed.examples(step, range(6)) for step in range(30)]
    used = sum(sum(model.batcher.sizes(example.crop.xyz)) for _, examples in steps for example, _ in examples)
    assert 1 < len({bucket for bucket, _ in steps}) <= 4 and len(manifest.inference_ladder) <= 4
    assert used / sum(6 * sum(bucket) for bucket, _ in steps) > 0.75

    huge = Scene.of(RawScene(rng.uniform(0, [20, 20, 0.02], (40_000, 3)), {}))
    parts = [crop for job in model.protocol().plan(huge) for crop, _ in model.prepare(job)]
    assert len(parts) > 1 and len(np.unique(np.concatenate([crop.members for crop in parts]))) == len(huge)


def test_a_roomier_bucket_serves_until_another_program_pays():
    small, large = ladder = (10, 5), (300_010, 5)
    pick = Picker(ladder, waste := Counter())
    assert [pick(sizes) for sizes in [large, *[small] * 5, (10, 6)]] == [large] * 4 + [small] * 2 + [None]
    assert [*map(Picker(ladder, waste), (large, small))] == [large, small]  # The next scan has both programs.


def test_a_point_trusts_the_window_of_its_own_square_most():
    scene = Scene.of(RawScene(np.random.default_rng(0).uniform(0, [3.9, 1.9, 1], (3000, 3)), {}))
    windows = Windows(Cropper(Cropping(voxel=0.001), ()), Eval(window=2.0, margin=0.3))
    weights = np.zeros((2, len(scene)))
    for (crop,), own in zip((job() for job in windows.plan(scene)), weights, strict=True):
        own[crop.rows] = windows.weights(crop)
    x, y, _ = scene.points["xyz"].T
    shared = weights.all(axis=0) & (abs(x - 2) > 0.05) & (abs(y - 1) < 0.8)
    assert shared.sum() > 400
    np.testing.assert_array_equal(weights.argmax(axis=0)[shared], x[shared] > 2)
