"""ScanNet200, scored on its validation scans, with each model's recipe for ScanNet.

    iaf-jax --config=scannet200 --config.data.root=DIR
    iaf-jax --config=scannet200:minkunet34c --config.data.root=DIR
    iaf-jax submit --workdir=RUN --output=submission.zip

These have not been run on the whole data set.
"""

from ml_collections import ConfigDict

from iaf_jax.settings.configs import base_config


def get_config(model: str = "lean") -> ConfigDict:
    config = base_config(model, recipe="scannet")
    config.data.kind = "scannet200"
    config.data.root = "data/scannet"  # The same download.
    config.train.class_balance = config.train.class_balance or 0.5  # Most classes are rare, and each counts the same.
    config.eval.checkpoint = "latest"  # Papers report on these scans, so they must not choose the checkpoint.
    return config
