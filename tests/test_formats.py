import csv
import json
import struct
import sys
from io import BytesIO

import laspy
import numpy as np
import pye57
import pypcd4
import pyproj
import pytest

from iaf_jax import UserError, io
from iaf_jax.data.dataset import open_dataset
from iaf_jax.data.scans import to_raw_scene
from iaf_jax.io.frame import UP_AXES, to_metres, turn_upright
from iaf_jax.settings.schema import Data
from tests.helpers import write_scan

_rng = np.random.default_rng(0)
XYZ, RGB = np.round(_rng.uniform(0, 9, (300, 3)), 3), _rng.integers(0, 256, (300, 3), np.uint8)
RGB[0] = 255
CODES = np.resize(np.array([2, 6, 0], np.uint8), 300)


def write_las(path, crs=None, version="1.2", point_format=3, color=RGB.astype(np.uint16) * 257, xyz=XYZ):  # noqa: B008
    header = laspy.LasHeader(version=version, point_format=point_format)
    header.scales = [0.001] * 3
    header.add_extra_dims([laspy.ExtraBytesParams("height", "i2", scales=[0.1], offsets=[5])])
    header.vlrs.append(laspy.VLR("survey", 7, "notes", b"keep me"))
    if crs:
        header.add_crs(pyproj.CRS(crs))
    las = laspy.LasData(header)
    las.x, las.y, las.z = xyz.T
    las.red, las.green, las.blue = color.T
    las.classification, las.gps_time, las.height, las.withheld = CODES, XYZ[:, 0], XYZ[:, 2], np.arange(300) < 30
    path.parent.mkdir(exist_ok=True)
    las.write(path)
    return path


@pytest.mark.parametrize("extension", ["ply", "las", "LAZ", "pcd", "npy", "xyz", "csv", "pts"])
def test_every_format_holds_positions_colour_and_labels(tmp_path, extension):
    xyz = XYZ + [600_000, 4_800_000, 0]
    cloud = io.read(write_scan(tmp_path / f"scan.{extension}", xyz, RGB, label=CODES, intensity=XYZ[:, 0] / 9))
    np.testing.assert_allclose(cloud.xyz, xyz, atol=1e-8 * (extension.lower() in ("las", "laz")), rtol=0)
    np.testing.assert_array_equal(cloud.rgb, RGB)
    np.testing.assert_array_equal(cloud.labels(), CODES)
    np.testing.assert_array_equal(cloud.fields[cloud.find("source_intensity", "intensity")], XYZ[:, 0] / 9)


@pytest.mark.parametrize(
    ("source", "target"), [("las", "laz"), ("laz", "ply"), ("ply", "ply"), ("ply", "las"), ("laz", "csv")]
)
def test_streaming_equals_reading_whole(tmp_path, source, target):
    io.write(tmp_path / f"in.{source}", io.read(write_las(tmp_path / "first.las")))
    io.write_chunks(tmp_path / f"out.{target}", io.read_chunks(tmp_path / f"in.{source}", size=64))
    want, got = io.read(tmp_path / "first.las"), io.read(tmp_path / f"out.{target}")
    for name, values in want.fields.items():
        np.testing.assert_allclose(got.fields[got.find(f"source_{name}", name)], values, atol=1e-6, err_msg=name)


def test_las_keeps_its_records_header_and_crs_when_labelled_twice(tmp_path):
    path = write_las(tmp_path / "in.las", "EPSG:2154")
    for codes in (CODES, CODES.astype(np.int32) + 1000):
        io.write(tmp_path / "out.laz", io.read(path).with_fields({"prediction": codes}))
        path = tmp_path / "out.laz"
    before, after = laspy.read(tmp_path / "in.las"), laspy.read(path)
    assert all(
        np.array_equal(after.points.array[name], before.points.array[name]) for name in before.points.array.dtype.names
    )
    assert np.array_equal(after.prediction, codes) and np.array_equal(after.height, before.height)
    assert after.header.parse_crs().to_epsg() == 2154 and after.vlrs.get_by_id("survey")[0].record_data == b"keep me"
    assert (after.header.version, after.header.point_format.id) == ("1.4", 3)


@pytest.mark.parametrize(("largest", "point_format"), [(31, 3), (65, 7)])
def test_a_code_too_large_for_las_1_2_widens_the_format(tmp_path, largest, point_format):
    codes = np.resize([2, 6, largest], 300)
    io.write(
        tmp_path / "out.las",
        io.read(write_las(tmp_path / "in.las", "EPSG:2154")).with_fields({"classification": codes}),
    )
    before, after = laspy.read(tmp_path / "in.las"), laspy.read(tmp_path / "out.las")
    assert np.array_equal(after.classification, codes) and after.header.point_format.id == point_format
    assert all(
        np.array_equal(after[name], before[name])
        for name in set(before.point_format.dimension_names) - {"classification"}
    )
    assert after.header.parse_crs().to_epsg() == 2154


