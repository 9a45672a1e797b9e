import struct

import numpy as np
import pytest

from iaf_jax import UserError, io
from iaf_jax.io.cloud import NO_LABEL, as_rgb8

VERTICES = [(0.5, -1.25, 3.0, 200, 7), (1.0, 2.0, 1e-3, 0, -3), (4.0, 5.0, 6.0, 255, 9), (7.0, 8.0, 9.0, 1, 0)]
HEADER = """ply
format {} 1.0
comment made by a test
element face {}
property list uchar int vertex_indices
property uchar flag
element vertex 4
property float x
property float32 y
property double z
property uchar shade
property short label
end_header
"""


def ply_bytes(encoding, faces):
    header = HEADER.format(encoding, len(faces)).encode()
    rows = [(f"B{len(face)}iB", (len(face), *face, 5)) for face in faces] + [("ffdBh", vertex) for vertex in VERTICES]
    if encoding == "ascii":
        return header + "".join(" ".join(map(str, row)) + "\n" for _, row in rows).encode()
    return header + b"".join(struct.pack((">" if "big" in encoding else "<") + code, *row) for code, row in rows)


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
@pytest.mark.parametrize("faces", [[], [(0, 1, 2), (1, 2, 3)], [(0, 1, 2), (0, 1, 2, 3), (3, 2, 1)]])
def test_every_encoding_is_written_back_whole_as_little_endian(tmp_path, encoding, faces):
    (tmp_path / "in.PLY").write_bytes(ply_bytes(encoding, faces))
    cloud = io.read(tmp_path / "in.PLY")
    assert list(zip(*cloud.fields.values(), strict=True)) == VERTICES
    io.write(tmp_path / "out.ply", cloud)
    header, body = (tmp_path / "out.ply").read_bytes().split(b"end_header\n")
    assert b"binary_little_endian" in header and b"comment made by a test" in header
    expected = [struct.pack("<ffdBh", *vertex) for vertex in VERTICES]
    assert body == b"".join(expected + [struct.pack(f"<B{len(face)}iB", len(face), *face, 5) for face in faces])


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b" ", b"\t").replace(b"\n", b" \n\n"),
        lambda text: text.rstrip(),
        lambda text: text.replace(b" 200 ", b" 200.000000 "),
        lambda text: text.replace(b"a test", "Zoë".encode("latin-1")),
    ],
)
def test_ascii_as_people_save_it(tmp_path, resave):
    (tmp_path / "in.ply").write_bytes(resave(ply_bytes("ascii", [(0, 1, 2)])))
    assert list(zip(*io.read(tmp_path / "in.ply").fields.values(), strict=True)) == VERTICES


@pytest.mark.parametrize(
    ("encoding", "damage", "cause"),
    [
        ("binary_little_endian", lambda data: data[:-3], "ends before"),
        ("binary_little_endian", lambda data: data.replace(b"vertex 4", b"vertex 1000000000"), "1,000,000,000"),
        ("ascii", lambda data: data.replace(b"vertex 4", b"vertex 1000000000"), "1,000,000,000"),
        ("ascii", lambda data: data.replace(b"vertex 4", b"vertex 3"), "more rows"),
        ("ascii", lambda data: data.replace(b" 200 ", b" 300 "), "300"),
        ("ascii", lambda data: data.replace(b"-1.25", b"oops"), "oops"),
        ("ascii", lambda data: data.replace(b"double z", b"double height"), "no field `z`"),
        ("ascii", lambda data: b"", "header"),
    ],
)
def test_a_broken_file_is_refused_with_its_name_and_the_cause(tmp_path, encoding, damage, cause):
    (tmp_path / "bad.ply").write_bytes(damage(ply_bytes(encoding, [])))
    with pytest.raises(UserError, match=f"bad.ply.*{cause}"):
        io.read(tmp_path / "bad.ply")


@pytest.mark.parametrize("encoding", ["ascii", "binary_big_endian"])
def test_random_damage_is_read_or_refused_but_never_crashes(tmp_path, encoding):
    rng, intact, refusals = np.random.default_rng(0), ply_bytes(encoding, [(0, 1, 2), (0, 1, 2, 3)]), 0
    for _ in range(400):
        data = bytearray(intact[: rng.integers(len(intact) - 20, len(intact) + 60)])
        data[rng.integers(len(data))] = rng.choice(list(b"\0\xff 09-\nx"))
        (tmp_path / "fuzz.ply").write_bytes(data)
        try:
            assert io.read(tmp_path / "fuzz.ply").xyz.shape[1] == 3
        except UserError:
            refusals += 1
    assert 0 < refusals < 400


@pytest.mark.parametrize(("dtype", "factor"), [("u2", 1), ("u2", 256), ("u2", 257), ("f4", 1), ("f4", 1 / 255)])
def test_every_colour_depth_gives_the_same_bytes(dtype, factor):
    colors = np.arange(256, dtype=np.uint8).repeat(3).reshape(-1, 3)
    np.testing.assert_array_equal(as_rgb8((colors.astype(float) * factor).astype(dtype)), colors)


def test_cloudcompare_labels_are_found_and_must_be_whole():
    assert io.Cloud({"scalar_Label": np.array([2.0, np.nan])}).labels().tolist() == [2, NO_LABEL]
    with pytest.raises(UserError, match=r"2\.5"):
        io.Cloud({"label": np.array([2.5])}).labels()
