"""A network with its cropping and batching, and no weights."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import chain, pairwise
from typing import Any

import jax
import numpy as np
from msgspec.structs import replace

from iaf_jax.data.classes import Classes
from iaf_jax.errors import UserError
from iaf_jax.inference.forward import forward
from iaf_jax.inference.protocols import PAPERS, Coverage, Job, Protocol, Windows
from iaf_jax.inputs.batches import Batch, Batcher
from iaf_jax.inputs.buckets import Bucket, Picker, smallest_fitting
from iaf_jax.inputs.crops import Crop, Cropper
from iaf_jax.io.channels import indispensable
from iaf_jax.models import Network, build_network
from iaf_jax.ops.arrays import on_cpu
from iaf_jax.runtime import devices
from iaf_jax.runtime.caches import use_compilation_cache
from iaf_jax.runtime.threads import prefetch
from iaf_jax.settings.schema import Settings
from iaf_jax.storage.run_folder import Manifest


@dataclass(frozen=True, eq=False)
class Model:
    """It owns the compiled programs, so any number of checkpoints share them."""

    settings: Settings  # As its stage uses them.
    manifest: Manifest
    stage: str
    network: Network
    cropper: Cropper
    batcher: Batcher
    required_channels: tuple[str, ...]
    _waste: Counter[Bucket] = field(default_factory=Counter)

    @staticmethod
    def of(settings: Settings, manifest: Manifest, stage: str = "final") -> "Model":
        if settings.eval.paper not in PAPERS:
            raise UserError(f"`eval.paper` cannot be `{settings.eval.paper}`. Choose from {', '.join(PAPERS)}.")
        use_compilation_cache()
        own = settings.for_stage(stage)
        if own.joint and own.joint.widen > 1:
            manifest = _widened(manifest, own.joint.widen, bool(own.eval.window))
        network = build_network(own.model, len(manifest.classes), own.dtype)
        cropper = Cropper(own.crop, manifest.channels, manifest.scale, manifest.field_scales)
        batcher = Batcher(network, cropper.feature_width, own.geometry)
        required = indispensable(manifest.channels, settings.drops_channels)
        return Model(own, manifest, stage, network, cropper, batcher, required)

    @property
    def classes(self) -> Classes:
        return self.manifest.classes

    def protocol(self, name: str | None = None) -> Protocol:
        """The named test protocol, or the one that the run's config scores with."""
        settings = self.settings.eval
        kinds = {"paper": PAPERS[settings.paper], "coverage": Windows if settings.window else Coverage}
        if (name := name or settings.protocol) not in kinds:
            raise UserError(f"There is no protocol `{name}`. Choose paper or coverage.")
        return kinds[name](self.cropper, settings, self.settings.augment)

    def output_shapes(self, variables: Any) -> dict[str, jax.ShapeDtypeStruct]:
        """Of what `run` gives in detail."""
        return jax.eval_shape(partial(forward, self.network, detailed=True), variables, self.batcher.template())

    def run(
        self, variables: Any, jobs: Iterable[Job], detailed: bool = False
    ) -> Iterator[tuple[Crop, dict[str, np.ndarray]]]:
        """Each crop, with what `forward` makes of it. Crops of one bucket are batched over the devices."""
        usual = 1 if on_cpu() else jax.local_device_count() * max(1, 65_536 // self.manifest.inference_ladder[-1][0])
        size = devices.round_up_to_devices(self.settings.eval.batch_size or usual)
        prepare = partial(self.prepare, pick=Picker(self.manifest.inference_ladder, self._waste))
        started: Iterator[tuple[list[Crop], Any]] = (
            (crops, self._forward(detailed)(variables, devices.deal(self.batcher.stack(clouds, size))))
            for crops, clouds in _by_bucket(chain.from_iterable(prefetch(prepare, jobs)), size)
        )
        # Each batch is started before the last one's results are read, so that the device works while votes are added.
        end: tuple[list[Crop], Any] = ([], None)
        for (crops, on_devices), _ in pairwise(chain(started, [end])):
            results = devices.unshard(on_devices)
            for number, crop in enumerate(crops):
                yield crop, {name: values[number] for name, values in results.items()}

    def prepare(self, job: Job, pick: Picker | None = None) -> list[tuple[Crop, Batch]]:
        choose = pick or partial(smallest_fitting, self.manifest.inference_ladder)
        return [fitted for crop in job() for fitted in self._fit(crop, choose)]

    @cached_property
    def _forward(self) -> Callable[[bool], Callable[..., Any]]:
        label = partial(forward, self.network, neighbors=bool(self.settings.eval.window))
        return cache(lambda detailed: devices.map_forward(partial(label, detailed=detailed)))

    def _fit(self, crop: Crop, pick: Callable[[Bucket], Bucket | None]) -> Iterator[tuple[Crop, Batch]]:
        """Pads a crop to a bucket that holds it, or splits it in overlapping halves until one does."""
        survey = self.batcher.survey(crop.xyz)
        if bucket := pick(survey.sizes):
            yield crop, self.batcher.pad(crop.xyz, crop.features, bucket, regions=crop.regions, survey=survey)
            return
        # Heights count for half, as what lies above a point says more than what lies beside it. A tower still splits.
        spread = np.ptp(np.quantile(crop.xyz, [0.02, 0.98], axis=0), axis=0) * [1, 1, 0.5]
        along = np.argsort(crop.xyz[:, spread.argmax()], kind="stable")
        half = min(len(along) - 1, int(np.ceil(0.6 * len(along))))
        for part in (along[:half], along[-half:]):
            yield from self._fit(crop.select(np.sort(part)), pick)


def _widened(manifest: Manifest, factor: int, in_windows: bool) -> Manifest:
    """The ladders were measured on the first stage's crops. Windows do not depend on them."""
    training, inference = (
        tuple(tuple(factor * rows for rows in bucket) for bucket in ladder)
        for ladder in (manifest.training_ladder, manifest.inference_ladder)
    )
    return replace(
        manifest, training_ladder=training, inference_ladder=manifest.inference_ladder if in_windows else inference
    )


def _by_bucket(prepared: Iterable[tuple[Crop, Batch]], size: int) -> Iterator[tuple[list[Crop], list[Batch]]]:
    """Groups of up to `size` that share a bucket."""
    waiting: dict[Bucket, tuple[list[Crop], list[Batch]]] = defaultdict(lambda: ([], []))
    for crop, cloud in prepared:
        crops, clouds = waiting[cloud.capacities]
        crops.append(crop)
        clouds.append(cloud)
        if len(crops) == size:
            yield waiting.pop(cloud.capacities)
    yield from waiting.values()
