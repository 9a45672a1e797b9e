"""A cheap validation curve: the scores on a fixed sample of crops, whatever the size of the validation scenes."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from iaf_jax.data.classes import settled
from iaf_jax.data.dataset import Dataset
from iaf_jax.inference.model import Model
from iaf_jax.inference.segmenter import Segmenter
from iaf_jax.inputs.examples import Example
from iaf_jax.inputs.sampler import Sampler
from iaf_jax.metrics.confusion import confusion_matrix, summarise_confusion
from iaf_jax.settings.schema import Augment

_MOST_CROPS = 32
_STEPS_PER_CROP = 50  # This and the next keep the whole curve to a few percent of a run.
_CROPS_PER_MINUTE = 4


class Curve(NamedTuple):
    dataset: Dataset
    examples: list[Example]

    @staticmethod
    def of(dataset: Dataset, model: Model) -> "Curve | None":
        """None if the run asks for none, or is too short to pay for one."""
        train, scenes = model.settings.train, [scene for scene in dataset.validation if scene.counts.any()]
        count = int(
            min(_MOST_CROPS, (train.steps or np.inf) / _STEPS_PER_CROP, (train.minutes or np.inf) * _CROPS_PER_MINUTE)
        )
        if not (train.curve_points and scenes and count > 1):
            return None
        plain = replace(model.settings, seed=0, augment=Augment(rotate=False, color_jitter=0))
        plain = replace(plain, crop=replace(plain.crop, rare=0.0))
        sampler = Sampler(dataclasses.replace(dataset, train=scenes, endless=None), plain, model.cropper)
        return Curve(dataset, [sampler.example(0, position) for position in range(count)])

    def row(self, segmenter: Segmenter) -> dict[str, Any]:
        classes, pairs = self.dataset.classes, []
        # A crop's rows carry its labels through whatever splitting and batching it meets.
        crops = [example.crop._replace(rows=example.labels) for example in self.examples]
        for crop, results in segmenter.run([lambda: crops]):
            predicted = results["log_probabilities"][: len(crop.rows)].argmax(axis=1)
            pairs.append((settled(crop.rows, predicted, len(classes), self.dataset.groups), predicted))
        truth, predicted = np.concatenate(pairs, axis=1)
        scores = summarise_confusion(confusion_matrix(truth, predicted, len(classes)), classes.names)
        row = {key: scores[key] for key in ("oa", "macc", "miou", "iou")}
        return row | {"protocol": {"name": "sample", "crops": len(crops)}, "stage": segmenter.model.stage}
