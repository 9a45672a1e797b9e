import json
import sys
from functools import cache

import jax
import ml_dtypes
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from msgspec.structs import replace
from scipy.spatial import cKDTree

import iaf_jax
from iaf_jax.data.datasets.s3dis import CLASSES, NAMES
from iaf_jax.importing import iaf_net, import_weights
from iaf_jax.importing.files import Checkpoint, read_checkpoint
from iaf_jax.inference.model import Model
from iaf_jax.models.iaf_net.encoder import eigen_scale
from iaf_jax.ops import Indices
from iaf_jax.settings.configs import load_settings
from iaf_jax.settings.inheritance import as_fine_tuned
from iaf_jax.storage.run_folder import RunFolder
from iaf_jax.training.transfer import borrow_weights
from tests.checkpoints import authors_state, random_weights, renamer, save
from tests.golden import Golden, file_name
from tests.helpers import snapshot, write_scan

MINIATURES = {
    "iaf_net": {"widths": (8, 16), "neighbors": ((6,), (4,)), "aux_weights": (0.1, 0.1)},
    "point_transformer": {"widths": (8, 16), "blocks": (0, 0), "neighbors": (4, 4)},
    "kpconv": {"widths": (8, 16), "blocks": (1, 1), "neighbors": (6, 6)},
    "minkunet34c": {"widths": (4,) * 8, "blocks": (1, 0, 0, 0, 0, 0, 0, 1), "stem_width": 4},
}
ORDERS = {
    "iaf_net": "clutter ceiling floor wall beam column door window table chair sofa bookcase board",
    "point_transformer": "ceiling floor wall beam column window door table chair sofa bookcase board clutter",
    "kpconv": "ceiling floor wall beam column window door chair table bookcase sofa board clutter",
    "minkunet34c": "clutter beam board bookcase ceiling chair column door floor sofa table wall window",
}


def keys_of(name):
    return {f"model.{key}": value for key, value in MINIATURES[name].items()}


@cache
def miniature(name, dataset="s3dis"):
    settings = load_settings(f"{dataset}:{name}", keys_of(name))
    channels = {"kpconv": 5, "minkunet34c": 6 if dataset == "s3dis" else 3}.get(name, 3)
    return settings, random_weights(settings.model, channels, 13 if dataset == "s3dis" else 20)


def command(name, file, workdir):
    keys = (f"--config.{key}={value}" for key, value in keys_of(name).items())
    return "import-weights", f"--config=s3dis:{name}", f"--weights={file}", f"--workdir={workdir}", *keys


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    @cache
    def run(name, dataset="s3dis"):
        (settings, weights), folder = miniature(name, dataset), tmp_path_factory.mktemp("imported")
        import_weights(settings, save(authors_state(weights, settings.model), folder / "weights"), folder / "run")
        return folder / "run"

    return run


def assert_holds(run, weights):
    segmenter = iaf_jax.load(run)
    rename = renamer(segmenter.model.settings.model.kind)
    found = {file_name(path[1:], rename): x for path, x in flatten_dict(segmenter.variables).items()}
    assert found.keys() == weights.keys()
    assert [name for name, x in weights.items() if not np.array_equal(np.ravel(found[name]), x.ravel())] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["iaf_net", "point_transformer", "minkunet34c", "kpconv_deformable"])
def test_the_golden_weights_come_through_bit_for_bit(reference_data, tmp_path, name):
    """test_backbones.py shows that these very arrays give the golden outputs."""
    weights, settings = Golden(reference_data / f"golden/{name}.npz", None).weights(), load_settings(f"s3dis:{name}")
    file = save(authors_state(weights, settings.model), tmp_path / "weights.safetensors", "module.")
    import_weights(settings, file, tmp_path / "run")
    assert_holds(tmp_path / "run", weights)
    assert RunFolder(tmp_path / "run").read()[0].model == settings.model


@pytest.mark.parametrize("name", MINIATURES)
def test_a_run_has_the_weights_and_the_authors_order_of_classes(imported, name):
    assert_holds(imported(name), miniature(name)[1])
    classes = iaf_jax.load(imported(name)).classes
    assert " ".join(classes.names) == ORDERS[name] == " ".join(NAMES[code] for code in classes.codes)


