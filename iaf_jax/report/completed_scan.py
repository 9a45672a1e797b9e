"""`complete --picture`: the dabs, the labels, and where to paint next."""

import logging
from pathlib import Path

import numpy as np

from iaf_jax.completion.scan import Completion
from iaf_jax.data.classes import IGNORED
from iaf_jax.data.scene import RawScene
from iaf_jax.report.pictures import MOST_POINTS, save_views
from iaf_jax.report.views import class_view

log = logging.getLogger(__name__)


def save_picture(path: Path, scan: RawScene, result: Completion) -> None:
    rows = slice(None, None, len(scan.xyz) // (2 * MOST_POINTS) + 1)
    numbers, names = result.classes.numbers(result.labels[rows]), result.classes.names
    patches = tuple(f"patch {number + 1}" for number in range(len(result.suggested)))
    views = [
        class_view("Painted", np.where(result.painted[rows], numbers, IGNORED), names),
        class_view("Prediction", numbers, names),
        class_view("Paint next", result.review[rows].astype(int) - 1, patches, "the rest"),
    ]
    save_views(path, scan.xyz[rows], views[: 3 if patches else 2])
    log.info("Wrote %s.", path)