def test_what_las_cannot_hold_is_refused_and_the_old_output_stays(tmp_path):
    cloud = io.read(write_las(tmp_path / "scan.las"))
    before = (tmp_path / "scan.las").read_bytes()
    with pytest.raises(UserError, match="classification"):
        io.write(tmp_path / "scan.las", cloud.with_fields({"classification": np.full(300, 300)}))
    with pytest.raises(UserError, match="not finite"):
        write_scan(tmp_path / "scan.las", np.r_[XYZ, [[np.nan] * 3]])
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


@pytest.mark.parametrize("factor", [1, 256, 257])
def test_las_colour_of_either_depth_is_the_same(tmp_path, factor):
    np.testing.assert_array_equal(
        io.read(write_las(tmp_path / "scan.las", color=RGB.astype(np.uint16) * factor)).rgb, RGB
    )


@pytest.mark.parametrize(
    ("crs", "version", "metres"),
    [(None, "1.2", [1] * 3), ("EPSG:2263", "1.2", [1200 / 3937] * 3), ("EPSG:26910+6360", "1.4", [1, 1, 1200 / 3937])],
)
def test_units_come_from_the_crs(tmp_path, crs, version, metres):
    cloud = io.read(write_las(tmp_path / "scan.las", crs, version, 7 if version == "1.4" else 3))
    np.testing.assert_allclose(to_metres(cloud), XYZ * metres)
    np.testing.assert_allclose(to_metres(cloud, "cm"), XYZ / 100)


def test_degrees_are_refused_with_the_remedy(tmp_path):
    stated = write_las(tmp_path / "stated.las", "EPSG:4326")
    unstated = write_scan(tmp_path / "unstated.csv", XYZ * [1e-4, 1e-4, 1] + [-94.6, 31, 40])
    for path in (stated, unstated):
        with pytest.raises(UserError, match=f"{path.name} is in degrees.*Reproject"):
            to_raw_scene(io.read(path))


@pytest.mark.parametrize("axis", UP_AXES)
def test_an_up_axis_turns_without_mirroring(axis):
    turn = turn_upright(np.eye(3), axis)
    assert np.linalg.det(turn) == 1 and turn["xyz".index(axis[-1]), 2] == (-1 if "-" in axis else 1)


def test_las_classes_leave_out_never_classified_and_withheld_points_and_blank_channels(tmp_path):
    for part in ("train", "val"):
        write_las(tmp_path / part / "tile.laz", color=0 * RGB)
    dataset = open_dataset(Data(root=str(tmp_path)))
    assert (dataset.classes.codes, dataset.channels) == ((2, 6), ())
    assert (dataset.train[0].code_counts[2], dataset.train[0].code_counts[6]) == (90, 90)


def test_ascii_pcd_with_stray_spaces_and_pcls_integer_colour(tmp_path):
    header = "FIELDS x y z rgb\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1\nWIDTH 2\nHEIGHT 1\nPOINTS 2\nDATA ascii\n"
    (tmp_path / "scan.pcd").write_text(f"\ufeff{header}1  2 3 {0xFF0A141F} \r\n \nnan nan nan 255\n", "utf-8")
    cloud = io.read(tmp_path / "scan.pcd")
    assert cloud.xyz[0].tolist() == [1, 2, 3] and cloud.rgb.tolist() == [[10, 20, 31], [0, 0, 255]]


