"""DALES's 8 classes in airborne lidar, scored on its 11 test tiles.

    iaf-jax --config=dales --config.data.root=DIR
    iaf-jax --config=dales:minkunet34c --config.data.root=DIR

The recipes are our own, and have not been run on the real data set.
"""

from ml_collections import ConfigDict

from iaf_jax.models.outdoors import View, outdoor_config


def get_config(model: str = "lean") -> ConfigDict:
    # At 50 points to a square metre, a 25 cm voxel of ground holds three.
    config = outdoor_config(
        model, full=View(0.25, width=50, window=50, points=80_000), small=View(0.5, width=60, window=60)
    )
    config.data.kind = "dales"
    config.data.root = "data/dales"
    return config
