"""Generated rooms, for a first run that needs no data and no GPU. `make demo` uses it.

iaf-jax --config=demo
"""

from ml_collections import ConfigDict

from iaf_jax.settings.configs import base_config


def get_config(model: str = "lean_small") -> ConfigDict:
    config = base_config(model)
    config.data.kind = "generated"
    config.data.root = "runs/demo-rooms"  # Written on first use.
    config.train.steps = None
    config.train.minutes = 2
    config.train.validations = 1
    return config
