"""A trained network that labels clouds of any shape."""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import jax
import msgspec
import numpy as np
from jaxtyping import Bool, Float32, Int32, Num
from tqdm import tqdm

from iaf_jax.data.dataset import require_channels
from iaf_jax.data.experience import Impression
from iaf_jax.data.scale import resolution
from iaf_jax.data.scans import informative_channels, with_rgb8
from iaf_jax.data.scene import RawScene, Scene
from iaf_jax.errors import UserError
from iaf_jax.inference.coverage import WINDOW_WITH_MARGIN
from iaf_jax.inference.forward import forward
from iaf_jax.inference.protocols import Job, Protocol
from iaf_jax.inference.tiling import SpilledScan, Tile
from iaf_jax.inference.vetting import Reading, Vetting
from iaf_jax.inputs.batches import Batch, Batcher
from iaf_jax.inputs.buckets import Bucket, smallest_fitting
from iaf_jax.inputs.crops import Crop, Cropper
from iaf_jax.io import CHUNK_POINTS
from iaf_jax.metrics.reliability import Calibration
from iaf_jax.models import build_network
from iaf_jax.ops.arrays import on_cpu
from iaf_jax.runtime import devices
from iaf_jax.runtime.caches import cache_folder, use_compilation_cache
from iaf_jax.runtime.threads import prefetch
from iaf_jax.settings.configs import override
from iaf_jax.settings.schema import Settings
from iaf_jax.settings.stages import stage_settings
from iaf_jax.storage.checkpoints import Checkpoints
from iaf_jax.storage.run_folder import Manifest, RunFolder

log = logging.getLogger(__name__)

_ADJUSTABLE = (
    "eval.",
    "dtype",
    "geometry",
    *(f"data.{key}" for key in ("root", "test_area", "class_order", "unit", "up_axis", "columns", "label_field")),
)
_PROBES = 12
_WIDTHS = {"rgb": (3,), "normals": (3,), "returns": (2,), "intensity": (), "region": ()}

Watcher = Callable[[Crop, dict[str, np.ndarray]], None]  # Sees each crop, with what `forward` made of it.


class Prediction(NamedTuple):
    labels: Int32[np.ndarray, " n"]  # The class codes of the training files.
    confidence: Float32[np.ndarray, " n"]  # The chance that it is right, or 0 for a point with no position.


