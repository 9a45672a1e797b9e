import re

import numpy as np
import pytest

from iaf_jax.settings.configs import load_settings
from iaf_jax.settings.schema import flatten_keys, to_plain
from tests.helpers import REPOSITORY


def test_every_key_is_in_the_manual():
    table = (REPOSITORY / "docs/configuration.md").read_text()
    for key in flatten_keys(to_plain(load_settings("custom"))):
        if not key.startswith(("model.", "eval.ipbm.")) and key not in ("name", "joint"):
            assert re.search(rf"[`.]{key.split('.')[-1]}`", table), key


def test_the_ops_example_runs():
    blocks = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/python.md").read_text(), re.DOTALL)
    names = {}
    exec(next(block for block in blocks if "ops.knn" in block), names)
    assert np.asarray(names["up"])[names["voxels"].valid].min() > 0


@pytest.mark.parametrize(
    "switches",
    [
        "iaf_net model.focalisation=False model.aux_weights=0,0,0,0,0 model.pooling=max model.correlations=False",
        "refl_minkunet18 model.layers=0 model.spatial=False model.semantic=False model.backbone.voxel=0.1",
    ],
)
def test_documented_switches_reach_the_model(switches):
    name, *pairs = switches.split()
    overrides = dict(pair.split("=") for pair in pairs)
    before, after = (flatten_keys(to_plain(load_settings(f"s3dis:{name}", each))) for each in ({}, overrides))
    assert {key for key in before if before[key] != after[key]} - {"crop.voxel"} == set(overrides)
