"""Nothing of an input is lost on the way to an output."""

import struct
from dataclasses import replace

import laspy
import lzf
import numpy as np
import pye57
import pyproj
import pytest
from pye57 import libe57

from iaf_jax import UserError, io
from iaf_jax.io.cloud import Labelling, single_columns
from iaf_jax.io.frame import to_metres
from tests.helpers import write_scan
from tests.las_files import XYZ, descriptor, geo_keys, patched, write_las
from tests.test_formats import ply_columns

ROWS, FOOT = np.arange(200), 1200 / 3937


def labelled(source, suffix=".laz", size=70, **fields):
    """Streamed, as `predict` writes."""
    added = fields or {"prediction": ROWS.astype("i4")}
    chunks = io.read_chunks(source, None, size)
    parts = (
        each.with_fields({k: x[n * size :][: len(each)] for k, x in added.items()}) for n, each in enumerate(chunks)
    )
    io.write_chunks(output := source.with_name(f"out{suffix}"), parts)
    return output


@pytest.mark.parametrize("repeats", [False, True])
def test_fields_in_several_extra_bytes_records_keep_their_names(tmp_path, repeats):
    first, second = descriptor("Deviation", 3), descriptor("Group", 6)
    records = [first, (*second[:2], first[2] * repeats + second[2])]
    extras = np.rec.fromarrays([ROWS.astype("<u2"), -ROWS.astype("<i4")]).tobytes()
    after = laspy.read(labelled(write_las(tmp_path / "a.las", records=records, extras=extras)))
    np.testing.assert_array_equal([after["Deviation"], -after["Group"], after["prediction"]], [ROWS] * 3)


@pytest.mark.parametrize("size", [2, 8, 13, 16, 24])
@pytest.mark.parametrize("described", [False, True])
def test_bytes_of_no_known_type_are_kept(tmp_path, size, described):
    extras = np.random.default_rng(size).bytes(200 * size)
    source = write_las(tmp_path / "a.las", records=[descriptor("raw", 0, size)] * described, extras=extras)
    after = laspy.read(labelled(source)).points.array
    assert np.column_stack([after[n] for n in after.dtype.names if n.startswith(("raw", "Extra"))]).tobytes() == extras
    np.testing.assert_array_equal(after["prediction"], ROWS)


def wkt(crs):
    return "LASF_Projection", 2112, pyproj.CRS(crs).to_wkt("WKT1_GDAL").encode() + b"\0"


@pytest.mark.parametrize(
    ("records", "wkt_counts", "metres"),
    [
        ([geo_keys({1024: 1, 3072: 26910, 4096: 6360})], False, [1, 1, FOOT]),
        ([geo_keys({3072: 26910, 4096: 6360, 4099: 9001})], False, [1, 1, 1]),
        ([geo_keys({3072: 26910, 3076: 9003}), wkt(26910)], True, [1, 1, 1]),
        ([geo_keys({3072: 2263}), wkt(26910)], False, [FOOT] * 3),
        ([geo_keys({2048: 4269, 3072: 32767, 3076: 9002})], False, [0.3048] * 3),
    ],
)
def test_units_are_as_the_las_specification_says(tmp_path, records, wkt_counts, metres):
    source = write_las(tmp_path / "a.las", point_format=1, records=records, wkt=wkt_counts)
    np.testing.assert_allclose(to_metres(io.read(source)), XYZ * metres, atol=1e-9)


def test_widening_states_the_same_crs_as_wkt1(tmp_path):
    keys = geo_keys({1024: 1, 3072: 26910, 3076: 9003, 4096: 5703, 4099: 9003})
    source = write_las(tmp_path / "a.las", version="1.2", point_format=1, records=[keys])
    header = laspy.read(labelled(source, classification=np.full(200, 65))).header
    crs = header.parse_crs()
    assert header.global_encoding.wkt and header.vlrs.get("WktCoordinateSystemVlr")[0].string.startswith("COMPD_CS[")
    assert [axis.unit_conversion_factor for axis in crs.axis_info] == pytest.approx([FOOT] * 3)
    in_metres = pyproj.Transformer.from_crs(crs.sub_crs_list[0], 26910).transform(2e6, 1.5e7)
    assert in_metres == pytest.approx((2e6 * FOOT, 1.5e7 * FOOT), abs=1e-3) and "NAVD88" in crs.sub_crs_list[1].name


