import re

import numpy as np
import pytest

from iaf_jax.settings.configs import load_settings
from iaf_jax.settings.schema import flatten_keys, to_plain
from iaf_jax.training.losses import find_loss
from tests.helpers import REPOSITORY


def test_every_key_is_in_the_manual():
    table = (REPOSITORY / "docs/configuration.md").read_text()
    for key in flatten_keys(to_plain(load_settings("custom"))):
        if not key.startswith(("model.", "eval.ipbm.")) and key not in ("name", "joint"):
            assert re.search(rf"[`.]{key.split('.')[-1]}`", table), key


def run_example(page, holding, **names):
    blocks = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs" / page).read_text(), re.DOTALL)
    exec(next(block for block in blocks if holding in block), names)
    return names


@pytest.mark.slow
def test_the_training_loop_example_learns():
    assert run_example("extending.md", "network.init")["loss"] < 0.1


def test_the_loss_example_is_the_brier_score(monkeypatch):
    monkeypatch.setattr("iaf_jax.training.callbacks._registered", {})
    run_example("extending.md", "register_loss(")
    assert find_loss("brier")(np.zeros((2, 4)), np.arange(2), np.arange(2) < 1) == 0.75**2 + 3 * 0.25**2


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page, file, anchor)


def test_the_ops_example_runs():
    names = run_example("python.md", "ops.knn")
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
