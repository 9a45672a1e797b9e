"""A trained network that labels clouds of any shape."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Float32, Int32, Num
from tqdm import tqdm

from iaf_jax import parallel
from iaf_jax.batching import Batch, Batcher, geometry_of, initial_variables
from iaf_jax.buckets import Bucket, smallest_fitting
from iaf_jax.data.crops import Cropper, Cut
from iaf_jax.data.dataset import require_channels
from iaf_jax.data.scene import Scan, Scene
from iaf_jax.errors import UserError
from iaf_jax.inference.protocols import Job, Protocol
from iaf_jax.inference.voting import Votes
from iaf_jax.io.cloud import as_rgb8
from iaf_jax.models import build_network
from iaf_jax.models.contract import Network
from iaf_jax.models.layers import take
from iaf_jax.ops.arrays import on_cpu
from iaf_jax.prefetch import prefetch
from iaf_jax.runtime import use_compilation_cache
from iaf_jax.settings.configs import override
from iaf_jax.settings.schema import Settings
from iaf_jax.settings.stages import stage_settings
from iaf_jax.storage.checkpoints import Checkpoints
from iaf_jax.storage.run_folder import Manifest, RunFolder

_ADJUSTABLE = ("eval.", "data.root", "data.test_area", "data.class_order", "dtype", "geometry")


class Prediction(NamedTuple):
    labels: Int32[np.ndarray, " n"]  # The class codes of the training files.
    confidence: Float32[np.ndarray, " n"]  # The probability of that class, or 0 for a point with no position.


def log_probabilities(network: Network, variables: Any, batch: Batch) -> Float[Array, "batch points classes"]:
    geometry = geometry_of(network, batch)
    output: Any = network.apply(variables, batch.features, geometry, False)
    return take(jax.nn.log_softmax(output.logits), geometry.rows)


class Segmenter:
    def __init__(self, settings: Settings, manifest: Manifest, stage: str = "final") -> None:
        """Has no weights until `load` or the trainer sets them."""
        use_compilation_cache()
        self.settings, self.manifest, self.classes = stage_settings(settings, stage), manifest, manifest.classes
        self.stage, self.step = stage, 0
        self.variables: Any = None
        self.network = build_network(self.settings.model, len(self.classes), settings.dtype)
        self.cropper = Cropper(settings.crop, manifest.channels)
        unread = settings.needs_regions and not self.settings.needs_regions
        self.batcher = Batcher(self.network, self.cropper.feature_width - unread, settings.geometry)
        self._forward = parallel.map_forward(partial(log_probabilities, self.network))

    @staticmethod
    def load(
        workdir: str | Path, step: str | int | None = None, overrides: dict[str, Any] | None = None
    ) -> "Segmenter":
        folder = RunFolder(workdir)
        settings, manifest = folder.read()
        if fixed := [key for key in overrides or () if not key.startswith(_ADJUSTABLE)]:
            raise UserError(f"`{fixed[0]}` cannot be set for a trained run. These can: {', '.join(_ADJUSTABLE)}")
        settings = override(settings, overrides or {})
        if not folder.has_checkpoint():
            raise UserError(f"{folder.path} has no checkpoint yet. Train it first, or wait for it to save one.")
        with Checkpoints(folder.checkpoints) as checkpoints:
            step = checkpoints.find(settings.eval.checkpoint if step is None else step)
            segmenter = Segmenter(settings, manifest, checkpoints.restore(step).record["stage"])
            segmenter.restore(checkpoints, step)
        return segmenter

    def restore(self, checkpoints: Checkpoints, step: int) -> None:
        shapes = jax.eval_shape(partial(initial_variables, self.network), self.batcher.template(), 0)
        self.step, self.variables = step, checkpoints.restore(step, variables=shapes).variables

    def protocol(self, name: str | None = None) -> Protocol:
        """The named test protocol, or the one that the run's config scores with."""
        settings = self.settings.eval
        if name not in (None, "paper", "coverage"):
            raise UserError(f"There is no protocol `{name}`. Choose paper or coverage.")
        return Protocol(
            settings.paper if (name or settings.protocol) == "paper" else "coverage", self.cropper, settings
        )

    def predict(
        self,
        xyz: Num[np.ndarray, "n 3"],
        rgb: Num[np.ndarray, "n 3"] | None = None,
        *,
        protocol: str = "coverage",
        **channels: Num[np.ndarray, " n"],
    ) -> Prediction:
        """Labels every point. `xyz` is in metres with z up; `rgb` is 8-bit, 16-bit or from 0 to 1."""
        xyz = np.asarray(xyz)
        if xyz.ndim != 2 or xyz.shape[1] != 3:
            raise UserError(f"`xyz` must have the shape [n, 3], not {list(xyz.shape)}.")
        given = {name: np.asarray(values) for name, values in channels.items()}
        given |= {} if rgb is None else {"rgb": as_rgb8(np.asarray(rgb))}
        for name, values in given.items():
            if values.shape != (shape := xyz.shape if name == "rgb" else xyz.shape[:1]):
                raise UserError(f"`{name}` must have the shape {list(shape)}, not {list(values.shape)}.")
        return self.predict_scan(Scan(xyz, given), "The cloud", protocol)

    def predict_scan(self, scan: Scan, name: str, protocol: str | None) -> Prediction:
        require_channels(self.manifest.channels, tuple(scan.channels), name)
        count = len(scan.xyz)
        result = Prediction(np.full(count, self.classes.unlabelled_code, np.int32), np.zeros(count, np.float32))
        if np.isfinite(scan.xyz).all(axis=1).any():
            scene = Scene.of(scan)
            numbers, result.confidence[scene.points["row"]] = self.label_scene(scene, self.protocol(protocol))
            result.labels[scene.points["row"]] = np.array(self.classes.codes)[numbers]
        return result

    def label_scene(
        self, scene: Scene, protocol: Protocol
    ) -> tuple[Int32[np.ndarray, " n"], Float32[np.ndarray, " n"]]:
        """The class number and confidence of each of the scene's points, in the scene's order."""
        size = parallel.round_up_to_devices(self.settings.eval.batch_size or self._usual_batch_size())
        votes = Votes(scene.points["xyz"], len(self.classes))
        waiting: dict[Bucket, list[tuple[Cut, Batch]]] = defaultdict(list)

        def run(bucket: Bucket) -> None:
            cuts, clouds = zip(*waiting.pop(bucket), strict=True)
            results = self._forward(self.variables, parallel.shard(self.batcher.stack(clouds, size)))
            for cut, result in zip(cuts, parallel.unshard(results), strict=False):
                votes.add(cut.members, cut.slots, result, protocol.vote_weights(cut))

        jobs = list(protocol.plan(scene))
        for prepared in tqdm(prefetch(self.prepare, jobs), "Labelling", len(jobs), leave=False, delay=2, disable=None):
            for cut, cloud in prepared:
                waiting[cloud.capacities].append((cut, cloud))
                if len(waiting[cloud.capacities]) == size:
                    run(cloud.capacities)
        for bucket in list(waiting):
            run(bucket)
        return votes.count(protocol.fill, protocol.spacing)

    def prepare(self, job: Job) -> list[tuple[Cut, Batch]]:
        return [fitted for cut in job() for fitted in self._fit(cut)]

    def _fit(self, cut: Cut) -> Iterator[tuple[Cut, Batch]]:
        """Pads a cut to the smallest bucket that holds it, or splits it in overlapping halves until one does."""
        if bucket := smallest_fitting(self.manifest.inference_ladder, self.batcher.sizes(cut.xyz)):
            yield cut, self.batcher.pad(cut.xyz, cut.features, bucket)
            return
        along = np.argsort(cut.xyz[:, np.ptp(cut.xyz[:, :2], axis=0).argmax()], kind="stable")
        half = min(len(along) - 1, int(np.ceil(0.6 * len(along))))
        for part in (along[:half], along[-half:]):
            yield from self._fit(cut.select(np.sort(part)))

    def _usual_batch_size(self) -> int:
        """An accelerator needs about this many points at once to be busy."""
        return 1 if on_cpu() else jax.local_device_count() * max(1, 65_536 // self.manifest.inference_ladder[-1][0])
