import json

import numpy as np
import pytest

from iaf_jax import UserError
from iaf_jax.data.dataset import open_dataset
from iaf_jax.data.datasets import scannet
from iaf_jax.inputs.crops import Cropper
from iaf_jax.inputs.sampler import Sampler
from iaf_jax.settings.configs import load_settings
from iaf_jax.settings.schema import Data
from tests.helpers import write_scan
from tests.test_s3dis import save

_rng = np.random.default_rng(0)
XYZ, RGB = _rng.uniform(0, 4, (240, 3)).astype(np.float32), _rng.integers(0, 256, (240, 3), np.uint8)
IDS = np.array([1, 39, 16, 0, 13, 40, 50, 149], np.uint16)
SEGMENTS = np.arange(240) % 8
NUMBERS = np.array([0, 19, 13, -1, -1, -1, -1, -1])[SEGMENTS]
SCANS = {"train": "scene0000_00", "val": "scene0011_00", "test": "scene0707_00"}


def mesh(root, split, name):
    return write_scan(root / ("scans_test" if split == "test" else "scans") / name / f"{name}_vh_clean_2.ply", XYZ, RGB)


def raw(root, split, name):
    file = mesh(root, split, name)
    if split != "test":
        write_scan(file.with_suffix(".labels.ply"), XYZ, 255 - RGB, label=IDS[SEGMENTS])


def raw_json(root, split, name):
    file = mesh(root, split, name)
    file.with_suffix(".0.010000.segs.json").write_text(json.dumps({"segIndices": (SEGMENTS + 100).tolist()}))
    groups = [{"segments": [100 + number], "label": f"thing {code}"} for number, code in enumerate(IDS) if code]
    file.with_name(f"{name}.aggregation.json").write_text(json.dumps({"segGroups": groups}))
    table = "id\traw_category\tnyu40id\n" + "".join(f"1\tthing {code}\t{code}\n" for code in IDS)
    (root / "scannetv2-labels.combined.tsv").write_text(table)


def pointcept(root, split, name):
    for part, array in {"coord": XYZ, "color": RGB, **({} if split == "test" else {"segment20": NUMBERS})}.items():
        save(root / split / name / f"{part}.npy", array)


def mmdetection(root, split, name):
    save(root / f"points/{name}.bin", np.c_[XYZ, RGB].astype("f4"))
    if split != "test":
        save(root / f"semantic_mask/{name}.bin", IDS[SEGMENTS].astype("i8"))


def write_scannet(root, layout=raw):
    (root / "Tasks/Benchmark").mkdir(parents=True)
    for split, name in SCANS.items():
        layout(root, split, name)
        (root / f"Tasks/Benchmark/scannetv2_{split}.txt").write_bytes(f"\ufeff{name}\r\n\r\n".encode())
    return root


@pytest.mark.parametrize("layout", [raw, raw_json, pointcept, mmdetection])
def test_every_layout_gives_the_same_scans_and_ignores_ids_above_40(tmp_path, layout):
    splits, _ = scannet.find_splits(write_scannet(tmp_path, layout))
    assert {split: [scan.name for scan in scans] for split, scans in splits.items()} == {
        s: [n] for s, n in SCANS.items()
    }
    dataset = open_dataset(Data(kind="scannet", root=str(tmp_path)))
    points = np.sort(dataset.validation[0].open().points, order="row")
    np.testing.assert_array_equal(dataset.classes.numbers(points["code"]), NUMBERS)
    np.testing.assert_array_equal(points["rgb"], RGB)
    assert "1 of 1201 training" in dataset.notes[0]


def test_without_split_lists_one_room_never_lies_on_both_sides(tmp_path):
    for room in range(6):
        for visit in range(2):
            raw(tmp_path, "train", f"scene000{room}_0{visit}")
    dataset = open_dataset(Data(kind="scannet", root=str(tmp_path)))
    assert len(dataset.validation) == 2 and len({scene.name[:9] for scene in dataset.validation}) == 1
    assert any("scannetv2_val.txt" in note for note in dataset.notes)


def test_labels_of_another_length_are_refused(tmp_path):
    write_scan(write_scannet(tmp_path) / "scans/scene0000_00/scene0000_00_vh_clean_2.labels.ply", XYZ[:8], label=IDS)
    with pytest.raises(UserError, match=r"labels\.ply has 8 entries for 240"):
        open_dataset(Data(kind="scannet", root=str(tmp_path)))


def test_the_block_sampler_avoids_unlabelled_ground(tmp_path):
    xyz = np.random.default_rng(1).uniform(0, [12, 1.5, 3], (30_000, 3))
    for split in ("train", "val"):
        file = write_scan(tmp_path / f"scans/{SCANS[split]}/{SCANS[split]}_vh_clean_2.ply", xyz)
        write_scan(file.with_suffix(".labels.ply"), xyz, label=(xyz[:, 0] < 8).astype(np.uint16))
    (tmp_path / "scannetv2_val.txt").write_text(SCANS["val"])
    settings = load_settings("scannet", {"data.root": str(tmp_path)})
    sampler = Sampler(open_dataset(settings.data), settings, Cropper(settings.crop, ()))
    for example in (sampler.example(0, position) for position in range(20)):
        assert example.crop.features.shape == (8192, 0) and np.mean(example.labels == 0) > 0.65
