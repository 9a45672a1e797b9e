import csv

import numpy as np
import pytest

from iaf_jax import UserError, io

_rng = np.random.default_rng(0)
XYZ = np.round(_rng.uniform(-5, 5, (40, 3)) + [600_000, 4_800_000, 0], 4)
RGB, LABEL = _rng.integers(0, 256, (40, 3)), np.resize([2, 6], 40)
NORMALS = np.round(XYZ % 1 / np.linalg.norm(XYZ % 1, axis=1, keepdims=True), 4)
ROWS = [[*map(repr, xyz), *map(str, rgb), str(label)] for xyz, rgb, label in zip(XYZ.tolist(), RGB, LABEL, strict=True)]
TITLES = ["X", "Y", "Z", "Red", "Green", "Blue", "Label"]


def saved(tmp_path, text, name="scan.txt"):
    (tmp_path / name).write_bytes(text.encode())
    return tmp_path / name


def spelled(delimiter=" ", decimal=".", quote="", before="", after="", newline="\n", header=False, rows=ROWS):
    lines = [
        delimiter.join(f"{quote}{cell.replace('.', decimal)}{quote}" for cell in row)
        for row in [TITLES] * header + rows
    ]
    return (before + "\n".join(lines) + after).replace("\n", newline)


def assert_is_the_scan(cloud):
    np.testing.assert_array_equal(cloud.xyz, XYZ)
    np.testing.assert_array_equal(cloud.rgb, RGB)
    np.testing.assert_array_equal(cloud.labels(), LABEL)


def test_every_mix_of_the_ways_people_save_text_reads_the_same(tmp_path):
    rng = np.random.default_rng(1)
    dialects = [
        (" ", "."),
        ("   ", "."),
        (",", "."),
        (", ", "."),
        ("\t", "."),
        (";", "."),
        (";", ","),
        ("\t", ","),
        (" ", ","),
    ]
    choices = {
        "before": ["", "\ufeff", "40\n", "Survey of 12 May 2024\n\n", "# made by a scanner, v2\n", "\n\n"],
        "after": ["", "\n", "\n\n\n", "\n,,,,\n", "\n# end\n"],
        "newline": ["\n", "\r\n", "\r"],
        "quote": ["", "", '"'],
        "header": [False, True],
    }
    for _ in range(300):
        options = {key: values[rng.integers(len(values))] for key, values in choices.items()}
        text = spelled(*dialects[rng.integers(len(dialects))], **options)
        assert_is_the_scan(io.read(saved(tmp_path, text, rng.choice(["scan.txt", "SCAN.CSV", "scan.xyz"]))))


@pytest.mark.parametrize(
    "text",
    [
        "//X Y Z R G B scalar_Classification\n40\n" + spelled(),
        "Easting (m),Northing (m),Elevation (m),r,g,b,class\n" + spelled(","),
        "25\n" + spelled(rows=ROWS[:25]) + "\n15\n" + spelled(rows=ROWS[25:]),
        spelled(",", ",", '"', header=True),
        spelled(";", rows=[[f"{float(cell):,.4f}" for cell in row[:3]] + row[3:] for row in ROWS]),
        "id,Y,X,Z,r,g,b,label,note\n"
        + "".join(f'P{n},{r[1]},{r[0]},{",".join(r[2:])},"a, b"\n' for n, r in enumerate(ROWS)),
    ],
    ids=[
        "CloudCompare",
        "surveyor's titles",
        "two counted blocks",
        "quoted decimal commas",
        "thousands",
        "text columns",
    ],
)
def test_particular_layouts(tmp_path, text):
    assert_is_the_scan(io.read(saved(tmp_path, text)))


@pytest.mark.parametrize(
    ("columns", "names"),
    [
        ([LABEL], "label"),
        ([XYZ[:, 2] + 5], "intensity"),
        ([*RGB.T], "red green blue"),
        ([*RGB.T / 255], "red green blue"),
        ([*NORMALS.T], "nx ny nz"),
        ([RGB[:, 0] - 2000, *RGB.T], "intensity red green blue"),
        ([*RGB.T, *NORMALS.T, LABEL], "red green blue nx ny nz label"),
    ],
)
def test_columns_are_told_by_their_values(tmp_path, columns, names):
    table = np.column_stack([XYZ, *columns])
    np.savetxt(tmp_path / "scan.xyz", table)
    np.save(tmp_path / "scan.npy", table)
    for name in ("scan.xyz", "scan.npy"):
        assert list(io.read(tmp_path / name).fields) == ["x", "y", "z", *names.split()]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (spelled(rows=[row[:6] + row[4:5] for row in ROWS]), "column 4 or 5.*--columns"),
        (spelled(",", rows=[[str(n + 1), *row[:3]] for n, row in enumerate(ROWS)]), "point numbers.*--columns"),
        ("a,b,c,d,u,v,w\n" + spelled(","), "column of x.*--columns"),
        (spelled()[:-9], "line 40"),
        (spelled().replace(ROWS[20][1], "4.8.1"), "line 21.*4.8.1"),
        (spelled().replace(ROWS[0][1], "oops"), "line 1.*oops"),
        (spelled(",").replace(ROWS[9][0], "#DIV/0!"), "line 10.*#DIV/0!"),
        ("1000000000\n" + spelled(), "promises 1,000,000,000"),
        (spelled(";", rows=ROWS[:20]) + "\n" + spelled(";", ",", rows=ROWS[20:]), "decimal"),
        ("", "no rows"),
        (spelled().encode("utf-16").decode("latin-1"), "UTF-8"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_what_is_ambiguous_or_broken_is_refused_with_the_cause(tmp_path, text, cause):
    with pytest.raises(UserError, match=f"scan.txt.*{cause}"):
        io.read(saved(tmp_path, text))


def test_columns_settle_an_ambiguous_file(tmp_path):
    path = saved(tmp_path, spelled(rows=[[str(n), row[1], row[0], *row[2:]] for n, row in enumerate(ROWS)]))
    assert_is_the_scan(io.read(path, columns="_,y,x,z,red,green,blue,label"))


def test_random_damage_is_read_or_refused_but_never_crashes(tmp_path):
    rng, refusals = np.random.default_rng(2), 0
    for _ in range(300):
        text = list(spelled(rng.choice([" ", ",", ";"]), header=bool(rng.integers(2)), rows=ROWS[: rng.integers(1, 6)]))
        for place in rng.integers(len(text), size=rng.integers(1, 5)):
            text[place] = rng.choice(list('\0\n\r,;." \t#-e²'))
        try:
            assert io.read(saved(tmp_path, "".join(text))).xyz.shape[1] == 3
        except UserError:
            refusals += 1
    assert 0 < refusals < 300


def test_a_file_is_written_back_in_its_own_dialect(tmp_path):
    cloud = io.read(saved(tmp_path, spelled(";", ",", header=True), "in.csv"))
    io.write(tmp_path / "out.csv", cloud.with_fields({"prediction": LABEL}))
    with (tmp_path / "out.csv").open() as file:
        rows = list(csv.reader(file, delimiter=";"))
    assert rows == [[*TITLES, "prediction"], *([cell.replace(".", ",") for cell in row] + row[-1:] for row in ROWS)]
