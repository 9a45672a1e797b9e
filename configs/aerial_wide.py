"""The aerial model's second stage, whose crops reach further across large roofs. `make aerial` uses it.

iaf-jax --config=aerial_wide --config.train.init_from=RUN
"""

from ml_collections import ConfigDict

from iaf_jax.settings.configs import load_settings
from iaf_jax.settings.schema import to_plain


def get_config(model: str = "lean_aerial") -> ConfigDict:
    config = ConfigDict(to_plain(load_settings(f"aerial:{model}")), type_safe=False)
    config.seed = 1  # For surveys that the first stage has not seen.
    config.crop.size = 128.0
    config.crop.points = 16_384
    config.optimizer.rate = 0.0012
    config.train.steps = 11_000
    return config