def test_header_records_are_copied_byte_for_byte(tmp_path):
    records = [geo_keys({3072: 2992}, padding=1), ("LASF_Spec", 0, struct.pack("B15s", 3, b"low_veg/grass"))]
    before = write_las(tmp_path / "a.las", version="1.2", point_format=1, records=records).read_bytes()
    assert before[227 : struct.unpack_from("<I", before, 96)[0]] in labelled(tmp_path / "a.las").read_bytes()


def test_no_data_is_kept_and_ranges_are_true(tmp_path):
    extras = np.where(ROWS == 5, -9999, ROWS - 20).astype("<i2").tobytes()
    source = write_las(tmp_path / "a.las", records=[descriptor("height", 4, 7, -9999)], extras=extras)
    stored = labelled(source, ".las").read_bytes()
    assert struct.unpack_from("<q16xq16xq", stored, stored.index(b"height") + 36) == (-9999, -20, 179)


@pytest.mark.parametrize("version", ["1.3", "1.4"])
def test_waveforms_are_where_the_header_says(tmp_path, version):
    source = write_las(tmp_path / "a.las", version=version, point_format=4)
    end, record = source.stat().st_size, struct.pack("<2x16sHQ32x", b"LASF_Spec", 65535, 5) + b"waves"
    source.write_bytes(source.read_bytes() + record)
    patched(source, 227, *(("<QQI", end, end, 1) if version == "1.4" else ("<Q", end)))
    stored = labelled(source).read_bytes()
    assert (
        stored[struct.unpack_from("<Q", stored, 227)[0] :] == record
        and len(laspy.read(tmp_path / "out.laz").evlrs) == 1
    )


def test_a_legacy_count_alone_is_enough_and_is_written_too(tmp_path):
    source = patched(patched(write_las(tmp_path / "a.las", point_format=1), 247, "<Q", 0), 107, "<I", 200)
    stored = labelled(source).read_bytes()
    assert struct.unpack_from("<I", stored, 107) == struct.unpack_from("<Q", stored, 247) == (200,)


def test_laz_with_no_chunk_table_is_read(tmp_path):
    data = (source := write_las(tmp_path / "a.laz")).read_bytes()
    start = struct.unpack_from("<I", data, 96)[0]
    source.write_bytes(data[: struct.unpack_from("<q", data, start)[0]])
    np.testing.assert_allclose(io.read(patched(source, start, "<q", -1)).xyz, XYZ)


@pytest.mark.parametrize("field", ["classification", "prediction"])
def test_las_carries_its_class_names(tmp_path, field):
    labelling = Labelling(field, {2: "ground", 6: "bâtiment of a long name"})
    cloud = replace(io.read(write_las(tmp_path / "a.las")), labelling=labelling)
    io.write(tmp_path / "out.laz", cloud.with_fields({field: np.full(200, 6)}))
    tables = laspy.read(tmp_path / "out.laz").vlrs.get("ClassificationLookupVlr")
    assert [table[2] for table in tables] == ["ground"] * (field == "classification")
    assert io.read(tmp_path / "out.laz").labelling == labelling


