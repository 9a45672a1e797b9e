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


def save_mined_points(folder: Path, step: int, segmenter: Segmenter, dataset: Dataset) -> None:
    jobs = segmenter.protocol("coverage").plan((dataset.validation or dataset.labelled)[0].open())
    cut, views = next(segmenter.run([next(jobs)]))
    with replacing(folder / f"{step}.npz") as temporary:
        np.savez_compressed(temporary, xyz=cut.xyz, mined=views["mined"][: len(cut.xyz)])
