import csv
import json
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest

from iaf_jax import UserError, io
from iaf_jax.data.dataset import open_dataset
from iaf_jax.data.datasets.scannet200 import BENCHMARK, CLASSES
from iaf_jax.inference.submission import write_submission
from iaf_jax.settings.configs import load_settings
from tests.helpers import write_scan
from tests.test_s3dis import save
from tests.test_scannet import RGB, SEGMENTS, XYZ, mesh, write_scannet
from tests.test_scannet import raw as nyu40_labels

# Each segment's raw category and its id. The last three are no class: too rare, not in the table, and not annotated.
CATEGORIES = {"wall": 1, "books": 22, "cushion": 39, "mattress": 1191, "luggage": 1190, "pipes": 999, "typo": 0, "": 0}
CODES = np.array([1, 22, 39, 1191, 1190, 0, 0, 0])[SEGMENTS]
NUMBERS = np.array([0, 19, 33, 199, 198, -1, -1, -1])[SEGMENTS]
TABLE = "scannetv2-labels.combined.tsv"


def raw(root, split, name):
    nyu40_labels(root, split, name)  # The download has these too, and they are not ScanNet200's.
    file = mesh(root, split, name)
    file.with_suffix(".0.010000.segs.json").write_text(json.dumps({"segIndices": (SEGMENTS + 100).tolist()}))
    groups = [{"segments": [100 + number], "label": label} for number, label in enumerate(CATEGORIES) if label]
    file.with_name(f"{name}.aggregation.json").write_text(json.dumps({"segGroups": groups}))
    rows = "".join(f"{code}\t{label}\t40\n" for label, code in CATEGORIES.items() if code)
    (root / TABLE).write_text(f"id\traw_category\tnyu40id\n{rows}")


def official_script(root, split, name):
    write_scan(root / split / f"{name}.ply", XYZ, RGB, label=CODES.astype("u4"), instance_id=SEGMENTS.astype("u4"))


def pointcept(root, split, name):
    labels = {} if split == "test" else {"segment20": 0 * NUMBERS, "segment200": NUMBERS}
    for part, array in {"coord": XYZ, "color": RGB, **labels}.items():
        save(root / split / name / f"{part}.npy", array)


def settings_for(root):
    return load_settings("scannet200", {"data.root": str(root)})


@pytest.mark.parametrize("layout", [raw, official_script, pointcept])
def test_every_layout_gives_the_same_scans_and_submission(tmp_path, layout):
    settings = settings_for(write_scannet(tmp_path, layout))
    dataset = open_dataset(settings.data)
    (stored,) = dataset.validation
    points = np.sort(stored.open().points, order="row")
    np.testing.assert_array_equal(stored.labels(points["code"]), NUMBERS)
    np.testing.assert_array_equal(points["rgb"], RGB)
    assert len(dataset.classes) == 200 and "complete ScanNet200" in dataset.notes[0]

    def by_height(scans, *_):
        return SimpleNamespace(labels=np.where(scans[0].xyz[:, 2] > 2, 1191, 3))

    segmenter = SimpleNamespace(
        model=SimpleNamespace(settings=settings), classes=dataset.classes, predict_chunks=by_height
    )
    write_submission(segmenter, tmp_path / "test.zip")
    with zipfile.ZipFile(tmp_path / "test.zip") as archive:
        assert archive.namelist() == ["scene0707_00.txt"]
        assert archive.read("scene0707_00.txt").split() == [b"1191" if z > 2 else b"3" for z in XYZ[:, 2]]


def test_an_old_or_missing_label_table_is_named(tmp_path):
    data = settings_for(write_scannet(tmp_path, raw)).data
    (tmp_path / TABLE).write_text("id\traw_category\n1\twall\n12\tmattress\n")
    with pytest.raises(UserError, match=r"gives `mattress` the id 12, and ScanNet200 gives it 1191"):
        open_dataset(data)
    (tmp_path / TABLE).unlink()
    with pytest.raises(UserError, match=rf"No labelled ScanNet200.*{TABLE}"):
        open_dataset(data)


def test_head_common_and_tail_have_means_of_their_own(tmp_path, cli):
    # Wall and floor are head classes, a cushion is common, and luggage is in the tail. The id 12 is no class.
    np.save(tmp_path / "truth.npy", [1, 1, 1, 1, 3, 3, 39, 39, 1190, 0, 12])
    np.save(tmp_path / "guess.npy", [1, 1, 1, 3, 3, 3, 39, 1191, 1, 39, 39])
    files = "--truth", tmp_path / "truth.npy", "--prediction", tmp_path / "guess.npy"
    scores = json.loads(cli("score", *files, "--classes=scannet200", "--json")[1])
    assert scores["miou_of"] == pytest.approx({"head": 100 * (3 / 5 + 2 / 3) / 2, "common": 50, "tail": 0})
    assert scores["miou"] == pytest.approx(100 * (3 / 5 + 2 / 3 + 1 / 2) / 4)
    assert [len(codes) for codes in BENCHMARK.subsets.values()] == [66, 68, 66]


def test_the_real_table_and_scene_agree_with_our_classes(reference_data):
    source = reference_data / "data/scannet-raw"
    with (source / "meta" / TABLE).open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert set(zip(CLASSES.codes, CLASSES.names, strict=True)) <= {(int(row["id"]), row["category"]) for row in rows}
    (scan,) = BENCHMARK.find_splits(settings_for(source).data)[0]["train"]
    codes = scan.reader(scan.files, *scan.arguments).codes
    # The download's own NYU40 labels call wall 1, floor 2 and bed 4.
    nyu40 = io.read(scan.files[0].with_suffix(".labels.ply")).labels()
    for ours, theirs in ((1, 1), (3, 2), (11, 4)):
        assert (codes == ours).sum() > 1000 and np.mean(nyu40[codes == ours] == theirs) > 0.99