def write_e57(path, scans):
    """Each scan is its columns as (type, values), and its other parts as nested dictionaries."""
    with pye57.E57(str(path), mode="w") as e57:
        file = e57.image_file

        def node(value):
            if not isinstance(value, dict):
                return libe57.FloatNode(file, float(value))
            structure = libe57.StructureNode(file)
            for name, part in value.items():
                structure.set(name, node(part))
            return structure

        for columns, parts in scans:
            columns = {f"cartesian{axis}": values for axis, values in zip("XYZ", XYZ.T, strict=True)} | columns
            prototype, scan, buffers = libe57.StructureNode(file), node(parts), libe57.VectorSourceDestBuffer()
            for name, values in columns.items():
                prototype.set(name, node(0) if values.dtype.kind == "f" else libe57.IntegerNode(file, 0, 0, 65535))
            scan.set("points", points := libe57.CompressedVectorNode(file, prototype, libe57.VectorNode(file, True)))
            e57.data3d.append(scan)
            for name, values in (held := {name: values.astype(float) for name, values in columns.items()}).items():
                buffers.append(libe57.SourceDestBuffer(file, name, values, 200, True, True))
            (writer := points.writer(buffers)).write(len(held["cartesianX"]))
            writer.close()
    return path


def test_e57_is_scaled_by_each_scans_limits_and_posed_by_name(tmp_path):
    def scan(top, rotation):
        names = [f"color{name}" for name in ("Red", "Green", "Blue")]
        limits = {f"{name}{end}": x for name in names for end, x in (("Maximum", top), ("Minimum", 0))}
        columns = dict.fromkeys(names, np.full(200, top)) | {"isColorInvalid": (ROWS == 0) * 1}
        return columns, {"colorLimits": limits, "pose": {"rotation": rotation, "translation": {"z": 1, "y": 0, "x": 0}}}

    scans = [scan(4095, {"x": 0, "y": 0, "z": 0, "w": 1}), scan(255, {"z": 0.5**0.5, "w": 0.5**0.5, "x": 0, "y": 0})]
    cloud = io.read(write_e57(tmp_path / "a.e57", scans))
    np.testing.assert_allclose(cloud.xyz - [0, 0, 1], np.r_[XYZ, XYZ[:, [1, 0, 2]] * [-1, 1, 1]], atol=1e-9)
    np.testing.assert_array_equal(cloud.rgb[:, 1], np.tile(255 * (ROWS > 0), 2))


def test_e57s_intensity_and_returns_reach_laz(tmp_path):
    limits = {"intensityLimits": {"intensityMinimum": 0, "intensityMaximum": 1}}
    returns = {"returnIndex": ROWS % 2, "returnCount": np.full(200, 2)}
    source = write_e57(tmp_path / "a.e57", [({"intensity": ROWS / 250} | each, limits) for each in (returns, {})])
    io.write(tmp_path / "out.laz", io.read(source))
    after = laspy.read(tmp_path / "out.laz")
    np.testing.assert_allclose(after.intensity, np.tile(ROWS / 250 * 65535, 2), atol=0.5)
    np.testing.assert_array_equal(after.return_number, np.r_[ROWS % 2 + 1, [1] * 200])
    np.testing.assert_array_equal(after.number_of_returns, np.repeat([2, 1], 200))


def write_pcd(path, fields, sizes, counts, encoding, body):
    lines = [
        f"FIELDS {fields}",
        f"SIZE {sizes}",
        f"TYPE {' '.join('FU'[n == '1'] for n in sizes.split())}",
        f"COUNT {counts}",
    ]
    path.write_bytes("\n".join([*lines, "WIDTH 200", "HEIGHT 1", "POINTS 200", f"DATA {encoding}\n"]).encode() + body)
    return io.read(path)


def test_compressed_pcd_arrays_and_empty_padding_are_as_pcl_has_them(tmp_path):
    histograms = np.arange(600, dtype="<f4").reshape(200, 3) % 7
    data = XYZ.T.astype("<f4").tobytes() + histograms.tobytes()
    body = struct.pack("<II", len(packed := lzf.compress(data)), len(data)) + packed
    cloud = write_pcd(tmp_path / "a.pcd", "x y z fpfh", "4 4 4 4", "1 1 1 3", "binary_compressed", body)
    np.testing.assert_array_equal(cloud.fields["fpfh"], histograms)
    body = np.c_[XYZ, ROWS].astype("<f4").tobytes()
    cloud = write_pcd(tmp_path / "b.pcd", "x y z _ intensity", "4 4 4 1 4", "1 1 1 0 1", "binary", body)
    np.testing.assert_array_equal(cloud.channels["intensity"], ROWS)


