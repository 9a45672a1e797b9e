"""Scoring a network on labelled scenes."""

import dataclasses
import logging
from collections.abc import Iterable
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int
from msgspec.structs import astuple, replace
from tqdm import tqdm

from iaf_jax.data.cache import StoredScene
from iaf_jax.data.cells import group_cells
from iaf_jax.data.classes import Groups, settled
from iaf_jax.data.dataset import Dataset, open_for_scoring
from iaf_jax.data.datasets.folder import stated_frame
from iaf_jax.data.experience import Impression
from iaf_jax.data.scene import Scene
from iaf_jax.inference.protocols import Protocol
from iaf_jax.inference.segmenter import Segmenter
from iaf_jax.inference.timing import time_network
from iaf_jax.inputs.crops import Crop
from iaf_jax.metrics import reliability
from iaf_jax.metrics.regions import boundary_recall, cluster_entropy
from iaf_jax.metrics.scoreboard import Scoreboard
from iaf_jax.runtime import cluster
from iaf_jax.settings.schema import Ipbm

log = logging.getLogger(__name__)

_SCAN_FILES = (".ply", ".las", ".laz", ".pcd", ".e57")
_MOST_SCENES = 500  # For a validation during training. The final scores take them all.
_CROPS_FOR_REGION_SCORES = 16  # Per scene.


def open_scenes(segmenter: Segmenter, root: str | Path | None = None) -> Dataset:
    """A run's validation scenes, or those in `root`."""
    data, manifest = segmenter.model.settings.data, segmenter.model.manifest
    if root is not None:
        # A benchmark's run may be scored on a plain folder too. Benchmarks have no such files at these depths.
        own_scans = any(
            path.suffix.lower() in _SCAN_FILES for path in (*Path(root).glob("*"), *Path(root).glob("val/*"))
        )
        data = replace(
            data, root=str(root), kind="folder" if own_scans or data.kind in ("generated", "surveys") else data.kind
        )
        unit, up_axis = stated_frame(data)
        data = replace(data, unit=unit or manifest.unit or "", up_axis=up_axis or manifest.up_axis or "")
    legend = manifest.legends.get("", manifest.classes.legend)
    return open_for_scoring(data, manifest.classes, legend, segmenter.model.required_channels, manifest.train_scenes)


def evaluate(segmenter: Segmenter, root: str | Path | None = None, protocol: str | None = None) -> dict[str, Any]:
    scores = score_scenes(segmenter, open_scenes(segmenter, root), protocol)
    return scores | {"model": segmenter.model.settings.name, "step": segmenter.step}


def score_scenes(
    segmenter: Segmenter, dataset: Dataset, protocol_name: str | None = None, *, quick: bool = False
) -> dict[str, Any]:
    """Scores every point of the validation scenes, pooled. `quick` leaves out IPBM, the regions and the time.

    Several processes each label a share of the scenes, and all return the pooled scores.
    """
    scores, tally, _ = _assess(segmenter, dataset, protocol_name, quick)
    if segmenter.model.settings.eval.timed and not quick:
        scores["time"] = time_network(segmenter, dataset.validation, segmenter.model.protocol(protocol_name))
    return scores | {"calibration_error": reliability.calibration_error(tally, segmenter.confidence)}


