from functools import partial

import jax
import numpy as np
import pytest
from msgspec.structs import replace

import iaf_jax
from iaf_jax import ops
from iaf_jax.data.dataset import open_dataset
from iaf_jax.data.ground import elevation
from iaf_jax.data.scene import RawScene, Scene
from iaf_jax.inference.blending import Blend
from iaf_jax.inference.export import export_bucket
from iaf_jax.inference.segmenter import Segmenter
from iaf_jax.inputs.batches import NO_KEY, Batcher, initial_variables
from iaf_jax.inputs.crops import Crop, Cropper
from iaf_jax.inputs.examples import Example, overlaid
from iaf_jax.inputs.sampler import Sampler
from iaf_jax.main import main
from iaf_jax.models import build_network
from iaf_jax.models.contract import Output
from iaf_jax.models.lean.blocks import local_shape
from iaf_jax.models.lean.recipes import LeanOptions
from iaf_jax.settings.configs import load_settings
from iaf_jax.settings.schema import Augment, Cropping, Optimizer, Settings, Train
from iaf_jax.training.losses import loss_share, tilted
from iaf_jax.training.step import initial_state, update
from tests.helpers import TINY_LEAN, assert_trees_close, cloud_of_kind

TINY = LeanOptions(voxel=0.3, widths=(8, 8), blocks=(1, 1), neighbors=(6, 6))


@pytest.mark.parametrize("k", [1, 2, 8, 13])
def test_neighbor_max_and_its_gradient_equal_loops(k):
    rng = np.random.default_rng(k)
    x, index = rng.normal(size=(40, 5)).astype("f4") - [0, 9, -9, 0, 0], rng.integers(40, size=(30, k), dtype="i4")
    x, cotangent, want = x.astype("f4"), rng.normal(size=(30, 5)).astype("f4"), np.zeros((40, 5))
    for row, column in np.ndindex(30, 5):
        want[index[row, x[index[row], column].argmax()], column] += cotangent[row, column]
    value, backward = jax.vjp(jax.jit(lambda x: ops.neighbor_max(x, index)), x)
    np.testing.assert_array_equal(value, x[index].max(axis=1))
    np.testing.assert_allclose(backward(cotangent)[0], want, atol=1e-5)


@pytest.mark.parametrize("kind", ["random", "duplicates", "planar", "uneven"])
def test_levels_neighbours_and_shapes_equal_brute_force(kind):
    xyz = cloud_of_kind(kind, 300, np.random.default_rng(0))
    network = build_network(replace(TINY, voxel=0.5, neighbors=(27, 5)), 3)
    geometry = network.geometry(xyz, np.ones(300, bool), NO_KEY, (300, 300))
    fine, coarse = geometry.levels
    np.testing.assert_array_equal(np.floor(fine.xyz[geometry.rows] * 2), np.floor(xyz * 2))
    for level, unit, k in ((fine, 0.5, 27), (coarse, 1.0, 5)):
        cells, shapes = (
            np.floor(xyz[level.source[level.valid]] / unit),
            local_shape(jax.tree.map(lambda x: x[None], level), unit)[0],
        )
        assert len(cells) == len(np.unique(np.floor(xyz / unit), axis=0))
        for row, cell in enumerate(cells):
            near, apart = level.neighbors.index[row][level.neighbors.valid[row]], np.abs(cells - cell)
            assert near[0] == row and len(set(near)) == len(near) and apart[near].max() <= 1
            assert list(apart[near].sum(axis=1)) == sorted(apart[apart.max(axis=1) <= 1].sum(axis=1))[:k]
            offsets = (level.xyz[near] - level.xyz[row]) / unit
            spread = np.cov(offsets.T, bias=True)[np.tril_indices(3)]
            np.testing.assert_allclose(shapes[row], [2 * len(near) / k, *2 * offsets.mean(0), *4 * spread], atol=1e-4)
    for row in np.flatnonzero(coarse.valid):
        children = np.flatnonzero(fine.valid & (fine.up.index[:, 0] == row))
        assert sorted(coarse.down.index[row][coarse.down.valid[row]]) == list(children)
        np.testing.assert_allclose(coarse.xyz[row], fine.xyz[children].mean(axis=0), rtol=1e-5, atol=1e-6)


