"""Scoring a network on labelled scenes."""

from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int
from msgspec.structs import replace
from tqdm import tqdm

from iaf_jax.data.cells import group_cells
from iaf_jax.data.dataset import Dataset, open_for_scoring
from iaf_jax.data.scene import Scene
from iaf_jax.inference.segmenter import Segmenter
from iaf_jax.metrics.confusion import confusion_matrix, summarise_confusion


def evaluate(segmenter: Segmenter, root: str | Path | None = None, protocol: str | None = None) -> dict[str, Any]:
    """Scores a checkpoint on its run's validation scenes, or on those in `root`."""
    data, manifest = segmenter.settings.data, segmenter.manifest
    if root is not None:
        data = replace(data, root=str(root), kind="folder" if data.kind == "generated" else data.kind)
    dataset = open_for_scoring(data, manifest.classes, manifest.channels, list(manifest.train_scenes))
    return score_scenes(segmenter, dataset, protocol) | {"model": segmenter.settings.name, "step": segmenter.step}


def score_scenes(segmenter: Segmenter, dataset: Dataset, protocol_name: str | None = None) -> dict[str, Any]:
    """Scores every point of the validation scenes, pooled in one matrix."""
    classes, protocol = dataset.classes, segmenter.protocol(protocol_name)
    matrix = np.zeros((len(classes), len(classes)), np.int64)
    voxel_size, voxel_matrix = segmenter.settings.eval.accuracy_voxel, matrix.copy()
    for stored in tqdm(dataset.validation, "Scoring", unit="scene", leave=False, delay=2, disable=None):
        scene = stored.open()
        predicted, _ = segmenter.label_scene(scene, protocol)
        truth = classes.numbers(scene.points["code"])
        matrix += confusion_matrix(truth, predicted, len(classes))
        if voxel_size:
            firsts = first_of_each_voxel(scene, voxel_size)
            voxel_matrix += confusion_matrix(truth[firsts], predicted[firsts], len(classes))
    context = {"protocol": protocol.describe(), "scenes": len(dataset.validation), "notes": dataset.notes}
    if voxel_size:
        context |= {
            "voxel_accuracy": summarise_confusion(voxel_matrix, classes.names)["oa"],
            "accuracy_voxel": voxel_size,
        }
    return summarise_confusion(matrix, classes.names) | context


def first_of_each_voxel(scene: Scene, size: float) -> Int[np.ndarray, " voxels"]:
    """The points that ScanNet's semantic voxel accuracy reads: each voxel's first in the file's order."""
    in_file_order = np.argsort(scene.points["row"])
    xyz = scene.points["xyz"][in_file_order]
    return in_file_order[group_cells(np.ceil((xyz - xyz.min(axis=0)) / size).astype(np.int64))[0]]
