"""A trained network that labels clouds of any shape."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Float32, Int32, Num
from tqdm import tqdm

from iaf_jax import parallel
from iaf_jax.batching import Batch, Batcher, geometry_of, initial_variables
from iaf_jax.data.crops import draw, to_inputs
from iaf_jax.data.dataset import require_channels
from iaf_jax.data.scene import Scan, Scene
from iaf_jax.errors import UserError
from iaf_jax.inference.protocols import Protocol, Visit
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
    def __init__(self, settings: Settings, manifest: Manifest) -> None:
        """Has no weights until `restore` or the trainer sets them."""
        use_compilation_cache()
        self.settings, self.manifest, self.classes = settings, manifest, manifest.classes
        self.network = build_network(settings.model, len(self.classes), settings.dtype)
        self.batcher = Batcher(self.network, settings, manifest.channels)
        self.variables: Any = None
        self.step = 0
        self._forward = parallel.map_forward(partial(log_probabilities, self.network))

    @staticmethod
    def load(workdir: str | Path, step: str | int | None = None, overrides: dict[str, Any] | None = None) -> "Segmenter":
        folder = RunFolder(workdir)
        settings, manifest = folder.read()
        if fixed := [key for key in overrides or () if not key.startswith(_ADJUSTABLE)]:
            raise UserError(f"`{fixed[0]}` cannot be set for a trained run. These can: {', '.join(_ADJUSTABLE)}")
        segmenter = Segmenter(override(settings, overrides or {}), manifest)
        segmenter.restore(folder, step)
        return segmenter

    def restore(self, folder: RunFolder, step: str | int | None = None) -> None:
        if not folder.has_checkpoint():
            raise UserError(f"{folder.path} has no checkpoint yet. Train it first, or wait for it to save one.")
        shapes = jax.eval_shape(partial(initial_variables, self.network), self.batcher.stack([], 1), 0)
        with Checkpoints(folder.checkpoints) as checkpoints:
            self.step = checkpoints.find(self.settings.eval.checkpoint if step is None else step)
            self.variables = checkpoints.restore(self.step, variables=shapes).variables

    def protocol(self, name: str | None = None) -> Protocol:
        """The named test protocol, or the one that the run's config scores with."""
        if name not in (None, "paper", "coverage"):
            raise UserError(f"There is no protocol `{name}`. Choose paper or coverage.")
        return Protocol(name or self.settings.eval.protocol, self.settings.crop, self.settings.eval)

    def predict(
        self, xyz: Num[np.ndarray, "n 3"], rgb: Num[np.ndarray, "n 3"] | None = None, *, protocol: str = "coverage"
    ) -> Prediction:
        """Labels every point. `xyz` is in metres with z up; `rgb` is 8-bit, 16-bit or from 0 to 1."""
        xyz = np.asarray(xyz)
        if xyz.ndim != 2 or xyz.shape[1] != 3:
            raise UserError(f"`xyz` must have the shape [n, 3], not {list(xyz.shape)}.")
        if rgb is not None and np.shape(rgb) != xyz.shape:
            raise UserError(f"`rgb` must have the shape of `xyz`, {list(xyz.shape)}, not {list(np.shape(rgb))}.")
        channels = {} if rgb is None else {"rgb": as_rgb8(np.asarray(rgb))}
        return self.predict_scan(Scan(xyz, channels), "The cloud", protocol)

    def predict_scan(self, scan: Scan, name: str, protocol: str) -> Prediction:
        require_channels(self.manifest.channels, tuple(scan.channels), name)
        count = len(scan.xyz)
        result = Prediction(np.full(count, self.classes.unlabelled_code, np.int32), np.zeros(count, np.float32))
        if np.isfinite(scan.xyz).all(axis=1).any():
            scene = Scene.of(scan)
            numbers, result.confidence[scene.points["row"]] = self.label_scene(scene, self.protocol(protocol))
            result.labels[scene.points["row"]] = np.array(self.classes.codes)[numbers]
        return result

    def label_scene(self, scene: Scene, protocol: Protocol) -> tuple[Int32[np.ndarray, " n"], Float32[np.ndarray, " n"]]:
        """The class number and confidence of each of the scene's points, in the scene's order."""
        crop, visits = self.settings.crop, protocol.plan(scene)
        size = parallel.round_up_to_devices(self.settings.eval.batch_size or (1 if on_cpu() else 8))

        def prepare(group: list[Visit]) -> tuple[Batch, list[tuple[np.ndarray, np.ndarray]]]:
            clouds, ballots = [], []
            for visit in group:
                rows = draw(scene, visit.center, crop, np.random.default_rng(visit.seed))
                points = scene.points.take(rows)
                clouds.append(self.batcher.pad(to_inputs(points, crop, self.manifest.channels)))
                ballots.append((rows, protocol.vote_weights(points["xyz"], visit)))
            return parallel.shard(self.batcher.stack(clouds, size)), ballots

        votes = Votes(scene.points["xyz"], len(self.classes))
        groups = [visits[start : start + size] for start in range(0, len(visits), size)]
        for batch, ballots in tqdm(prefetch(prepare, groups), "Labelling", len(groups), leave=False, delay=2, disable=None):
            results = parallel.unshard(self._forward(self.variables, batch))
            for (rows, weights), result in zip(ballots, results, strict=False):
                votes.add(rows, result[: len(rows)], weights)
        return votes.count(protocol.fill, None if protocol.name == "paper" else crop.size / crop.points**0.5)
