"""Every model name keeps the model contract.

Each is cut down to two or three thin levels with its switches left as they are. Names that differ only in
size then come out the same, and are checked once.
"""

import re
from functools import cache, partial

import jax
import numpy as np
import pytest
from msgspec.structs import replace

from iaf_jax.inputs.batches import Batcher, geometry_of
from iaf_jax.models import build_network, memory
from iaf_jax.runtime import devices
from iaf_jax.settings.presets import model_names, preset
from iaf_jax.settings.schema import Optimizer, Settings, Train
from iaf_jax.storage.checkpoints import Checkpoints
from iaf_jax.training.step import compile_update, initial_state, update
from tests.helpers import assert_trees_close, cloud_of_kind

CLASSES = 3
SIZES = {
    "iaf_net": {"widths": (8, 8), "neighbors": ((4, 6), (4,)), "aux_weights": (0.1, 0.1)}
    | {"context_level": 1, "tau": 4, "dropout": 0.5, "spacing": 0.2},
    "lean": {"voxel": 0.2, "widths": (8, 8), "blocks": (1, 2), "neighbors": (6, 6), "tau": 4, "flatness": True},
    "minkunet": {"voxel": 0.2, "widths": (8, 6), "blocks": (1, 1), "stem_width": 4}
    | {"stem_kernel": 5, "momentum": 0.9},
    "point_transformer": {
        "widths": (8, 8),
        "blocks": (0, 1),
        "neighbors": (4, 5),
        "share": 2,
        "spacing": 0.2,
    },
    "kpconv": {"voxel": 0.2, "widths": (8, 12), "blocks": (1, 1), "neighbors": (6, 6), "momentum": 0.9},
    "refl": {"size": 16, "layers": 1, "width": 8, "heads": 2, "position_range": 2, "position_step": 0.5},
}
FULLEST = {"kpconv": {"deformable_levels": 1}, "lean": {"drop_path": 0.1}}  # The form that the region module wraps.


def miniature(options):
    if options.kind == "refl":
        ours = options.backbone.kind == "lean"  # The module's two forms know nothing of the backbone.
        fullest = replace(miniature(options.backbone), **FULLEST.get(options.backbone.kind, {}))
        options = replace(options, backbone=fullest, shapes=ours, fuse_norm=not ours)
    if options.kind == "kpconv":
        options = replace(options, deformable_levels=min(options.deformable_levels, 1))
    if options.kind == "lean":
        options = replace(options, aux_weights=(0.1, 0.1) * options.focalisation)
    return replace(options, **SIZES[options.kind])


def batch_of(network, spare, geometry, size):
    """A full cloud, a short one with duplicates and no labels, and a single point. Padding is NaN."""
    rng, batcher, clouds = np.random.default_rng(0), Batcher(network, 3, geometry), []
    points = rng.uniform(-1, 1, (120, 3)).astype(np.float32)
    for number, xyz in enumerate([points, points[rng.integers(30, size=45)], points[:1]]):
        labels = None if number == 1 else (xyz[:, 0] > 0).astype(np.int32) + (xyz[:, 2] > 0.5)
        cloud = batcher.pad(xyz, xyz, (120 + spare, 120 + spare), labels, np.array([number, 7], np.uint32))
        poisoned = np.where(cloud.valid[:, None], cloud.xyz, np.nan)
        clouds.append(cloud.replace(xyz=poisoned, features=poisoned))
    return batcher.stack(clouds, size)


