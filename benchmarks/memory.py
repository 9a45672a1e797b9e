"""Memory per device for the papers' batches on four devices, by the compiled step's own analysis.

Nothing runs. The analysis is of the program for this machine's platform, with geometry inside the step.
"""

import argparse
from functools import partial

import jax
import numpy as np

from iaf_jax.inputs.batches import Batcher
from iaf_jax.inputs.crops import Cropper
from iaf_jax.models import build_network
from iaf_jax.settings.configs import load_settings
from iaf_jax.training.step import initial_state, update

_DEVICES = 4
_RUNS = (
    ("s3dis:iaf_net", "final"),
    ("scannet:refl_minkunet34c", "backbone"),
    ("scannet:refl_minkunet34c", "final"),
    ("s3dis:minkunet18_wide", "final"),
    ("s3dis:point_transformer", "final"),
    ("s3dis:kpconv_deformable", "final"),
)
_GRID_SHRINKAGE = (
    3.5  # Halving a grid's resolution leaves a quarter of a plane's cells, and more of a cluttered room's.
)


def analyse(spec: str, stage: str) -> None:
    settings = load_settings(spec).for_stage(stage)
    network, clouds = build_network(settings.model, 20), -(-settings.train.batch_size // _DEVICES)
    batcher, points = Batcher(network, Cropper(settings.crop, ("rgb",)).feature_width, "device"), settings.crop.points
    template = batcher.template()
    shrinkage = 4 if "iaf_net" in spec or "transformer" in spec else _GRID_SHRINKAGE
    bucket = tuple(int(points / shrinkage**level) for level in range(len(template.capacities)))
    cloud = batcher.pad(template.xyz[0], template.features[0], bucket)
    state = jax.eval_shape(partial(initial_state, network, settings), template, 0)
    step = jax.jit(partial(update, network, settings), donate_argnums=0)
    used = step.lower(state, batcher.stack([cloud], clouds), np.ones(20, np.float32), 0).compile().memory_analysis()
    total = used.temp_size_in_bytes + used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
    print(
        f"{spec} ({stage}): {clouds} x {points:,} points on each device: {total / 1e9:.1f} GB",
        flush=True,
    )


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--only", default="", help="part of a config's name")
    wanted = arguments.parse_args().only
    for spec, stage in _RUNS:
        if wanted in spec:
            analyse(spec, stage)
