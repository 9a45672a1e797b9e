"""Training batches. A batch and its bucket are a pure function of (seed, step)."""

from functools import lru_cache, partial

from iaf_jax.inputs.batches import Batch, Batcher
from iaf_jax.inputs.buckets import Bucket, Ladder, fits, smallest_fitting
from iaf_jax.inputs.examples import Example
from iaf_jax.inputs.sampler import Sampler
from iaf_jax.models.contract import Survey
from iaf_jax.runtime import devices

_ATTEMPTS = 50


class Feed:
    def __init__(self, sampler: Sampler, batcher: Batcher, ladder: Ladder, batch_size: int) -> None:
        self._sampler, self._batcher, self._ladder, self._batch_size = sampler, batcher, ladder, batch_size

    def examples(self, step: int, positions: range) -> tuple[Bucket, list[tuple[Example, Survey]]]:
        """The global batch's first crop picks the bucket, and the others are redrawn until they belong in it.

        So every crop is as likely as without buckets, and none is padded to the size of a far larger one.
        """
        draw = lru_cache(1)(partial(self._draw, step))
        bucket, examples = self._ladder[0] if len(self._ladder) == 1 else draw(0, 0)[2], []
        for position in positions:
            for attempt in range(_ATTEMPTS):
                example, survey, own = draw(position, attempt)
                if own == bucket:
                    break
            while not fits(survey.sizes, bucket):
                excess = max(size / capacity for size, capacity in zip(survey.sizes, bucket, strict=True))
                example = example.shrunk(max(1, int(survey.sizes[0] / max(excess, 1.02))))
                survey = self._batcher.survey(example.crop.xyz, example.key)
            examples.append((example, survey))
        return bucket, examples

    def batch(self, step: int) -> tuple[Batch, list[str]]:
        """This process's share of the batch, on its devices, and the names of its scenes."""
        positions, size = devices.own_positions(self._batch_size)
        bucket, examples = self.examples(step, positions)
        clouds = [
            self._batcher.pad(crop.xyz, crop.features, bucket, labels, key, regions=crop.regions, survey=survey)
            for (crop, labels, key, _), survey in examples
        ]
        return devices.shard(self._batcher.stack(clouds, size, bucket)), [example.scene for example, _ in examples]

    def _draw(self, step: int, position: int, attempt: int) -> tuple[Example, Survey, Bucket]:
        """A crop, its survey and its own bucket."""
        example = self._sampler.example(step, position, attempt)
        survey = self._batcher.survey(example.crop.xyz, example.key)
        return example, survey, smallest_fitting(self._ladder, survey.sizes) or self._ladder[-1]
