import numpy as np
import pytest

from iaf_jax import UserError
from iaf_jax.data.dataset import open_dataset
from iaf_jax.data.datasets.s3dis import NAMES
from iaf_jax.data.datasets.s3dis_text import read_points
from iaf_jax.settings.schema import Data
from tests.helpers import snapshot

_rng = np.random.default_rng(0)
ROOM = np.c_[_rng.integers(0, 200, (130, 3)) / 32, _rng.integers(0, 256, (130, 3)), np.arange(130) // 10]
CLUTTER_FIRST = "clutter ceiling floor wall beam column door window table chair sofa bookcase board".split()


def save(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    {".npy": np.save, ".bin": lambda path, x: x.tofile(path), ".txt": np.savetxt}[path.suffix](path, array)


def raw(root, area):
    for code, name in enumerate(NAMES):
        save(root / f"{area}/office_1/Annotations/{name}_1.txt", ROOM[ROOM[:, 6] == code, :6])
    save(root / f"{area}/office_1/office_1.txt", ROOM[:, :6])


def unpacked_archive(root, area):
    raw(root / "Stanford3dDataset_v1.2_Aligned_Version", area)


def pointcept(root, area):
    for name, columns, dtype in (
        ("coord", ROOM[:, :3], "f4"),
        ("color", ROOM[:, 3:6], "u1"),
        ("segment", ROOM[:, 6:], "i2"),
    ):
        save(root / f"{area}/office_1/{name}.npy", columns.astype(dtype))


def pointnet(root, area):
    save(root / f"{area}_office_1.npy", ROOM)


def mmdetection(root, area):
    save(root / f"points/{area}_office_1.bin", ROOM[:, :6].astype("f4"))
    save(root / f"semantic_mask/{area}_office_1.bin", ROOM[:, 6].astype("i8"))


def convpoint(root, area):
    save(root / f"{area}/office_1/xyzrgb.npy", ROOM[:, :6].astype("f2"))
    save(
        root / f"{area}/office_1/label.npy", np.array([[CLUTTER_FIRST.index(NAMES[int(c)])] for c in ROOM[:, 6]], "f2")
    )


def table_of(stored):
    scene = stored.open()
    return sorted(np.c_[scene.points["xyz"] + scene.origin, scene.points["rgb"], scene.points["code"]].tolist())


def opened(root, layout=None, **options):
    for area in ("Area_1", "Area_5") if layout else ():
        layout(root, area)
    return open_dataset(Data(kind="s3dis", root=str(root), **options))


@pytest.mark.parametrize("layout", [raw, unpacked_archive, pointcept, pointnet, mmdetection, convpoint])
def test_every_layout_gives_the_same_room(tmp_path, layout):
    dataset = opened(tmp_path, layout)
    assert [scene.name for scene in dataset.train + dataset.validation] == ["Area_1_office_1", "Area_5_office_1"]
    assert table_of(dataset.validation[0]) == sorted(ROOM.tolist())
    assert "Area_5 has 1 of 68 rooms" in dataset.notes[0]


def test_the_class_order_can_be_overridden(tmp_path):
    codes = [row[6] for row in table_of(opened(tmp_path, pointnet, class_order=NAMES[::-1]).train[0])]
    assert codes == [12 - row[6] for row in sorted(ROOM.tolist())]


def test_the_downloads_stray_files_count_each_point_once(tmp_path):
    opened(tmp_path, raw)
    annotations = tmp_path / "Area_5/office_1/Annotations"
    (annotations / "clutter_1.txt").rename(annotations / "stairs_1.txt")
    (annotations / "wall_1 (1).txt").write_bytes((annotations / "wall_1.txt").read_bytes())
    (annotations / "door_1.txt").rename(annotations / "door_1 (1).txt")  # With no original, the copy is the object.
    for stray in (".DS_Store", "._wall_1.txt", "Icon", "../../.DS_Store", "../../Area_5_alignmentAngle.txt"):
        (annotations / stray).write_bytes(b"\0\0\0\1Bud1")
    before = snapshot(tmp_path)
    dataset = opened(tmp_path)
    assert table_of(dataset.validation[0]) == sorted(ROOM.tolist()) and len(dataset.classes) == 13
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    "line", [b"-9.160 1 2 103 185\x00187", b"-9.1\x160 1 2 103 185 187", b"-9.160 1 2 1\x103.0 185 187"]
)
def test_a_control_byte_is_repaired_and_named(tmp_path, line):
    (tmp_path / "wall_1.txt").write_bytes(b"0 0 0 0 0 0\r\n" + line + b"\r\n")
    table, notes = read_points(tmp_path / "wall_1.txt")
    assert table[1].tolist() == [-9.16, 1, 2, 103, 185, 187]
    assert "wall_1.txt, line 2: repaired" in notes[0]


@pytest.mark.parametrize(
    "line", [b"1 2 3 4 5", b"1 2 3 4 5 6 7", b"1 2 3 1\x1a3 5 6", b"1 2 3 4 5\x106", b"nan 2 3 4 5 6", b"\xff"]
)
def test_a_line_beyond_repair_is_dropped_and_named(tmp_path, line):
    (tmp_path / "wall_1.txt").write_bytes(
        b"1 1 1 1 1 1\n\n" + line.replace(b"5\x106", b"185\x10187") + b"\n2 2 2 2 2 2"
    )
    table, notes = read_points(tmp_path / "wall_1.txt")
    assert table.tolist() == [[1] * 6, [2] * 6]
    assert "wall_1.txt, line 3: dropped" in notes[-1]


@pytest.mark.parametrize(
    ("array", "cause"), [(ROOM[:, :5], r"\[130, 5\]"), (ROOM + 20, "labels"), (np.array([{}]), "pickle")]
)
def test_a_bad_array_is_refused(tmp_path, array, cause):
    pointnet(tmp_path, "Area_1")
    save(tmp_path / "Area_5_office_1.npy", array)
    with pytest.raises(UserError, match=f"Area_5_office_1.npy.*{cause}"):
        opened(tmp_path)
