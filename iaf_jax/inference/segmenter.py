"""A model and its weights, which label clouds of any shape."""

import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from jaxtyping import Bool, Float32, Num
from tqdm import tqdm

from iaf_jax.data.classes import Classes
from iaf_jax.data.experience import Impression
from iaf_jax.data.scale import resolution
from iaf_jax.data.scans import checked_arrays, informative_channels, require_channels, with_rgb8
from iaf_jax.data.scene import RawScene, Scene
from iaf_jax.errors import UserError
from iaf_jax.inference.layering import layered
from iaf_jax.inference.model import Model
from iaf_jax.inference.prediction import Prediction, Request, roomy_zeros, scratch_folder
from iaf_jax.inference.protocols import Job, Protocol
from iaf_jax.inference.tiling import SpilledScan, Tile
from iaf_jax.inference.vetting import Reading, Vetting
from iaf_jax.inference.voting import Means, Poll
from iaf_jax.inputs.crops import Crop
from iaf_jax.io import CHUNK_POINTS
from iaf_jax.metrics.reliability import Calibration, with_confidence
from iaf_jax.runtime.atomic import scratch_name
from iaf_jax.settings.configs import override
from iaf_jax.storage.weights import Weights, find_run, read_weights

log = logging.getLogger(__name__)

_ADJUSTABLE = (
    "eval.",
    "dtype",
    "geometry",
    *(f"data.{key}" for key in ("root", "test_area", "class_order", "unit", "up_axis", "columns", "label_field")),
)
_PROBES = 12

Part = TypeVar("Part")
# Sees each crop, with what `forward` made of it and its votes' weights.
Watcher = Callable[[Crop, dict[str, np.ndarray], np.ndarray], None]