def test_elevation_follows_a_slope_and_ignores_a_table_and_a_stray():
    xyz = np.random.default_rng(0).uniform(0, 30, (40_000, 3))
    on_table = (np.abs(xyz[:, :2] - 15) < 0.8).all(axis=1)
    xyz[:, 2] = 0.05 * xyz[:, 0] + 0.8 * on_table
    xyz[0, 2] = -50
    np.testing.assert_allclose(elevation(xyz)[1:], 0.8 * on_table[1:], atol=0.05 * 3.5)


def test_where_a_crop_lies_changes_little_even_in_bfloat16():
    network, batch = tiny_batch()
    variables = initial_variables(network, batch, 0)
    moved = tuple(level._replace(xyz=level.xyz + 60) for level in batch.geometry.levels)
    want = network.apply(variables, batch.features, batch.geometry, False).logits[batch.geometry.levels[0].valid]
    got = build_network(TINY, 3, "bfloat16").apply(
        variables, batch.features, batch.geometry._replace(levels=moved), False
    )
    np.testing.assert_allclose(got.logits[moved[0].valid], want, atol=0.02)


def tiny_batch():
    xyz, network = np.random.default_rng(0).uniform(-1, 1, (80, 3)).astype("f4"), build_network(TINY, 3)
    batcher, labels = Batcher(network, 3), np.where(xyz[:, 1] > 0.7, -1, xyz[:, 0] > 0).astype("i4")
    return network, batcher.stack([batcher.pad(xyz, xyz, (90, 90), labels)], 1)


def test_the_dice_loss_equals_its_formula_over_the_classes_present():
    network, batch = tiny_batch()
    logits, level = np.random.default_rng(1).normal(size=(1, 90, 3)).astype("f4"), batch.geometry.levels[0]
    loss = partial(loss_share, network, Output(logits, logits, {}, 0, {}), batch.geometry, batch.labels, np.ones(3))
    truth = np.where(level.valid[0], batch.labels[0, level.source[0]], -1)
    chances, truth = np.asarray(jax.nn.softmax(logits[0]))[truth >= 0], truth[truth >= 0]
    scores = [2 * chances[truth == c, c].sum() / (chances[:, c].sum() + (truth == c).sum()) for c in (0, 1)]
    assert loss(Train(steps=1, dice=2)) - loss() == pytest.approx(2 * (1 - np.mean(scores)), rel=1e-4)


def test_the_unbiased_weighted_loss_is_least_at_the_true_frequencies():
    (network, batch), weights = tiny_batch(), np.array([1, 6, 3], "f4")
    level = batch.geometry.levels[0]
    counts = np.bincount(batch.labels[0, level.source[level.valid]] + 1, minlength=4)[1:]

    def loss(logits, adjust):
        logits = jax.numpy.broadcast_to(logits, (1, 90, 3))
        return loss_share(network, adjust(Output(logits, logits, {}, 0, {})), batch.geometry, batch.labels, weights)

    slope = partial(jax.grad(loss), np.log(counts + 1e-9).astype("f4"))
    assert np.abs(slope(partial(tilted, class_weights=weights))).max() < 1e-5 < 0.1 < np.abs(slope(lambda x: x)).max()


def test_averaged_weights_are_the_moving_average_of_the_plain_run():
    (network, batch), runs = tiny_batch(), []
    for average in (0, 0.75):
        optimizer = Optimizer(kind="sgd", rate=0.05, average=average)
        settings = Settings(name="", model=TINY, train=Train(steps=1), optimizer=optimizer)
        states = [jax.jit(partial(initial_state, network, settings))(batch, 0)]
        step = jax.jit(partial(update, network, settings))
        for _ in range(3):
            states.append(step(states[-1], batch, np.ones(3, "f4"), 0)[0])
        runs.append([state.variables["params"] for state in states])
    want = jax.tree.map(lambda a, b, c, d: ((a * 0.75 + b / 4) * 0.75 + c / 4) * 0.75 + d / 4, *runs[0])
    assert_trees_close(runs[1][-1], want, atol=1e-5)


@pytest.fixture(scope="module")
def lean_run(rooms, tmp_path_factory):
    keys = TINY_LEAN | {"data.root": rooms, "train.steps": 80, "train.validations": 1, "eval.ipbm.enabled": False}
    workdir = tmp_path_factory.mktemp("lean")
    assert main(["--config=custom", f"--workdir={workdir}", *(f"--config.{k}={v}" for k, v in keys.items())]) == 0
    return workdir


