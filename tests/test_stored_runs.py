"""Run folders of every released format version must go on opening.

Each archive holds miniature runs on generated data, and for each a scan with the labels that it gave then. Never
regenerate one: add a new archive with each new version.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import iaf_jax

ARCHIVES = Path(__file__).parent / "stored_runs"


@pytest.mark.parametrize("run", ["iaf_net", "refl_minkunet"])
@pytest.mark.parametrize("version", [1])
def test_a_stored_run_predicts_as_it_did_and_reports(tmp_path, cli, version, run):
    shutil.unpack_archive(ARCHIVES / f"version{version}.zip", tmp_path)
    scan = iaf_jax.read(tmp_path / f"{run}.ply")
    labels, confidence = iaf_jax.load(tmp_path / run).predict(scan.xyz, scan.rgb)
    assert np.mean(labels == scan.fields["prediction"]) > 0.99
    assert np.median(np.abs(confidence - scan.fields["confidence"])) < 1e-3
    assert cli("report", f"--workdir={tmp_path / run}")[0] == 0


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 999}')
    with pytest.raises(iaf_jax.UserError, match="Upgrade"):
        iaf_jax.load(tmp_path)