@pytest.mark.parametrize("suffix", [".ply", ".laz", ".pcd"])
def test_a_cloud_cut_to_fewer_rows_is_valid(tmp_path, suffix):
    cloud = io.read(write_scan(tmp_path / f"a{suffix}", XYZ, wide=ROWS * 2**33, narrow=ROWS))
    for part in (
        cloud.with_fields({k: x[:50] for k, x in cloud.fields.items()}),
        next(io.read_chunks(cloud.name, None, 50)),
    ):
        io.write(output := tmp_path / f"out{suffix}", part)
        np.testing.assert_array_equal(io.read(output).fields["wide"], ROWS[: len(part)] * 2**33)
    assert b"int64" not in output.read_bytes()
    with pytest.raises(UserError, match="200 points"):
        cloud.with_fields({"narrow": ROWS[:50]})


@pytest.mark.parametrize("encoding", ["binary_little_endian", "binary_big_endian", "ascii"])
def test_a_ply_with_lists_of_any_length_and_another_element_name(tmp_path, encoding):
    properties = "property float x\nproperty list uchar uint views\nproperty float y\nproperty float z"
    rows = [(x, n % 4, *range(n, n + n % 4), y, z) for n, (x, y, z) in enumerate(XYZ.tolist())]
    order = {"binary_little_endian": "<", "binary_big_endian": ">"}.get(encoding)
    body = [struct.pack(f"{order}fB{r[1]}Iff", *r) if order else " ".join(map(str, r)).encode() + b"\n" for r in rows]
    header = f"ply\nformat {encoding} 1.0\nelement testing 200\n{properties}\nend_header\n"
    (source := tmp_path / "a.ply").write_bytes(header.encode() + b"".join(body))
    np.testing.assert_allclose(io.read(source).xyz, XYZ, atol=1e-6)
    after = ply_columns(labelled(source, ".ply"))
    assert after["vertex", "views"] == ply_columns(source)["testing", "views"]
    assert after["vertex", "prediction"][1::2] == ROWS.tolist()


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("suffix", [".ply", ".las", ".laz", ".pcd", ".npy", ".csv", ".xyz"])
def test_random_fields_survive_each_writer(tmp_path, suffix, seed):
    rng = np.random.default_rng(seed)
    names = ["a", "Pulse width", "Pulse_width", "h(m)", "température", "x2", "a.b-c", "Intensity", "user_data", "n,1"]
    kinds, count, fields = "u1 i1 u2 i2 u4 i4 i8 u8 f2 f4 f8 ? >f4 >i2".split(), rng.choice([1, 2, 150]), {}
    for name in rng.choice(names, rng.integers(1, 7), replace=False).tolist():
        dtype, shape = np.dtype(rng.choice(kinds)), (count, *[3] * (rng.random() < 0.2))
        top = 1000 if dtype.kind == "f" else 2 if dtype.kind == "b" else min(np.iinfo(dtype).max, 2**52)
        fields[name] = rng.uniform(-top * (dtype.kind in "if"), top, shape).astype(dtype)
    xyz = np.round(rng.uniform(-500, 500, (count, 3)) + rng.choice([0, 4e6]), 3)
    once = io.read(write_scan(tmp_path / f"a{suffix}", xyz, **fields))
    io.write(tmp_path / f"b{suffix}", once.with_fields({"added": np.arange(count)}))
    for cloud in (once, io.read(tmp_path / f"b{suffix}")):
        np.testing.assert_allclose(cloud.xyz, xyz, atol=1e-6, rtol=0)
        stored = single_columns(cloud.fields)
        for name, values in single_columns(fields).items():
            key = "".join(filter(str.isalpha, name.lower()))[:4]  # A format may have to respell a name.
            assert any(
                np.array_equal(x, values)
                for own, x in stored.items()
                if key in "".join(filter(str.isalpha, own.lower()))
            ), name