@pytest.mark.parametrize(
    ("hybrid", "trained", "arch", "source"),
    [
        (True, False, "Res16UNet34C", None),
        (True, True, "", None),
        (False, True, "Res16UNet34C", None),
        (True, False, "", "sts"),
    ],
)
def test_minkunets_taps_are_numbered_as_the_weights_the_file_or_the_user_say(tmp_path, hybrid, trained, arch, source):
    settings, weights = miniature("minkunet34c")
    gain = np.pad(np.full((1,) * 5, 2 * trained, "f4"), [(1, 1)] * 3 + [(0, 0)] * 2) + 1
    weights = {name: x * gain if x.shape[:3] == (3, 3, 3) else x for name, x in weights.items()}
    file = save(authors_state(weights, settings.model, hybrid=hybrid), tmp_path / "weights", "state_dict.", arch=arch)
    import_weights(settings, file, tmp_path / "run", source)
    assert_holds(tmp_path / "run", weights)


def voxels_of(xyz, size):
    """Each voxel's cell and first point, and each point's voxel."""
    return np.unique(np.floor(xyz.astype(float) * (1 / size)), axis=0, return_index=True, return_inverse=True)


def averaged(values, voxel):
    return np.array([values[voxel == number].mean(axis=0, dtype=float) for number in range(voxel.max() + 1)])


@pytest.fixture
def predict(imported, cli, tmp_path, monkeypatch):
    """Runs the command on a small scan, with a network that only notes its inputs and always picks output 7."""

    def run(name, dataset="s3dis", jitter=0.0, lift=0.0):
        def note(model, _, jobs, detailed):
            for crop, cloud in (pair for job in jobs for pair in model.prepare(job)):
                clouds.append((cloud.xyz[cloud.valid], cloud.features[cloud.valid]))
                yield crop, {"log_probabilities": np.eye(len(model.classes), dtype="f4")[[7] * len(cloud.xyz)]}

        rng, clouds = np.random.default_rng(0), []
        xyz = rng.integers(400, size=(1500, 3)) / 1000 + [-7.3, 2.11, 0.27 + lift] + jitter * rng.random((1500, 3))
        xyz, rgb = xyz.astype("f4"), rng.integers(256, size=(1500, 3), dtype="u1")
        monkeypatch.setattr(Model, "run", note)
        scan, output = write_scan(tmp_path / "scan.ply", xyz, rgb), tmp_path / "out.ply"
        status, _, log = cli("predict", f"--workdir={imported(name, dataset)}", f"--output={output}", scan)
        assert status == 0 and ("height above the floor" in log) == bool(lift), log
        assert dataset != "s3dis" or set(iaf_jax.read(output).fields["prediction"]) == {
            NAMES.index(ORDERS[name].split()[7])
        }
        return xyz, rgb / 255, *clouds[0]

    return run


def test_iaf_net_reads_a_centred_draw_of_8192(predict):
    xyz, rgb, positions, features = predict("iaf_net")
    rows = [
        {tuple(color): row for row, color in enumerate((255 * rgb).round())}[tuple(x)]
        for x in (255 * features[:50] + 127.5).round()
    ]
    np.testing.assert_allclose(positions[:50] - positions[0], xyz[rows] - xyz[rows[0]], atol=2e-5)
    assert len(positions) == 8192 and np.abs(positions.mean(axis=0, dtype=float)).max() < 1e-6


def test_point_transformer_reads_one_point_a_voxel_from_the_corner_with_colours_up_to_1(predict):
    xyz, rgb, positions, features = predict("point_transformer", jitter=1e-3)
    first = voxels_of(xyz - xyz.min(axis=0), 0.04)[1]
    np.testing.assert_allclose(positions, xyz[first] - xyz[first].min(axis=0), atol=2e-5)
    np.testing.assert_allclose(features, rgb[first], atol=1e-6)


@pytest.mark.parametrize("lift", [0, 20])
def test_kpconv_reads_barycentres_with_one_colour_and_z(predict, lift):
    xyz, rgb, positions, features = predict("kpconv", lift=lift)
    means = averaged(np.c_[np.ones(len(xyz)), rgb, xyz], voxels_of(xyz, 0.03)[2])
    np.testing.assert_allclose(positions - positions[0], means[:, 4:] - means[0, 4:], atol=2e-5)
    np.testing.assert_allclose(features, means[:, [0, 1, 2, 3, 6]], atol=2e-5)


def test_minkunet_on_s3dis_reads_first_points_and_coordinates_in_voxels(predict):
    xyz, rgb, positions, features = predict("minkunet34c")
    cells, first, _ = voxels_of(xyz, 0.05)
    cells -= cells.min(axis=0)
    np.testing.assert_array_equal(np.floor(positions / 0.05), cells)
    np.testing.assert_allclose(features, np.c_[rgb[first] - 0.5, cells - cells.mean(axis=0) * [1, 1, 0]], atol=1e-5)


