"""Measuring the data once, to choose a run's buckets."""

from itertools import islice

import numpy as np
from msgspec.structs import replace

from iaf_jax.data.cache import StoredScene
from iaf_jax.data.dataset import Dataset
from iaf_jax.inference.model import Model
from iaf_jax.inputs.buckets import Bucket, calibrate, for_any_density, multiples
from iaf_jax.inputs.sampler import Sampler
from iaf_jax.runtime.threads import prefetch
from iaf_jax.settings.schema import Settings
from iaf_jax.storage.run_folder import Manifest

_STEP = 2**40  # Far past any run's steps.
_CROPS_PER_BUCKET = 48
_MOST_SCENES = 64
_SURFACES = 3  # Over each place in a room. A window with more, or with more rows than the next, is split.
_MOST_WINDOW_ROWS = 300_000


def with_ladders(manifest: Manifest, settings: Settings, dataset: Dataset) -> Manifest:
    model, cropping = Model.of(settings, manifest, "backbone"), settings.crop
    sampler, sizes = Sampler(dataset, settings, model.cropper), model.batcher.sizes
    most = (
        cropping.buckets if cropping.voxel or cropping.keep == "nearest" else 1
    )  # A random draw nearly always fills up.

    def training_sizes(position: int) -> Bucket:
        example = sampler.example(_STEP, position)
        return sizes(example.crop.xyz, example.key)

    def inference_sizes(scene: StoredScene) -> list[Bucket]:
        jobs = islice(model.protocol().plan(scene.open()), 4)
        return [sizes(crop.nearest(2 * cropping.points).xyz) for job in jobs for crop in job()[:2]]

    training = calibrate(drawn := list(prefetch(training_sizes, range(_CROPS_PER_BUCKET * most))), most)
    if settings.eval.window and cropping.voxel:
        side = (1 + 2 * settings.eval.margin) * settings.eval.window / cropping.voxel
        rows = min(_MOST_WINDOW_ROWS, _SURFACES * side**2)
        varied = most > 1 or dataset.endless
        inference = for_any_density(drawn, rows) if varied else multiples(training[0], rows / training[0][0])
        return replace(manifest, training_ladder=training, inference_ladder=inference)
    scenes = dataset.validation or dataset.labelled
    scenes = scenes[:: -(-len(scenes) // _MOST_SCENES)]
    sample = [bucket for buckets in prefetch(inference_sizes, scenes) for bucket in buckets]
    inference = calibrate(sample or training, most)
    # Later scans may be larger than the validation scenes. They should not be split sooner than training's crops.
    top = tuple(map(int, np.maximum(inference[-1], training[-1])))
    return replace(manifest, training_ladder=training, inference_ladder=(*inference[:-1], top))