def test_e57_scans_are_posed_and_flagged_returns_left_out(tmp_path):
    invalid = (np.arange(300) < 100).astype(np.int8)
    with pye57.E57(str(tmp_path / "scan.e57"), mode="w") as file:
        points = {f"cartesian{axis}": values for axis, values in zip("XYZ", XYZ.T.copy(), strict=True)}
        file.write_scan_raw(points)
        quarter_turn = np.array([1, 0, 0, 1]) / np.sqrt(2)
        file.write_scan_raw(
            points | {"cartesianInvalidState": invalid}, rotation=quarter_turn, translation=np.array([10.0, 0, 1])
        )
    posed = np.c_[10 - XYZ[100:, 1], XYZ[100:, 0], XYZ[100:, 2] + 1]
    np.testing.assert_allclose(io.read(tmp_path / "scan.e57").xyz, np.r_[XYZ, posed], atol=1e-5)

    whole = (tmp_path / "scan.e57").read_bytes()
    for kept in (20, len(whole) // 2, len(whole) - 1024):
        (tmp_path / "short.e57").write_bytes(whole[:kept])
        with pytest.raises(UserError, match=r"short\.e57 is not a readable E57 file"):
            io.read(tmp_path / "short.e57")


def test_semantic_kitti_labels_are_found_and_never_overwritten(tmp_path, cli):
    for folder in ("velodyne", "labels"):
        (tmp_path / folder).mkdir()
    np.c_[XYZ, XYZ[:, 0]].astype("<f4").tofile(tmp_path / "velodyne/000.bin")
    (CODES + np.uint32(5 << 16)).astype("<u4").tofile(tmp_path / "labels/000.label")
    cloud = io.read(tmp_path / "velodyne/000.bin")
    assert np.array_equal(cloud.labels(), CODES) and np.array_equal(cloud.xyz, XYZ.astype("f4"))
    io.write(tmp_path / "out/000.bin", cloud.with_fields({"prediction": CODES + 1}))
    assert np.array_equal(np.fromfile(tmp_path / "out/000.label", "<u4"), CODES + 1)
    assert (
        "never overwritten"
        in cli("predict", "--workdir=run", f"--output={tmp_path / 'labels'}", tmp_path / "velodyne")[2]
    )


def claim_a_billion(data, extension):
    if extension in ("las", "laz"):
        return data[:247] + struct.pack("<Q", 10**9) + data[255:]
    return data.replace(b"POINTS 300", b"POINTS 1000000000").replace(b"(300,), }       ", b"(1000000000,), }")


@pytest.mark.parametrize("extension", ["las", "laz", "pcd", "npy"])
@pytest.mark.parametrize("damage", [lambda data, _: data[:-500], lambda data, _: data[:60], claim_a_billion])
def test_a_truncated_or_lying_file_is_refused(tmp_path, cli, extension, damage):
    path = write_scan(tmp_path / f"bad.{extension}", XYZ, RGB)
    path.write_bytes(damage(path.read_bytes(), extension))
    status, _, log = cli("info", path)
    assert status == 1 and path.name in log


def test_a_missing_extra_names_the_install_command(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "iaf_jax.io.pcd", raising=False)
    monkeypatch.setitem(sys.modules, "pypcd4", None)
    with pytest.raises(UserError, match=r"pip install '\.\[pcd\]'"):
        io.read(tmp_path / "scan.pcd")


def test_real_files_have_their_expected_counts_and_bounds(reference_data, cli):
    with (reference_data / "data/formats/expected.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert len(rows) > 30
    for row in rows:
        facts = json.loads(cli("info", reference_data / "data/formats" / row["file"], "--json")[1])
        assert facts["points"] == int(row["points"]), row["file"]
        np.testing.assert_allclose(
            facts["min"] + facts["max"],
            np.array(f"{row['min']} {row['max']}".split(), float),
            atol=1e-4,
            rtol=1e-12,
            err_msg=row["file"],
        )


def ply_columns(path):
    """Every property of every element, read one value at a time."""
    header, body = path.read_bytes().split(b"end_header\n", 1)
    codes = dict(zip("char uchar short ushort int uint float double".split(), "bBhHiIfd", strict=True))
    codes |= {np.dtype(code).name: code for code in codes.values()}
    order, words, stream, columns = ">" if b"big_endian" in header else "<", iter(body.split()), BytesIO(body), {}

    def value(kind):
        if b"format ascii" in header:
            return np.dtype(codes[kind]).type(next(words).decode())
        return struct.unpack(order + codes[kind], stream.read(struct.calcsize(codes[kind])))[0]

    for block in header.decode().split("\nelement ")[1:]:
        (element, count), *lines = map(str.split, block.splitlines())
        for _ in range(int(count)):
            for _, *kinds, name in (line for line in lines if line[0] == "property"):
                length = value(kinds[1]) if kinds[0] == "list" else 1
                columns.setdefault((element, name), []).extend([length, *(value(kinds[-1]) for _ in range(length))])
    return columns


def independently_read(path):
    """The fields of a file, by its format's established reader or by a plain loop."""
    if path.suffix in (".las", ".laz", ".pcd"):
        table = pypcd4.PointCloud.from_path(path).pc_data if path.suffix == ".pcd" else laspy.read(path).points.array
        return {name: table[name] for name in table.dtype.names if not name.startswith("#")}
    if path.suffix == ".ply":
        return ply_columns(path)
    rows = [line.replace(",", " ").split() for line in path.read_text().splitlines() if line[0] in "-0123456789"]
    return dict(enumerate(np.array([row for row in rows if len(row) > 1], float).T))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["las", "ply", "pcd", "e57", "text"])
def test_real_files_go_through_predict_intact(reference_data, trained_run, tmp_path, cli, family):
    folder = reference_data / "data/formats" / family
    # Whatever their real unit, as millimetres they take few crops.
    status, _, log = cli("predict", f"--workdir={trained_run}", f"--output={tmp_path}", "--unit=mm", folder)
    assert status == 0, log
    for source in folder.iterdir():
        output = tmp_path / source.name.replace(".e57", ".laz")
        labelled = io.read(output)
        np.testing.assert_array_equal(labelled.fields["prediction"] >= 0, np.isfinite(labelled.xyz).all(axis=1))
        if family == "e57":
            np.testing.assert_allclose(laspy.read(output).xyz, io.read(source).xyz, atol=1e-7)
            continue
        after = independently_read(output)
        for name, values in independently_read(source).items():
            np.testing.assert_array_equal(after[name], values, err_msg=f"{source.name}: {name}")
        if family == "las":
            before, after = laspy.read(source).header, laspy.read(output).header
            assert before.parse_crs() == after.parse_crs() and np.array_equal(before.scales, after.scales)
            records = [
                {(r.user_id, r.record_id) for r in (*h.vlrs, *(h.evlrs or ())) if r.user_id != "copc"}
                for h in (before, after)
            ]
            assert records[0] <= records[1]