def test_minkowski_engines_scannet_model_reads_mean_colours_on_the_scans_own_grid(predict):
    xyz, rgb, positions, features = predict("minkunet34c", "scannet")
    cells, _, voxel = voxels_of(xyz, 0.02)
    shifts = np.unique(np.floor(positions / 0.02) - cells, axis=0)
    assert len(shifts) == 1 and not (shifts % 16).any()  # So the coarser levels' voxels are theirs too.
    np.testing.assert_allclose(features, averaged(rgb, voxel) - 0.5, atol=1e-6)


def test_unsorted_eigenvalues_are_the_solvers_and_a_checkpoint_shows_which_it_learned():
    rng, options = np.random.default_rng(0), load_settings("s3dis").model
    xyz = (rng.uniform(-1, 1, (3, 40, 3)) * (1.01 - np.eye(3))[:, None] + 3 * np.eye(3)[:, None]).reshape(-1, 3)
    near = Indices(cKDTree(xyz := xyz.astype("f4")).query(xyz, 8)[1].astype("i4"), np.ones((120, 8), bool))
    unsorted = np.array([np.linalg.eig(x.T @ x)[0] for x in xyz[near.index] - xyz[:, None]])
    for search in (eigen_scale, jax.jit(eigen_scale, static_argnums=(3, 4))):
        np.testing.assert_allclose(search(xyz, np.ones(120, bool), near, 8, False).eigenvalues, unsorted, atol=1e-5)

    weight, layer = rng.normal(size=(32, 15, 1, 1)), "mlp_convs_layer1_scale1.0"
    means = [weight[..., 0, 0] @ np.r_[np.zeros(9), x.mean(axis=0), [0.1] * 3] for x in (unsorted, -np.sort(-unsorted))]
    for mean, sort in zip([*means, rng.normal(size=32)], (False, True, True), strict=True):
        checkpoint = Checkpoint({f"{layer}.0.weight": weight, f"{layer}.1.running_mean": mean})
        assert iaf_net.port(options, checkpoint).settings == {"model.sort_eigenvalues": sort}


def test_kpconvs_grid_comes_from_its_kernel_points(tmp_path):
    settings, weights = miniature("kpconv")
    weights = {name: x * 4 / 3 if "kernel_points" in name else x for name, x in weights.items()}
    import_weights(settings, save(authors_state(weights, settings.model), tmp_path / "weights"), tmp_path / "run")
    stored = RunFolder(tmp_path / "run").read()[0]
    assert (stored.model.voxel, stored.crop.voxel) == (0.04, 0.04)


def test_every_kind_of_faulty_tensor_is_named_and_nothing_is_written(cli, tmp_path):
    settings, weights = miniature("kpconv")
    state = authors_state(weights, settings.model)
    state["encoder_blocks.0.KPConv.bias"] = state.pop("head_mlp.batch_norm.bias")
    state["head_softmax.mlp.weight"] = state["head_softmax.mlp.weight"].T
    state["head_mlp.mlp.weight"] = state["head_mlp.mlp.weight"] * np.nan
    status, _, log = cli(*command("kpconv", save(state, tmp_path / "weights"), tmp_path / "run"))
    assert (status, (tmp_path / "run").exists()) == (1, False)
    assert log.splitlines()[1:5] == [
        "  Missing: head_mlp.batch_norm.bias",
        "  Extra: encoder_blocks.0.KPConv.bias",
        "  Misshapen: head_softmax.mlp.weight is [8, 13], not [13, 8]",
        "  Not finite: head_mlp.mlp.weight",
    ]


def test_mistakes_get_a_message_and_an_imported_run_is_never_replaced(imported, rooms, cli, tmp_path, monkeypatch):
    run, cut, other = imported("kpconv"), tmp_path / "cut.safetensors", tmp_path / "model.pth"
    file, before = run.parent / "weights", snapshot(run)
    cut.write_bytes(file.read_bytes()[:-9])
    other.write_bytes(b"PK" + bytes(99))
    monkeypatch.setitem(sys.modules, "torch", None)
    start = ["import-weights", f"--weights={file}", f"--workdir={tmp_path / 'run'}"]
    for arguments, message in [
        (command("kpconv", cut, tmp_path / "run"), "not a whole safetensors file"),
        (command("kpconv", other, tmp_path / "run"), ".[pth]"),
        (command("kpconv", file, run), "would be replaced"),
        ([*start, "--config=s3dis:refl_kpconv"], "import its backbone"),
        ([*start, "--config=custom:kpconv"], "Name the data set"),
        (["--config=custom", f"--config.data.root={rooms}", f"--workdir={run}"], "train.init_from"),
    ]:
        status, _, log = cli(*arguments)
        assert status == 1 and message in log, log
    assert snapshot(run) == before