@cache
def check_contract(options, scratch):
    network, weights = build_network(options, CLASSES), np.ones(CLASSES, np.float32)
    # With plain SGD, equal weights after a step mean equal gradients.
    settings = Settings(model=None, train=Train(steps=1), optimizer=Optimizer(kind="sgd", rate=0.03))
    tight, roomy = batch_of(network, 0, "host", 3), devices.shard(batch_of(network, 40, "host", 4))
    fresh = jax.device_get(jax.jit(partial(initial_state, network, settings))(tight, 0))
    # Norms that start at zero would hide the layers before them.
    fresh = fresh._replace(variables=jax.tree.map(lambda x: np.where(x == 0, 0.1, x).astype(x.dtype), fresh.variables))

    on_one = jax.jit(partial(update, network, settings))
    want = on_one(fresh, tight, weights, 0)
    assert want[1].finite and want[1].gradient_norm > 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "_MOST_VALUES_KEPT", 0)  # Rebuilding in the backward pass must change nothing either.
        assert_trees_close(compile_update(network, settings)(fresh, roomy, weights, 0), want, atol=2e-4, rtol=1e-3)

    state = want[0]
    for _ in range(25):
        state, metrics = on_one(state, tight, weights, 0)
    assert metrics.loss < 0.85 * want[1].loss

    folder = scratch / str(hash(options))
    with Checkpoints(folder, writable=True) as checkpoints:
        checkpoints.save(1, *state, {})
    with Checkpoints(folder) as checkpoints:
        restored = checkpoints.restore(1, **state._asdict())
    assert_trees_close((restored.variables, restored.optimizer), tuple(state), rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", model_names())
def test_padding_and_devices_change_nothing_the_loss_falls_and_checkpoints_return(name, tmp_path_factory):
    check_contract(miniature(preset(name).model), tmp_path_factory.getbasetemp())


@pytest.mark.parametrize("name", ["iaf_net", "lean", "minkunet18", "point_transformer", "kpconv_deformable"])
def test_the_device_finds_the_hosts_geometry(name):
    network = build_network(miniature(preset(name).model), CLASSES)
    want = batch_of(network, 8, "host", 4).geometry
    got = jax.jit(partial(geometry_of, network))(batch_of(network, 8, "device", 4))
    # The two may order ties differently: the second cloud's duplicates, and the two parents of a barycentre.
    got, want = jax.tree.map(lambda x: np.delete(x, 1, axis=0), (got, want))
    for geometry in (got, want):
        if down := geometry.levels[1].down:
            down.index.sort()
    assert_trees_close(got, want, atol=1e-4)


@pytest.mark.parametrize("name", ["lean", "refl_minkunet18"])
@pytest.mark.parametrize("kind", ["random", "duplicates", "uneven"])
def test_a_surveyed_cloud_is_voxelised_once_and_gets_the_same_geometry(name, kind, monkeypatch):
    batcher = Batcher(build_network(miniature(preset(name).model), CLASSES), 3, "host")
    xyz = cloud_of_kind(kind, 200, np.random.default_rng(0))
    want, survey = batcher.pad(xyz, xyz, (230, 210)), batcher.survey(xyz)
    assert survey.sizes == batcher.sizes(xyz)
    monkeypatch.setattr("iaf_jax.ops.voxels.sort_cells", None)
    assert_trees_close(batcher.pad(xyz, xyz, (230, 210), survey=survey), want, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["iaf_net", "lean_iaf", "refl_minkunet18", "point_transformer", "kpconv_deformable"])
def test_bfloat16_stays_close_to_float32(name):
    results = []
    for dtype in ("float32", "bfloat16"):
        network = build_network(miniature(preset(name).model), CLASSES, dtype)
        batch, settings = batch_of(network, 0, "host", 3), preset("iaf_net")
        state = results[0][0] if results else jax.jit(partial(initial_state, network, settings))(batch, 0)
        results.append((state, *jax.jit(partial(update, network, settings))(state, batch, np.ones(CLASSES, "f4"), 0)))
    (_, _, exact), (_, stepped, rounded) = results
    assert 0 < abs(rounded.loss / exact.loss - 1) < 0.03 and abs(rounded.gradient_norm / exact.gradient_norm - 1) < 0.3
    assert {x.dtype for x in jax.tree.leaves(stepped.variables)} == {np.dtype("float32")}


@cache
def check_lowering(options, optimizer):
    network, settings = build_network(options, CLASSES), replace(preset("iaf_net"), optimizer=optimizer)
    batch = batch_of(network, 8, "device", 4)
    state = jax.eval_shape(partial(initial_state, network, settings), batch, 0)
    program = jax.export.export(jax.jit(compile_update(network, settings)), platforms=("cuda", "tpu"))
    text = program(state, devices.shard(batch), np.ones(CLASSES, "f4"), 0).mlir_module()
    assert "stablehlo.all_reduce" in text and not re.search(r"stablehlo\.all_gather|@\w*callback|host_transfer", text)


@pytest.mark.slow
@pytest.mark.parametrize("name", model_names())
def test_the_training_step_lowers_for_gpu_and_tpu_with_no_callback_or_all_gather(name, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # So that it takes an accelerator's branches.
    check_lowering(miniature(preset(name).model), Optimizer(kind=preset(name).optimizer.kind))
