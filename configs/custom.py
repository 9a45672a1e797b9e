"""Your own folder of labelled scans. docs/data.md describes its layout.

iaf-jax --config=custom --config.data.root=DIR --config.train.minutes=10
"""

from ml_collections import ConfigDict

from iaf_jax.settings.configs import base_config


def get_config(model: str = "lean_small") -> ConfigDict:
    config = base_config(model)
    config.data.kind = "folder"
    config.data.root = "data/custom"
    config.data.scale = None  # From the point spacing.
    config.augment.channel_drop = 0.1
    if config.joint:
        config.joint.augment.channel_drop = 0.1
    config.crop.scenes = "by_size"
    return config