def test_half_precision_is_read(tmp_path):
    state = {"a": np.array([0.5, -3], ml_dtypes.bfloat16), "b": np.array([0.5, -3], "f2")}
    tensors = read_checkpoint(save(state, tmp_path / "weights")).tensors
    assert {key: x.astype(float).tolist() for key, x in tensors.items()} == {"a": [0.5, -3], "b": [0.5, -3]}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("wrapper", [None, "state_dict", "model_state_dict"])
def test_pytorchs_files_are_read_but_run_no_code(tmp_path, wrapper, zipped):
    torch = pytest.importorskip("torch")
    layer, file = torch.nn.BatchNorm1d(2), tmp_path / "checkpoint.tar"
    state = torch.nn.DataParallel(layer).state_dict()
    content = {wrapper: state, "epoch": 3, "best_iou": np.float64(0.7), "arch": "Res16UNet18"} if wrapper else state
    torch.save(content, file, _use_new_zipfile_serialization=zipped)
    tensors, architecture = read_checkpoint(file)
    assert {key: x.sum() for key, x in tensors.items()} == {"weight": 2, "bias": 0, "running_mean": 0, "running_var": 2}
    assert bool(architecture) == bool(wrapper)

    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    torch.save(content | {"trap": Trap()}, file, _use_new_zipfile_serialization=zipped)
    with pytest.raises(iaf_jax.UserError, match="could run code"):
        read_checkpoint(file)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(("name", "dataset"), [*((name, "s3dis") for name in MINIATURES), ("minkunet34c", "scannet")])
@pytest.mark.parametrize("prefix", ["", "refl_"])
def test_a_run_that_builds_on_an_imported_one_keeps_its_inputs(imported, name, dataset, prefix):
    theirs = RunFolder(imported(name, dataset)).read()[0]
    ours = as_fine_tuned(load_settings(f"custom:{prefix}{name}"), theirs)
    assert ours.for_stage("backbone").model == theirs.model
    assert replace(ours.crop, scenes=theirs.crop.scenes) == theirs.crop


def test_weights_that_read_classes_follow_them_into_another_order(imported):
    donor = iaf_jax.load(imported("iaf_net"))
    model = Model.of(donor.model.settings, replace(donor.model.manifest, classes=CLASSES))
    blank = iaf_jax.load(imported("iaf_net")).variables
    taken, old = borrow_weights(model, blank, str(imported("iaf_net")))["params"], donor.variables["params"]
    order = np.array([ORDERS["iaf_net"].split().index(name) for name in NAMES])
    np.testing.assert_array_equal(taken["head"]["out"]["weight"], old["head"]["out"]["weight"][:, order])
    np.testing.assert_array_equal(
        taken["dec1"]["mined"]["weight"], old["dec1"]["mined"]["weight"][np.r_[:8, 8 + order]]
    )


@pytest.mark.slow
def test_an_imported_run_is_scored_and_serves_as_a_first_stage_in_its_own_order_of_classes(cli, tmp_path):
    """It always picks its output 7, a chair. Three points in four are chairs, whose code in S3DIS is 8."""
    (settings, weights), rng, root, run = (
        miniature("kpconv"),
        np.random.default_rng(0),
        tmp_path / "data",
        tmp_path / "a",
    )
    state = authors_state(weights | {"head/out/bias": 1e3 * np.eye(13, dtype="f4")[7]}, settings.model)
    assert cli(*command("kpconv", save(state, tmp_path / "weights"), run))[0] == 0
    for split in ("train", "val"):
        (root / split).mkdir(parents=True)
        xyz, rgb = rng.uniform(0, 0.5, (400, 3)), rng.integers(256, size=(400, 3), dtype="u1")
        write_scan(root / split / "room.ply", xyz, rgb, label=np.repeat([8, 8, 8, 7], 100))
    (root / "dataset.json").write_text(json.dumps({"classes": dict(enumerate(NAMES))}))
    quick = ["--json", "--config.eval.sphere_votes=1", "--config.eval.ipbm.enabled=False"]
    status, output, log = cli("eval", f"--workdir={run}", f"--data={root}", *quick)
    assert status == 0 and json.loads(output)["oa"] == 75, log
    keys = {"data.root": root, "joint.backbone_run": run, "train.steps": 1, "crop.buckets": 1, "model.layers": 0}
    quick += [f"--config.{key}={value}" for key, value in keys.items()]
    status, output, log = cli("--config=custom:refl_kpconv", f"--workdir={tmp_path / 'both'}", *quick)
    assert status == 0 and json.loads(output)["oa"] == json.loads(output)["backbone"]["oa"] == 75, log
    both = iaf_jax.load(tmp_path / "both")
    assert (" ".join(both.classes.names), both.model.cropper.feature_names) == (ORDERS["kpconv"], ("one", "rgb", "z"))
