"""Scoring a network on labelled scenes."""

from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace
from tqdm import tqdm

from iaf_jax.data.dataset import Dataset, open_for_scoring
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
    for stored in tqdm(dataset.validation, "Scoring", unit="scene", leave=False, delay=2, disable=None):
        scene = stored.open()
        predicted, _ = segmenter.label_scene(scene, protocol)
        matrix += confusion_matrix(classes.numbers(scene.points["code"]), predicted, len(classes))
    context = {"protocol": protocol.describe(), "scenes": len(dataset.validation), "notes": dataset.notes}
    return summarise_confusion(matrix, classes.names) | context