def test_a_mixed_crop_keeps_each_points_label(lean_run, rooms):
    segmenter = Segmenter.load(lean_run)
    settings = replace(segmenter.model.settings, augment=Augment(mix=1.0))
    dataset = open_dataset(settings.data)
    example, scenes = (
        Sampler(dataset, settings, segmenter.model.cropper).example(0, 0),
        {s.name: s for s in dataset.train},
    )
    halves = zip(example.scene.split(" + "), np.split(example.crop.rows, 2), strict=True)
    codes = np.concatenate([scenes[name].open().points["code"][rows] for name, rows in halves])
    np.testing.assert_array_equal(example.labels, dataset.classes.numbers(codes))
    np.testing.assert_allclose(*(half[:, :2].mean(axis=0) for half in np.split(example.crop.xyz, 2)), atol=1e-4)


def test_mixed_crops_keep_their_supplied_regions_apart():
    rows, regions = np.arange(3), np.array([0, 0, 1])
    example = Example(Crop(np.eye(3, dtype="f4"), np.eye(3), rows, rows * 1.0, rows, rows, regions), rows, NO_KEY, "")
    mixed = overlaid(example, example, Cropper(Cropping(points=8), ("region",)))
    assert mixed.crop.regions.tolist() == [0, 0, 2, 1, 1, 3]


def test_windows_label_as_well_as_crops_and_tiles_as_the_whole(lean_run, rooms):
    cloud = iaf_jax.read(rooms / "val/room_0.ply")
    truth = cloud.fields["label"]

    def labels(**keys):
        return Segmenter.load(lean_run, overrides=keys).predict(cloud.xyz, cloud.rgb).labels

    by_crops, by_windows = labels(**{"eval.window": None}), labels(**{"eval.window": 1.0})
    assert (by_crops == truth).mean() > np.bincount(truth).max() / len(truth) + 0.2
    assert min((labels() == truth).mean(), (by_windows == truth).mean()) > (by_crops == truth).mean() - 0.05
    for share, cuts_windows_short in ((0.6, False), (0.1, True)):
        tiled = labels(**{"eval.window": 1.0, "eval.memory_gb": share * len(truth) * 500 / 2**30})
        assert (tiled == by_windows).mean() > 0.8 if cuts_windows_short else (tiled == by_windows).all()


def test_an_export_takes_plain_colours(lean_run, rooms):
    segmenter, cloud = Segmenter.load(lean_run), iaf_jax.read(rooms / "val/room_0.ply")
    scene, bucket = Scene.of(RawScene(cloud.xyz, {"rgb": cloud.rgb})), segmenter.model.manifest.training_ladder[0]
    crop = segmenter.model.cropper.cut(scene, np.arange(100), np.zeros(3), np.random.default_rng(0))
    ((_, want),), count = segmenter.run([lambda: [crop]]), len(crop.rows)
    plain = segmenter.model.batcher.pad(crop.xyz, (scene.points["rgb"][crop.rows] / 255 - 0.5).astype("f4"), bucket)
    got, _ = export_bucket(segmenter, bucket).call(plain.xyz, plain.features, plain.valid)
    np.testing.assert_allclose(got[:count], want["log_probabilities"][:count], atol=1e-3)


def test_a_point_between_two_voxels_gets_their_mix():
    xyz = np.array([[0.5, 0.5, 0.5], [1.5, 0.5, 0.5], [0.99, 0.5, 0.5], [9.5, 0.5, 0.5]])
    rows, chances = np.array([0, 1, 3]), np.array([[0.6, 0.4], [0.1, 0.9], [0.8, 0.2]], np.float32)
    blend = Blend(xyz, 2, 1.0)
    results = {"log_probabilities": np.log(chances), "neighbors": np.array([[0, 1, -1], [1, 0, -1], [2, -1, -1]])}
    blend.add(Crop(xyz[rows], None, rows, None, np.arange(4), np.array([0, 1, 0, 2])), results, np.ones(3))
    weights = 1 / (0.6**2 + (xyz[:3, :1] - xyz[:2, 0]) ** 2) ** 2
    want = np.r_[weights @ chances[:2] / weights.sum(axis=1, keepdims=True), chances[2:]]
    labels, confidence, *_ = blend.count()
    assert labels.tolist() == [0, 1, 1, 0]
    np.testing.assert_allclose(confidence, want.max(axis=1), rtol=1e-5)


def test_the_defaults():
    names = [load_settings(config).name for config in ("custom", "demo", "s3dis", "scannet")]
    assert names == ["lean_small", "lean_small", "iaf_net", "iaf_net"]