@dataclass(frozen=True, eq=False)
class Segmenter:
    model: Model
    variables: Any  # Flax's `params` and `batch_stats`.
    step: int = 0
    calibration: Calibration | None = None
    usual: Impression | None = None  # How its validation scans struck it.

    @staticmethod
    def load(
        workdir: str | Path,
        step: str | int | None = None,
        overrides: dict[str, Any] | None = None,
        reuse: "Segmenter | None" = None,
    ) -> "Segmenter":
        """`reuse`, an earlier checkpoint of the same run, lends its compiled programs."""
        folder = find_run(workdir)
        settings, manifest = folder.read()
        if fixed := [key for key in overrides or () if not key.startswith(_ADJUSTABLE)]:
            raise UserError(f"`{fixed[0]}` cannot be set for a trained run. These can: {', '.join(_ADJUSTABLE)}")
        settings = override(settings, overrides or {})
        restored = read_weights(folder, settings.eval.checkpoint if step is None else step)
        stage = restored.record["stage"]
        model = reuse.model if reuse and reuse.model.stage == stage else Model.of(settings, manifest, stage)
        return Segmenter.of(model, restored)

    @staticmethod
    def of(model: Model, checkpoint: Weights) -> "Segmenter":
        record = checkpoint.record
        calibration = msgspec.convert(record.get("calibration"), Calibration | None)
        usual = msgspec.convert(record.get("usual"), Impression | None)
        return Segmenter(model, checkpoint.variables, record["step"], calibration, usual)

    @property
    def classes(self) -> Classes:
        return self.model.classes

    def confidence(self, probability: Float32[np.ndarray, " n"]) -> Float32[np.ndarray, " n"]:
        """The chance that a label is right, from the probability that the network gave it."""
        return self.calibration(probability) if self.calibration else probability

    def predict(
        self,
        xyz: Num[np.ndarray, "n 3"],
        rgb: Num[np.ndarray, "n 3"] | None = None,
        *,
        protocol: str = "coverage",
        check_scale: bool = True,
        probabilities: bool = False,
        features: bool = False,
        **channels: Num[np.ndarray, "n *width"] | None,
    ) -> Prediction:
        """Labels every point. `xyz` is in metres with z up; `rgb` is 8-bit, 16-bit or from 0 to 1.

        The other channels are those of `Cloud.channels`, and any fields that the model was trained to read.
        """
        scan = checked_arrays(xyz, {"rgb": rgb, **channels}, self.model.manifest.channels)
        request, reading = Request(protocol, probabilities, features), Reading() if check_scale else None
        return self.predict_chunks([scan], "The cloud", request, reading)

    def predict_chunks(
        self, chunks: Iterable[RawScene], name: str, request: Request, reading: Reading | None
    ) -> Prediction:
        """Labels a scan that comes in parts. Given how it was read, it is vetted too."""
        wanted, most = self.model.manifest.channels, self._tile_points(request)
        parts = (
            RawScene(chunk.xyz, {key: chunk.channels[key] for key in wanted if key in chunk.channels}).select(
                slice(start, start + CHUNK_POINTS)
            )
            for chunk in chunks
            for start in range(0, max(len(chunk.xyz), 1), CHUNK_POINTS)
        )
        reach, ideal_margin = self.model.protocol(request.protocol).context
        head, count, room = [], 0, most * (2 if ideal_margin else 1)  # A tile and its margin may fill as much.
        for part in parts:
            require_channels(self.model.required_channels, tuple(part.channels), name)
            head.append(part)
            if (count := count + len(part.xyz)) > room:
                break
        else:
            informative = tuple({key for part in head for key in informative_channels(part)})
            whole = [Tile(with_rgb8(RawScene.joined(_drained(head))), np.arange(count), np.ones(count, bool))]
            return self._label_tiles(_drained(whole), count, informative, name, request, reading)
        with tempfile.TemporaryDirectory(prefix=scratch_name(), dir=scratch_folder()) as scratch:
            spilled = SpilledScan(chain(_drained(head), parts), reach, Path(scratch))
            tiles = spilled.tiles(most, ideal_margin)
            return self._label_tiles(tiles, spilled.count, tuple(spilled.informative), name, request, reading)

    def label_scene(
        self,
        scene: Scene,
        protocol: Protocol,
        watchers: Sequence[Watcher] = (),
        *,
        detailed: bool = False,
        wanted: Bool[np.ndarray, " n"] | None = None,
    ) -> Poll:
        """In the order of the scene's points. Crops with no `wanted` point are skipped."""

        def needed_crops(job: Job) -> list[Crop]:
            return [crop for crop in job() if wanted is None or wanted[crop.members].any()]

        ballot, jobs = protocol.ballot(scene, len(self.classes)), protocol.plan(scene)
        shown = tqdm([partial(needed_crops, job) for job in jobs], "Crops", leave=False, delay=2, disable=None)
        for crop, results in self.run(shown, detailed):
            weights = protocol.weights(crop)
            for watcher in (ballot.add, *watchers):
                watcher(crop, results, weights)
        return layered(ballot.count(), scene, self.classes) if protocol.settings.by_height else ballot.count()

    def run(self, jobs: Iterable[Job], detailed: bool = False) -> Iterator[tuple[Crop, dict[str, np.ndarray]]]:
        return self.model.run(self.variables, jobs, detailed)

    @cached_property
    def _feature_width(self) -> int:
        return self.model.output_shapes(self.variables)["features"].shape[-1]

    def _tile_points(self, request: Request) -> int:
        """The points that fit the memory budget, at what one costs as a record, a vote and a share of the margin."""
        values = len(self.classes) * (1 + 4 * request.probabilities) + (request.features and 3 * self._feature_width)
        return int(self.model.settings.eval.memory_gb * 2**30 / (450 + 6 * values))

    def _label_tiles(
        self,
        tiles: Iterable[Tile],
        count: int,
        informative: tuple[str, ...],
        name: str,
        request: Request,
        reading: Reading | None,
    ) -> Prediction:
        model = self.model
        result = Prediction(np.full(count, self.classes.unlabelled_code, np.int32), np.zeros(count, np.float32))
        result.probabilities = roomy_zeros(count, len(self.classes)) if request.probabilities else None
        result.features = roomy_zeros(count, self._feature_width) if request.features else None
        if model.settings.eval.by_height:
            result.height_above_ground = np.full(count, np.nan, np.float32)
        if absent := [key for key in model.manifest.channels if key not in informative + model.required_channels]:
            log.info("%s has no %s, so it is labelled without.", name, " or ".join(absent))
        detail, protocol = resolution(model.cropper.metric), model.protocol(request.protocol)
        vetting = reading and Vetting(name, reading, detail, model.manifest.experience, self.usual, self._probe)
        with tqdm(desc="Labelling", total=count, unit="pt", unit_scale=True, leave=False, delay=2, disable=None) as bar:
            for scan, rows, owned, whole in tiles:
                if np.logical_and.reduce(np.isfinite(scan.xyz.T, order="C")).any():
                    channels = {key: values for key, values in scan.channels.items() if key not in absent}
                    scene = Scene.of(scan._replace(channels=channels), whole)
                    own = owned[scene.points["row"]]
                    rows = rows[scene.points["row"][own]]
                    del scan, channels  # The scene has a copy, and labelling needs the room.
                    self._label_into(result, rows, scene, own, protocol, vetting)
                    vetting = None if len(scene) > min(count / 2, 100_000) else vetting
                bar.update(int(owned.sum()))
        return result

    def _label_into(
        self,
        result: Prediction,
        rows: np.ndarray,
        scene: Scene,
        own: Bool[np.ndarray, " n"],
        protocol: Protocol,
        vetting: Vetting | None,
    ) -> None:
        """Fills these rows of the result from the scene's `own` points."""
        if vetting:
            vetting.before_labelling(scene)
        features = None
        if result.features is not None:
            features = Means(scene.points["xyz"], self._feature_width, 1, None, "features")
        poll = self.label_scene(
            scene, protocol, [features.add] if features else [], detailed=bool(features), wanted=own
        )
        numbers, probability = poll.numbers[own], poll.probability[own]
        if vetting:
            vetting.after_labelling(scene, numbers, probability)
        result.labels[rows], result.confidence[rows] = (
            np.take(self.classes.codes, numbers),
            self.confidence(probability),
        )
        if result.probabilities is not None:
            result.probabilities[rows] = with_confidence(poll.odds[own], result.confidence[rows])
        if result.height_above_ground is not None and poll.heights is not None:
            result.height_above_ground[rows] = poll.heights[own]
        if result.features is not None and features:
            result.features[rows] = features.means()[own]

    def _probe(self, scene: Scene) -> Impression:
        """Of a few crops, around the same points of a scan however it is turned."""
        experience = self.model.manifest.experience
        assert experience
        cropper, rows = self.model.cropper, np.argsort(scene.points["row"])

        def cut_around(number: int) -> list[Crop]:
            rng = np.random.default_rng(number)
            center = scene.points["xyz"][rng.choice(rows)]
            return [cropper.cut(scene, cropper.draw(cropper.rows_around(scene, center), rng), center, rng)]

        crops = self.run(partial(cut_around, number) for number in range(_PROBES))
        scores = np.concatenate([results["log_probabilities"][: len(crop.rows)] for crop, results in crops])
        return experience.impression(scores.argmax(axis=1), np.exp(scores.max(axis=1)))


def _drained(parts: list[Part]) -> Iterator[Part]:
    """Each is let go of as it is handed on."""
    while parts:
        yield parts.pop(0)