def validate_on(
    segmenter: Segmenter, dataset: Dataset
) -> tuple[dict[str, Any], reliability.Calibration | None, Impression | None]:
    """The quick scores, the calibration that fits them, and how familiar scans strike the network."""
    dataset = dataclasses.replace(
        dataset, validation=dataset.validation[:: len(dataset.validation) // _MOST_SCENES + 1]
    )
    scores, tally, usual = _assess(segmenter, dataset, "coverage", quick=True)
    if not dataset.validation:
        usual = _assess(segmenter, dataclasses.replace(dataset, validation=dataset.labelled[:3]), "coverage", True)[2]
    return scores, reliability.fit_calibration(tally, len(dataset.classes)), usual


def _assess(
    segmenter: Segmenter, dataset: Dataset, protocol_name: str | None, quick: bool
) -> tuple[dict[str, Any], reliability.Tally, Impression | None]:
    classes, settings, protocol = (
        dataset.classes,
        segmenter.model.settings.eval,
        segmenter.model.protocol(protocol_name),
    )
    ipbm = None if quick else settings.ipbm
    if protocol.advice:
        log.info("%s", protocol.advice)
    scenes = cluster.own_share([each for each in enumerate(dataset.validation) if each[1].size > each[1].hidden_size])
    own = [
        (number, _score_scene(segmenter, protocol, stored, dataset.groups, ipbm))
        for number, stored in tqdm(scenes, "Scoring", unit="scene", leave=False, delay=2, disable=None)
    ]
    board, voxel_board, region_scores = Scoreboard(ipbm), Scoreboard(None), []
    tally, impressions = np.zeros((3, reliability.BINS)), []
    for _, counts in sorted(chain.from_iterable(cluster.gather(own)), key=itemgetter(0)):
        board.absorb(counts["points"])
        voxel_board.absorb(counts["voxels"])
        region_scores += counts["regions"]
        tally += counts["reliability"]
        impressions += [Impression(*values) for values in counts["impressions"]]
    scores = board.summarise(classes) | {"protocol": protocol.describe(), "notes": dataset.notes}
    if settings.accuracy_voxel:
        scores |= {"voxel_accuracy": voxel_board.summarise(classes)["oa"], "accuracy_voxel": settings.accuracy_voxel}
    return (
        scores | ({"regions": _means(region_scores)} if region_scores else {}),
        tally,
        Impression.typical(impressions),
    )


def _score_scene(
    segmenter: Segmenter, protocol: Protocol, stored: StoredScene, groups: Groups, ipbm: Ipbm | None
) -> dict[str, Any]:
    scene, board, voxel_board = stored.open().without(stored.hidden), Scoreboard(ipbm), Scoreboard(None)
    points, watcher, classes = scene.points, _RegionWatcher(stored.labels(scene.points["code"])), segmenter.classes
    numbers, probability, *_ = segmenter.label_scene(scene, protocol, [watcher] if ipbm else [])
    truth = settled(watcher.truth, numbers, len(classes), groups)
    actual, predicted, scored = np.take(classes.codes, truth), np.take(classes.codes, numbers), truth >= 0
    rgb = points["rgb"] if "rgb" in stored.channels else None
    for code, count in stored.code_counts.items():
        if code not in stored.labels.targets:
            board.leave_out(np.broadcast_to(code, count))
    board.add(stored.name, actual, predicted, scored, points["xyz"], rgb)
    if size := segmenter.model.settings.eval.accuracy_voxel:
        firsts = first_of_each_voxel(scene, size)
        voxel_board.add(stored.name, actual[firsts], predicted[firsts], scored[firsts])
    regions = [_means(watcher.scores)] if watcher.scores else []
    tally = reliability.tally(probability[scored], (numbers == truth)[scored]).tolist()
    experience = segmenter.model.manifest.experience
    return {
        "points": board.contents(),
        "voxels": voxel_board.contents(),
        "regions": regions,
        "reliability": tally,
        "impressions": [astuple(experience.impression(numbers, probability))] if experience else [],
    }


def first_of_each_voxel(scene: Scene, size: float) -> Int[np.ndarray, " voxels"]:
    """The points that ScanNet's semantic voxel accuracy reads: each voxel's first in the file's order."""
    in_file_order = np.argsort(scene.points["row"])
    xyz = scene.points["xyz"][in_file_order]
    return in_file_order[group_cells(np.ceil((xyz - xyz.min(axis=0)) / size).astype(np.int64))[0]]


class _RegionWatcher:
    """Scores the regions of each input that the network sees, on that input's own points."""

    def __init__(self, truth: Int[np.ndarray, " n"]) -> None:
        self.truth = truth
        self.scores: list[dict[str, float | None]] = []

    def __call__(self, crop: Crop, views: dict[str, np.ndarray], _: np.ndarray) -> None:
        if "regions" in views and len(self.scores) < _CROPS_FOR_REGION_SCORES:
            regions, labels = views["regions"][: len(crop.rows)], self.truth[crop.rows]
            measures = {
                "entropy": cluster_entropy(regions, labels),
                "boundary_recall": boundary_recall(crop.xyz, regions, labels),
            }
            self.scores.append({"count": len(np.unique(regions)), **measures})


def _means(rows: list[dict[str, float | None]]) -> dict[str, float | None]:
    def mean(values: Iterable[float | None]) -> float | None:
        defined = [value for value in values if value is not None]
        return sum(defined) / len(defined) if defined else None

    return {key: mean(row[key] for row in rows) for key in rows[0]}
