import json

import laspy
import numpy as np
import pytest

from iaf_jax import UserError
from iaf_jax.data.dataset import open_dataset
from iaf_jax.data.scale import resolution
from iaf_jax.inputs.crops import Cropper
from iaf_jax.settings.configs import load_settings
from iaf_jax.settings.presets import model_names
from iaf_jax.settings.schema import Data

_rng = np.random.default_rng(0)
XYZ = _rng.uniform([508_000, 5_443_500, 60], [508_050, 5_443_550, 80], (900, 3)).round(2)
INTENSITY = _rng.integers(60_000, size=900)
CODES = np.resize([0, 7, 8, *[1, 2] * 40, 3, 4, 5, 6], 900)  # As few poles as LAS files have noise, whose code is 7.
TILES = {"train": ("5080_54435", "5190_54400"), "test": ("5080_54470",)}


def las(stem):
    tile = laspy.create(point_format=1, file_version="1.2")
    tile.header.scales, tile.header.offsets = np.full(3, 0.01), XYZ.min(axis=0)
    (tile.x, tile.y, tile.z), tile.classification = XYZ.T, CODES
    tile.write(stem.with_suffix(".las"))


def write_ply(path, element, **fields):
    table = np.rec.fromarrays([*XYZ.T, *(x.astype("<i4") for x in fields.values())], names=[*"xyz", *fields])
    lines = [f"property double {axis}" for axis in "xyz"] + [f"property int {name}" for name in fields]
    header = ["ply", "format binary_little_endian 1.0", f"element {element} {len(XYZ)}", *lines, "end_header\n"]
    path.write_bytes("\n".join(header).encode() + table.tobytes())


def ply(stem):
    write_ply(stem.with_suffix(".ply"), "vertex", **{"reflectance": 0 * CODES, "class": CODES})


def objects(stem):
    fields = {"intensity": INTENSITY, "sem_class": CODES, "ins_class": np.arange(900)}
    write_ply(stem.with_name(f"{stem.name}_new.ply"), "testing", **fields)


def text(stem):
    np.savetxt(stem.with_suffix(".txt"), XYZ, "%.2f")
    np.savetxt(stem.with_suffix(".labels"), CODES, "%d")


def write_dales(root, layout, flat=False):
    for side, names in TILES.items():
        (folder := root if flat else root / side).mkdir(parents=True, exist_ok=True)
        for name in names:
            layout(folder / name)
            (folder / f"._{name}.las").write_bytes(b"Mac")
    (root / "directory.txt").write_text("train\ntest\n")
    return root


def opened(root):
    return open_dataset(Data(kind="dales", root=str(root)))


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("layout", [las, ply, objects, text])
def test_every_download_gives_the_same_tiles_with_their_poles(tmp_path, layout, flat):
    write_dales(tmp_path if flat else tmp_path / "unpacked/dales", layout, flat)
    dataset = opened(tmp_path)
    assert tuple(scene.name[:10] for scene in dataset.train + dataset.validation) == TILES["train"] + TILES["test"]
    (stored,) = dataset.validation
    points = np.sort(stored.open().without(stored.hidden).points, order="row")
    np.testing.assert_array_equal(stored.labels(points["code"]), CODES - 1)
    np.testing.assert_allclose(points["xyz"] + stored.open().origin, XYZ, atol=1e-4, rtol=0)
    assert dataset.channels == ("intensity",) * (layout is objects)
    assert dataset.classes.names[4:] == ("power lines", "fences", "poles", "buildings")
    assert "2 of 29 training and 1 of 11" in dataset.notes[0]


def test_doubtful_folders_are_refused(tmp_path):
    write_dales(tmp_path / "dales_las", las)
    write_dales(tmp_path / "dales_ply", ply)
    with pytest.raises(UserError, match=r"several copies.*dales_las.*dales_ply"):
        opened(tmp_path)
    ply(tmp_path / "dales_las/train/5080_54470")
    with pytest.raises(UserError, match=r"train/5080_54470\.ply and .*test/5080_54470\.las are the same tile"):
        opened(tmp_path / "dales_las")
    write_ply(tmp_path / "dales_ply/train/5080_54435.ply", "vertex", label=CODES + 1)
    with pytest.raises(UserError, match=r"codes \[9\] in `label`, and DALES's are 0 to 8"):
        opened(tmp_path / "dales_ply")


def test_score_counts_poles_and_not_unknown_points(tmp_path, cli):
    las(tmp_path / "tile")
    np.save(tmp_path / "guess.npy", np.where(np.isin(CODES, (0, 7)), 2, CODES))
    files = "--truth", tmp_path / "tile.las", "--prediction", tmp_path / "guess.npy"
    scores = json.loads(cli("score", *files, "--classes=dales", "--json")[1])
    vegetation = 100 * np.sum(CODES == 2) / np.isin(CODES, (2, 7)).sum()
    assert scores["iou"]["poles"] == 0 and scores["miou"] == pytest.approx((600 + vegetation) / 8)


@pytest.mark.parametrize("config, finest, coarsest", [("dales", 0.25, 0.5), ("semantickitti", 0.05, 0.2)])
def test_every_model_has_an_outdoor_recipe(config, finest, coarsest):
    for model in (name for name in model_names() if "aerial" not in name):
        settings = load_settings(f"{config}:{model}")
        detail = resolution(Cropper(settings.crop, (), settings.data.scale).metric)
        assert 0.9 * finest < detail < 1.1 * coarsest and settings.eval.protocol == "coverage", model
        assert settings.eval.checkpoint == "latest" and not settings.for_stage("final").augment.storeys