class Segmenter:
    def __init__(self, settings: Settings, manifest: Manifest, stage: str = "final") -> None:
        """Has no weights until `load` or the trainer sets them."""
        use_compilation_cache()
        self.settings, self.manifest, self.classes = stage_settings(settings, stage), manifest, manifest.classes
        self.stage, self.step = stage, 0
        self.variables: Any = None
        self.calibration: Calibration | None = None
        self.usual: Impression | None = None
        self.network = build_network(self.settings.model, len(self.classes), settings.dtype)
        self.cropper = Cropper(settings.crop, manifest.channels, manifest.scale)
        self.required_channels = settings.required_channels(manifest.channels)
        unread = settings.needs_regions and not self.settings.needs_regions
        self.batcher = Batcher(self.network, self.cropper.feature_width - unread, settings.geometry)
        label = partial(forward, self.network, neighbors=bool(settings.eval.window))
        self._forward = cache(lambda detailed: devices.map_forward(partial(label, detailed=detailed)))

    @staticmethod
    def load(
        workdir: str | Path,
        step: str | int | None = None,
        overrides: dict[str, Any] | None = None,
        reuse: "Segmenter | None" = None,
    ) -> "Segmenter":
        """`reuse`, an earlier checkpoint of the same run, takes the new weights and keeps its compiled programs."""
        folder = RunFolder(workdir)
        settings, manifest = folder.read()
        if fixed := [key for key in overrides or () if not key.startswith(_ADJUSTABLE)]:
            raise UserError(f"`{fixed[0]}` cannot be set for a trained run. These can: {', '.join(_ADJUSTABLE)}")
        settings = override(settings, overrides or {})
        if not folder.has_checkpoint():
            raise UserError(f"{folder.path} has no checkpoint yet. Train it first, or wait for it to save one.")
        with Checkpoints(folder.checkpoints) as checkpoints:
            step = checkpoints.find(settings.eval.checkpoint if step is None else step)
            restored = checkpoints.restore_weights(step)
        stage = restored.record["stage"]
        segmenter = reuse if reuse and reuse.stage == stage else Segmenter(settings, manifest, stage)
        segmenter.take_weights(restored)
        return segmenter

    def take_weights(self, checkpoint: Any) -> None:
        self.step, self.variables = checkpoint.record["step"], checkpoint.variables
        self.calibration = msgspec.convert(checkpoint.record.get("calibration"), Calibration | None)
        self.usual = msgspec.convert(checkpoint.record.get("usual"), Impression | None)

    def confidence(self, probability: Float32[np.ndarray, " n"]) -> Float32[np.ndarray, " n"]:
        """The chance that a label is right, from the probability that the network gave it."""
        return self.calibration(probability) if self.calibration else probability

    def protocol(self, name: str | None = None) -> Protocol:
        """The named test protocol, or the one that the run's config scores with."""
        settings = self.settings.eval
        if name not in (None, "paper", "coverage"):
            raise UserError(f"There is no protocol `{name}`. Choose paper or coverage.")
        kind = settings.paper if (name or settings.protocol) == "paper" else "coverage"
        return Protocol(kind, self.cropper, settings, self.settings.augment)

    def predict(
        self,
        xyz: Num[np.ndarray, "n 3"],
        rgb: Num[np.ndarray, "n 3"] | None = None,
        *,
        protocol: str = "coverage",
        check_scale: bool = True,
        **channels: Num[np.ndarray, "n *width"] | None,
    ) -> Prediction:
        """Labels every point. `xyz` is in metres with z up; `rgb` is 8-bit, 16-bit or from 0 to 1.

        The other channels are `intensity`, `returns`, `normals` and `region`, as `Cloud.channels` has them.
        """
        xyz = np.asarray(xyz)
        if xyz.ndim != 2 or xyz.shape[1] != 3:
            raise UserError(f"`xyz` must have the shape [n, 3], not {list(xyz.shape)}.")
        given = {name: np.asarray(values) for name, values in {"rgb": rgb, **channels}.items() if values is not None}
        for name, values in given.items():
            if name not in _WIDTHS:
                raise UserError(f"There is no channel `{name}`. Choose from: {', '.join(_WIDTHS)}.")
            if values.shape != (shape := (len(xyz), *_WIDTHS[name])):
                raise UserError(f"`{name}` must have the shape {list(shape)}, not {list(values.shape)}.")
        return self.predict_chunks([RawScene(xyz, given)], "The cloud", protocol, Reading() if check_scale else None)

    def predict_chunks(
        self, chunks: Iterable[RawScene], name: str, protocol: str | None, reading: Reading | None
    ) -> Prediction:
        """Labels a scan that comes in parts. Given how it was read, it is vetted too."""
        wanted, most = self.manifest.channels, self._tile_points()
        parts = (
            RawScene(chunk.xyz, {key: chunk.channels[key] for key in wanted if key in chunk.channels}).select(
                slice(start, start + CHUNK_POINTS)
            )
            for chunk in chunks
            for start in range(0, max(len(chunk.xyz), 1), CHUNK_POINTS)
        )
        head = list(islice(parts, 2))
        require_channels(self.required_channels, tuple(head[0].channels), name)
        if len(head) == 1 and (count := len(head[0].xyz)) <= most:
            whole = Tile(with_rgb8(head[0]), np.arange(count), np.ones(count, bool))
            return self._label_tiles([whole], count, informative_channels(head[0]), name, protocol, reading)
        cache_folder("tiles").mkdir(parents=True, exist_ok=True)  # Not /tmp, which is often in memory.
        with tempfile.TemporaryDirectory(dir=cache_folder("tiles")) as scratch:
            crop, window = self.cropper.metric, self.protocol(protocol).window or 0
            # A whole window may not fit in memory. Small cells let a dense scan's tiles cut windows short.
            reach = window / 16 or min(crop.size, resolution(crop) * (crop.points / 3) ** 0.5) / 2
            spilled = SpilledScan(chain(head, parts), reach, Path(scratch))
            tiles = spilled.tiles(most, ideal_margin=WINDOW_WITH_MARGIN * window)
            return self._label_tiles(tiles, spilled.count, tuple(spilled.informative), name, protocol, reading)

    def _tile_points(self) -> int:
        """The points that fit the memory budget, at what one costs as a record, a vote and a share of the margin."""
        return int(self.settings.eval.memory_gb * 2**30 / (450 + 6 * len(self.classes)))

    def _label_tiles(
        self,
        tiles: Iterable[Tile],
        count: int,
        informative: tuple[str, ...],
        name: str,
        protocol: str | None,
        reading: Reading | None,
    ) -> Prediction:
        result = Prediction(np.full(count, self.classes.unlabelled_code, np.int32), np.zeros(count, np.float32))
        if absent := [key for key in self.manifest.channels if key not in informative + self.required_channels]:
            log.info("%s has no %s, so it is labelled without.", name, " or ".join(absent))
        detail, experience = resolution(self.cropper.metric), self.manifest.experience
        vetting = reading and Vetting(name, reading, detail, experience, self.usual, self._probe)
        with tqdm(desc="Labelling", total=count, unit="pt", unit_scale=True, leave=False, delay=2, disable=None) as bar:
            for scan, rows, owned, whole in tiles:
                if np.logical_and.reduce(np.isfinite(scan.xyz.T, order="C")).any():
                    channels = {key: values for key, values in scan.channels.items() if key not in absent}
                    scene = Scene.of(scan._replace(channels=channels), whole)
                    own = owned[scene.points["row"]]
                    if vetting:
                        vetting.before_labelling(scene)
                    numbers, confidence = self.label_scene(scene, self.protocol(protocol), wanted=own)
                    if vetting:
                        vetting.after_labelling(scene, numbers[own], confidence[own])
                        vetting = None if len(scene) > min(count / 2, 100_000) else vetting
                    targets = rows[scene.points["row"][own]]
                    result.labels[targets], result.confidence[targets] = (
                        np.take(self.classes.codes, numbers[own]),
                        self.confidence(confidence[own]),
                    )
                bar.update(int(owned.sum()))
        return result

    def _probe(self, scene: Scene) -> Impression:
        """Of a few crops, around the same points of a scan however it is turned."""
        assert self.manifest.experience
        cropper, rows = self.cropper, np.argsort(scene.points["row"])

        def cut_around(number: int) -> list[Crop]:
            rng = np.random.default_rng(number)
            center = scene.points["xyz"][rng.choice(rows)]
            return [cropper.cut(scene, cropper.draw(cropper.rows_around(scene, center), rng), center, rng)]

        crops = self.run(partial(cut_around, number) for number in range(_PROBES))
        scores = np.concatenate([results["log_probabilities"][: len(cut.rows)] for cut, results in crops])
        return self.manifest.experience.impression(scores.argmax(axis=1), np.exp(scores.max(axis=1)))

    def label_scene(
        self,
        scene: Scene,
        protocol: Protocol,
        watcher: Watcher | None = None,
        *,
        detailed: bool = False,
        wanted: Bool[np.ndarray, " n"] | None = None,
    ) -> tuple[Int32[np.ndarray, " n"], Float32[np.ndarray, " n"]]:
        """The class number and its probability for each of the scene's points, in the scene's order.

        Crops with no `wanted` point are skipped.
        """

        def needed_cuts(job: Job) -> list[Crop]:
            return [cut for cut in job() if wanted is None or wanted[cut.members].any()]

        votes = protocol.ballot(scene, len(self.classes))
        jobs = tqdm(
            [partial(needed_cuts, job) for job in protocol.plan(scene)], "Crops", leave=False, delay=2, disable=None
        )
        for cut, results in self.run(jobs, detailed):
            votes.add(cut, results, protocol.vote_weights(cut))
            if watcher:
                watcher(cut, results)
        return votes.count()

    def run(self, jobs: Iterable[Job], detailed: bool = False) -> Iterator[tuple[Crop, dict[str, np.ndarray]]]:
        """Each crop, with what `forward` makes of it. Crops of one bucket are batched over the devices."""
        usual = 1 if on_cpu() else jax.local_device_count() * max(1, 65_536 // self.manifest.inference_ladder[-1][0])
        size = devices.round_up_to_devices(self.settings.eval.batch_size or usual)
        started: Iterator[tuple[list[Crop], Any]] = (
            (cuts, self._forward(detailed)(self.variables, devices.deal(self.batcher.stack(clouds, size))))
            for cuts, clouds in _by_bucket(chain.from_iterable(prefetch(self.prepare, jobs)), size)
        )
        # Each batch is started before the last one's results are read, so that the device works while votes are added.
        end: tuple[list[Crop], Any] = ([], None)
        for (cuts, on_devices), _ in pairwise(chain(started, [end])):
            results = devices.unshard(on_devices)
            for number, cut in enumerate(cuts):
                yield cut, {name: values[number] for name, values in results.items()}

    def prepare(self, job: Job) -> list[tuple[Crop, Batch]]:
        return [fitted for cut in job() for fitted in self._fit(cut)]

    def _fit(self, cut: Crop) -> Iterator[tuple[Crop, Batch]]:
        """Pads a cut to the smallest bucket that holds it, or splits it in overlapping halves until one does."""
        if bucket := smallest_fitting(self.manifest.inference_ladder, self.batcher.sizes(cut.xyz)):
            yield cut, self.batcher.pad(cut.xyz, cut.features, bucket)
            return
        # Heights count for half, as what lies above a point says more than what lies beside it. A tower still splits.
        spread = np.ptp(np.quantile(cut.xyz, [0.02, 0.98], axis=0), axis=0) * [1, 1, 0.5]
        along = np.argsort(cut.xyz[:, spread.argmax()], kind="stable")
        half = min(len(along) - 1, int(np.ceil(0.6 * len(along))))
        for part in (along[:half], along[-half:]):
            yield from self._fit(cut.select(np.sort(part)))


def _by_bucket(crops: Iterable[tuple[Crop, Batch]], size: int) -> Iterator[tuple[list[Crop], list[Batch]]]:
    """Groups of up to `size` that share a bucket."""
    waiting: dict[Bucket, tuple[list[Crop], list[Batch]]] = defaultdict(lambda: ([], []))
    for cut, cloud in crops:
        cuts, clouds = waiting[cloud.capacities]
        cuts.append(cut)
        clouds.append(cloud)
        if len(cuts) == size:
            yield waiting.pop(cloud.capacities)
    yield from waiting.values()
