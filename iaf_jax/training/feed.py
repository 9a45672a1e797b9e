"""Training batches. A batch and its bucket are a pure function of (seed, step)."""

from iaf_jax import parallel
from iaf_jax.batching import Batch, Batcher
from iaf_jax.buckets import Bucket, Ladder, fits, smallest_fitting
from iaf_jax.data.sampler import Example, Sampler

_ATTEMPTS = 50


class Feed:
    def __init__(self, sampler: Sampler, batcher: Batcher, ladder: Ladder, batch_size: int) -> None:
        self._sampler, self._batcher, self._ladder, self._batch_size = sampler, batcher, ladder, batch_size

    def examples(self, step: int) -> tuple[Bucket, list[Example]]:
        """The first crop picks the bucket, and the others are redrawn until they belong in it.

        So every crop is as likely as without buckets, and none is padded to the size of a far larger one.
        """
        bucket, examples = None, []
        for position in range(self._batch_size):
            for attempt in range(_ATTEMPTS):
                example = self._sampler.example(step, position, attempt)
                sizes = self._sizes(example)
                own = smallest_fitting(self._ladder, sizes) or self._ladder[-1]
                if own == (bucket := bucket or own):
                    break
            assert bucket is not None
            while not fits(sizes, bucket):
                excess = max(size / capacity for size, capacity in zip(sizes, bucket, strict=True))
                example = example.shrunk(max(1, int(sizes[0] / max(excess, 1.02))))
                sizes = self._sizes(example)
            examples.append(example)
        assert bucket is not None
        return bucket, examples

    def batch(self, step: int) -> tuple[Batch, list[str]]:
        """The batch, on its devices, and the names of its scenes."""
        bucket, examples = self.examples(step)
        clouds = [self._batcher.pad(e.cut.xyz, e.cut.features, bucket, e.labels, e.key) for e in examples]
        batch = self._batcher.stack(clouds, parallel.round_up_to_devices(self._batch_size))
        return parallel.shard(batch), [example.scene for example in examples]

    def _sizes(self, example: Example) -> Bucket:
        return self._batcher.sizes(example.cut.xyz, example.key)
