import jax
import jax.numpy as jnp
import numpy as np
import pytest
from msgspec.structs import replace
from scipy.spatial.distance import cdist
from scipy.special import softmax

from iaf_jax.inputs.batches import Batcher, initial_variables
from iaf_jax.models import build_network
from iaf_jax.models.lean.focus import nearby_attention
from iaf_jax.settings.presets import preset


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-3), ("bfloat16", 0.08)])
def test_nearby_attention_equals_its_formula_far_from_the_origin(dtype, tolerance):
    rng, valid = np.random.default_rng(0), np.arange(20) % 5 > 0
    queries, keys, values = (jnp.asarray(rng.normal(size=(rows, 4)), dtype) for rows in (50, 20, 20))
    at, places = (rng.uniform(20, 24, (rows, 3)).astype("f4") for rows in (50, 20))
    q, k, v = (np.asarray(x, float) for x in (queries, keys, values))
    weights = softmax(np.where(valid, q @ k.T - cdist(at, places, "sqeuclidean"), -np.inf), axis=1)
    got = jax.jit(nearby_attention)(queries, at, keys, values, places, valid)
    np.testing.assert_allclose(got, np.c_[weights @ v, weights @ places - at], atol=tolerance)


def test_every_level_mines_enough_and_a_crop_does_not_depend_on_its_batch():
    options = replace(preset("lean_iaf_small").model, widths=(8,) * 5, blocks=(0,) * 5)
    network, xyz = build_network(options, 3), np.random.default_rng(0).uniform(0, 3, (8192, 3)).astype("f4")
    xyz[np.arange(8192), np.arange(8192) % 3] = 0  # The corner of a room.
    batcher = Batcher(network, 3)
    clouds = [batcher.pad(xyz, colors, batcher.sizes(xyz)) for colors in (xyz, -xyz)]
    pair, alone = batcher.stack(clouds, 2), batcher.stack(clouds[:1], 2)
    variables = jax.jit(initial_variables, static_argnums=0)(network, batcher.template(), 0)
    run = jax.jit(network.apply, static_argnums=3)
    trained, labelled = (
        run(variables, pair.features, pair.geometry, True),
        run(variables, alone.features, alone.geometry, False),
    )
    np.testing.assert_allclose(labelled.logits[0], trained.logits[0], atol=1e-4)
    for level, tau in ((2, 16), (3, 4), (4, 4)):
        points, mined = pair.geometry.levels[level - 1].valid[0].sum(), trained.views[f"mined{level}"].valid[0].sum()
        assert 30 < points // tau - 1 <= mined <= points // tau
