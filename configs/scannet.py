"""ScanNet v2, scored on its validation scans, with each model's own recipe.

    python -m iaf_jax.main --config=configs/scannet.py --config.data.root=DIR
    python -m iaf_jax.main --config=configs/scannet.py:refl_minkunet34c --config.data.root=DIR

The first is IAF-Net's protocol: 1.5 m blocks, no colour, and semantic voxel accuracy (its paper reports 85.8).
The second is REFL-Net's: 2 cm voxels and mIoU (73.4). Neither run has been repeated with this code.
"""

from ml_collections import ConfigDict

from iaf_jax.settings.configs import base_config


def get_config(model: str = "iaf_net") -> ConfigDict:
    config = base_config(model, recipe="scannet")
    config.data.kind = "scannet"
    config.data.root = "data/scannet"
    config.eval.checkpoint = "latest"  # The papers report on these scans, so they must not choose the checkpoint.
    return config
