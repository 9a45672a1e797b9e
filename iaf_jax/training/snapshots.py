"""The points that IAF-Net mines in one fixed crop as training goes on, for the report."""

from pathlib import Path

import numpy as np

from iaf_jax.data.dataset import Dataset
from iaf_jax.inference.segmenter import Segmenter
from iaf_jax.runtime.atomic import replacing
from iaf_jax.training.progress import TICKS

_MOMENTS = (TICKS // 200, TICKS // 20, TICKS // 4, TICKS)


def is_due(before: int, now: int) -> bool:
    return any(before < moment <= now for moment in _MOMENTS)


def save_mined_points(folder: Path, segmenter: Segmenter, dataset: Dataset) -> None:
    jobs = segmenter.model.protocol("coverage").plan((dataset.validation or dataset.labelled)[0].open())
    crop, views = next(segmenter.run([next(jobs)]))
    with replacing(folder / f"{segmenter.step}.npz") as temporary:
        np.savez_compressed(temporary, xyz=crop.xyz, mined=views["mined"][: len(crop.xyz)])
