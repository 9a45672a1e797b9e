"""SemanticKITTI's 19 classes from single scans, scored on sequence 08 by the benchmark's rules.

    iaf-jax --config=semantickitti --config.data.root=DIR
    iaf-jax --config=semantickitti:minkunet34c --config.data.root=DIR
    iaf-jax submit --workdir=RUN --output=submission.zip

The recipes are our own, and have not been run on the whole data set.
"""

from ml_collections import ConfigDict

from iaf_jax.models.outdoors import View, outdoor_config


def get_config(model: str = "lean") -> ConfigDict:
    # A scan is 160 m wide, with about 90,000 voxels of 5 cm or 60,000 of 10 cm. A full-size crop is all of it.
    detail, points = (0.05, 100_000) if "minkunet" in model else (0.1, 70_000)
    config = outdoor_config(
        model, full=View(detail, width=320, window=200, points=points), small=View(0.2, width=60, window=200)
    )
    config.data.kind = "semantickitti"
    config.data.root = "data/semantickitti"
    return config
