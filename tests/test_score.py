import csv
import json

import numpy as np
import pytest

import iaf_jax
from tests.helpers import snapshot, write_scan

_rng = np.random.default_rng(0)
XYZ, TRUTH = _rng.uniform(0, 5, (600, 3)), np.resize(np.array([2, 6, 65, 9], np.uint8), 600)
PREDICTION = np.where(np.arange(600) < 120, 2, TRUTH).astype(np.uint8)
DESCRIPTION = {"classes": {"2": "=cmd()", "6": "<b>roof</b>", "65": "wire", "7": "unseen"}, "ignore": [9]}
WRITERS = {
    "ply": lambda path: write_scan(path, XYZ + 100, label=TRUTH, prediction=PREDICTION),
    "PLY": lambda path: write_scan(path, XYZ, label=PREDICTION),
    "laz": lambda path: write_scan(path, XYZ, prediction=PREDICTION),
    "npy": lambda path: np.save(path, PREDICTION[:, None]),
    "txt": lambda path: np.savetxt(path, PREDICTION),
    "csv": lambda path: path.write_bytes(("\ufeffclass\r\n" + "\r\n".join(map(str, PREDICTION)) + "\r\n\r\n").encode()),
    "label": lambda path: (PREDICTION.astype("<u4") + (3 << 16)).tofile(path),
}


@pytest.fixture
def folders(tmp_path):
    (tmp_path / "predicted").mkdir()
    for name in "ab":
        write_scan(tmp_path / f"val/{name}.ply", XYZ, label=TRUTH)
        WRITERS["npy"](tmp_path / f"predicted/{name}.npy")
    (tmp_path / "dataset.json").write_text(json.dumps(DESCRIPTION))
    return f"--truth={tmp_path / 'val'}", f"--prediction={tmp_path / 'predicted'}"


@pytest.mark.parametrize("extension", WRITERS)
def test_any_form_of_prediction_gives_the_same_scores(folders, tmp_path, cli, extension):
    (tmp_path / "predicted/b.npy").unlink()
    WRITERS[extension](tmp_path / f"predicted/b.{extension}")
    scores = json.loads(cli("score", *folders, "--json")[1])
    assert scores["iou"] == {"=cmd()": pytest.approx(100 * 150 / 210), "<b>roof</b>": 80, "unseen": None, "wire": 80}
    assert scores["points"] == 900 and sum(scores["ipbm"]["original"].values()) == pytest.approx(100 - scores["oa"])


def test_without_a_description_the_codes_found_are_the_classes(folders, tmp_path, cli):
    (tmp_path / "dataset.json").unlink()
    np.save(tmp_path / "predicted/a.npy", np.full(600, -1))
    scores = json.loads(cli("score", *folders, "--ignore=65", "--k=20", "--json")[1])
    assert list(scores["iou"]) == ["2", "6", "9"] and scores["oa"] == pytest.approx(100 * 390 / 900)
    assert scores["ipbm_details"]["settings"]["k"] == 20


def test_error_kinds_and_a_csv_in_which_names_stay_text(folders, tmp_path, cli):
    assert cli("score", *folders, f"--errors={tmp_path / 'errors'}", f"--csv={tmp_path / 'out.csv'}")[0] == 0
    kinds = iaf_jax.read(tmp_path / "errors/a.ply").fields["error_kind"]
    np.testing.assert_array_equal(
        kinds, np.where(TRUTH == 9, -1, PREDICTION != TRUTH)
    )  # All isolated: m / K = 60 / 450.
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        assert [row["name"] for row in csv.DictReader(file)][:2] == ["'=cmd()", "<b>roof</b>"]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda root: np.save(root / "predicted/a.npy", PREDICTION[1:]), ["a.npy", "600 and 599"]),
        (lambda root: (root / "predicted/a.npy").unlink(), ["a.ply", "paired by name"]),
        (lambda root: np.save(root / "predicted/c.npy", PREDICTION), ["c.npy", "paired by name"]),
        (lambda root: np.save(root / "predicted/b.npy", PREDICTION + 100), ["b.npy", "102"]),
        (lambda root: np.save(root / "predicted/b.npy", PREDICTION + 0.5), ["b.npy", "whole numbers"]),
        (lambda root: write_scan(root / "val/b.ply", XYZ, label=TRUTH + 1), ["b.ply", "66"]),
        (lambda root: np.save(root / "predicted/b.npy", np.c_[XYZ, PREDICTION][::-1]), ["b.npy", "same order"]),
    ],
)
def test_a_mismatch_is_refused_with_the_files_name(folders, tmp_path, cli, spoil, words):
    spoil(tmp_path)
    status, output, log = cli("score", *folders)
    assert status == 1 and not output and all(word in log for word in words), log


def test_error_kinds_never_overwrite_an_input(folders, tmp_path, cli):
    before = snapshot(tmp_path)
    assert cli("score", *folders, f"--errors={tmp_path / 'val'}")[0] == 1 and snapshot(tmp_path) == before


def test_pointnets_predictions_give_the_reference_values(reference_data, cli):
    truth, prediction = reference_data / "data/s3dis-rooms/val", reference_data / "data/s3dis-pointnet-predictions"
    scores = json.loads(cli("score", f"--truth={truth}", f"--prediction={prediction}", "--json")[1])
    got = [scores["oa"], scores["miou"], *(value for subset in scores["ipbm"].values() for value in subset.values())]
    assert got == pytest.approx(
        [84.171, 58.046, 5.265, 6.450, 4.114, 6.421, 7.666, 3.602, 10.943, 8.331, 2.519], abs=0.03
    )
