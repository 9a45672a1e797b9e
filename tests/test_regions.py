import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from iaf_jax import ops
from iaf_jax.models.contract import Level
from iaf_jax.models.norm import Mode
from iaf_jax.models.regions.attention import RegionBlock, region_attention, table_rows
from iaf_jax.models.regions.network import RegionModule, region_shapes
from iaf_jax.settings.configs import load_settings
from tests.helpers import cloud_of_kind, with_padding


def looped_regions(xyz, group, size):
    regions, count = np.zeros(len(xyz), int), 0
    for value in np.unique(group):
        points = xyz[group == value].astype(float)
        gaps = [np.square(points - points[0]).sum(axis=1)]
        while size and len(gaps) < len(points) // size:
            gaps.append(np.square(points - points[np.min(gaps, axis=0).argmax()]).sum(axis=1))
        regions[group == value] = count + np.argmin(gaps, axis=0)
        count += len(gaps)
    return regions


@pytest.mark.parametrize("size", [20, None])
@pytest.mark.parametrize("kind", ["random", "duplicates", "identical", "lattice"])
@pytest.mark.parametrize("shares", [(0.6, 0.02, 0, 0.38), (0, 0, 1, 0)], ids=["a small class", "one class"])
def test_extraction_equals_a_plain_loop(size, kind, shares, lowering):
    rng = np.random.default_rng(0)
    xyz, valid = with_padding(cloud_of_kind(kind, 300, rng), 350, rng)
    group = rng.choice(4, 350, p=shares)
    got = np.asarray(ops.extract_regions(xyz, group, valid, size=size, groups=4))
    np.testing.assert_array_equal(got[valid], looped_regions(xyz[valid], group[valid], size))
    assert (got[~valid] == 4 + (350 // size if size else 0)).all()


def test_extraction_that_skips_tiles_equals_the_loop(lowering):
    rng = np.random.default_rng(1)
    xyz, valid = with_padding(np.round(cloud_of_kind("random", 11_000, rng) * 30), 12_000, rng)
    group = rng.choice(5, 12_000, p=(0.4, 0.001, 0, 0.3, 0.299))
    got = np.asarray(ops.extract_regions(xyz, group, valid, size=25, groups=5))
    np.testing.assert_array_equal(got[valid], looped_regions(xyz[valid], group[valid], 25))
    assert (got[~valid] == 5 + 12_000 // 25).all()


@pytest.mark.parametrize("positions", [True, False])
def test_attention_equals_a_plain_loop(positions):
    rng, rows, step = np.random.default_rng(1), 10, 0.4
    (q, k, v), tables = (rng.normal(size=shape).astype(np.float32) for shape in ((3, 27, 2, 4), (3, 3, rows, 2, 4)))
    centers, valid = rng.uniform(0, 4, (27, 3)).astype(np.float32), np.arange(27) % 4 != 2
    extras = (tables, table_rows(centers, rows, step)) if positions else (None, None)
    got, weights = region_attention(jnp.stack([q, k, v]), valid, *extras)
    for i in range(27):
        logits, values = [], []
        for j in np.flatnonzero(valid):
            row = np.floor((centers[i] - centers[j] + 2) / step).clip(0, rows - 1).astype(int)
            for_q, for_k, for_v = positions * sum(tables[:, axis, row[axis]] for axis in range(3))
            logits.append((q[i] / 2 * k[j] + q[i] / 2 * for_q + k[j] * for_k).sum(axis=-1))
            values.append(v[j] + for_v)
        np.testing.assert_allclose(got[i], np.einsum("jh,jhd->hd", softmax(logits, axis=0), values), atol=1e-4)
        np.testing.assert_allclose(weights[i][valid], softmax(logits, axis=0).mean(axis=1), atol=1e-5)


def module_and_inputs(points, **changes):
    options = load_settings("scannet:refl_minkunet34c", {f"model.{key}": value for key, value in changes.items()}).model
    shapes = [(1, points, 96), (1, points, 20), (1, points, 3)]
    features, logits, xyz = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    module, inputs = RegionModule(options, Mode(False, jnp.float32, None)), (features, logits)
    inputs += (Level(xyz, jax.ShapeDtypeStruct((1, points), bool), None, None),)
    return module, jax.eval_shape(module.init, jax.random.key(0), *inputs), inputs


@pytest.mark.parametrize(("changes", "each"), [({}, 362_880), ({"position_range": 4, "layers": 5}, 593_280)])
def test_parameters_per_layer(changes, each):
    params = module_and_inputs(1000, **changes)[1]["params"]
    sizes = [sum(x.size for x in jax.tree.leaves(block)) for name, block in params.items() if name.startswith("block")]
    assert sizes == [each] * changes.get("layers", 3)


def test_a_fresh_module_repeats_its_backbones_prediction():
    module, rng = module_and_inputs(300, layers=1, positions=False)[0], np.random.default_rng(3)
    features, logits, xyz = (rng.normal(size=(1, 300, width)).astype(np.float32) for width in (96, 20, 3))
    inputs = (features, logits, Level(xyz, np.ones((1, 300), bool), None, None))
    np.testing.assert_array_equal(jax.jit(module.init_with_output)(jax.random.key(0), *inputs)[0][0], logits)


def test_a_200k_voxel_scene_needs_no_dense_matrix():
    module, variables, inputs = module_and_inputs(200_000)
    used = jax.jit(module.apply).lower(variables, *inputs).compile().memory_analysis().temp_size_in_bytes
    assert used < min(200_000 * 1020, 1020 * 1020 * 128) * 4 * 0.75


@pytest.mark.parametrize(
    ("changes", "count"),
    [({}, 10), ({"size": 400}, 4), ({"spatial": False}, 2), ({"semantic": False, "size": 400}, 5), ({"layers": 0}, 10)],
)
def test_the_ablation_switches_set_the_regions(changes, count):
    module, shapes, _ = module_and_inputs(2000, **{"layers": 1, "positions": False} | changes)
    variables = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes)
    level = Level(cloud_of_kind("random", 2000, np.random.default_rng(2))[None], np.ones((1, 2000), bool), None, None)
    logits = np.eye(20, dtype=np.float32)[np.arange(2000) % 2 * 7][None]
    views = jax.jit(module.apply)(variables, np.zeros((1, 2000, 96), np.float32), logits, level)[2]
    assert len(np.unique(views["regions"])) == count
    assert ("region_attention" in views) == (changes.get("layers") != 0)


def test_shapes_equal_numpys():
    rng, regions = np.random.default_rng(0), np.arange(60) % 4  # The last is padding.
    xyz, logits = rng.normal(size=(2, 60, 3)).astype("f4")
    offsets = xyz - np.stack([xyz[regions == each].mean(axis=0) for each in regions])
    for region, got in enumerate(region_shapes(offsets, logits, regions, 3)):
        spread = np.cov(xyz[regions == region].T, bias=True)
        variances, odds = 10 * np.diag(spread), softmax(logits[regions == region], axis=1).mean(axis=0)
        want = np.r_[variances, 10 * spread[np.triu_indices(3, 1)], 2 * odds, 0.3 * np.log(variances + 1e-3)]
        np.testing.assert_allclose(got, want, atol=1e-4)


def test_a_fresh_block_attends_to_what_is_near_and_learns_from_it_under_sgd():
    """Each region has to tell the mean value of those within a metre, which only positions can show it."""
    rng, block = np.random.default_rng(0), RegionBlock(2, 20, 0.2, Mode(True, jnp.float32, None))
    centers, x = rng.uniform(0, [6, 4, 1], (8, 40, 3)).astype("f4"), rng.normal(size=(8, 40, 8)).astype("f4")
    near = (np.linalg.norm(centers[:, :, None] - centers[:, None], axis=-1) < 1) & ~np.eye(40, dtype=bool)
    target = x + near @ x / np.maximum(near.sum(axis=-1, keepdims=True), 1)
    inputs = x, np.ones((8, 40), bool), jax.vmap(lambda each: table_rows(each, 20, 0.2))(centers)
    (_, weights), fresh = jax.jit(block.init_with_output)(jax.random.key(0), *inputs)
    assert weights[near].mean() > 2 * weights[~near].mean()

    def loss(variables):
        return jnp.square(block.apply(variables, *inputs)[0] - target).mean()

    def descend(_, variables):
        return jax.tree.map(lambda value, slope: value - 0.3 * slope, variables, jax.grad(loss)(variables))

    trained = jax.jit(lambda variables: loss(jax.lax.fori_loop(0, 150, descend, variables)))
    flat = {"params": fresh["params"] | {"tables": 0.02 * rng.normal(size=(3, 3, 20, 2, 4)).astype("f4")}}
    assert trained(fresh) < 0.9 * trained(flat)
