"""Simulated airborne surveys, on which the shipped aerial model is trained. `make aerial` uses it.

iaf-jax --config=aerial
"""

from ml_collections import ConfigDict

from iaf_jax.settings.configs import base_config


def get_config(model: str = "lean_aerial") -> ConfigDict:
    config = base_config(model)
    config.data.kind = "surveys"
    config.data.channels = ("returns",)
    config.train.minutes = None
    config.train.steps = 26_000
    config.train.checkpoint_every = 2000
    config.train.log_every = 200
    config.train.curve_points = 0
    config.eval.by_height = True
    config.eval.checkpoint = "latest"
    return config
