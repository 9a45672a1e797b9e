"""`complete --picture`: the dabs, the labels, and where to paint next."""

import logging
from pathlib import Path

import numpy as np

from iaf_jax.completion.scan import Completion
from iaf_jax.data.classes import IGNORED
from iaf_jax.data.scene import RawScene
from iaf_jax.report.pictures import MOST_POINTS, save_views
from iaf_jax.report.views import class_view, painted_view

log = logging.getLogger(__name__)


def save_picture(path: Path, scan: RawScene, result: Completion) -> None:
    sample, painted = np.arange(0, len(scan.xyz), len(scan.xyz) // MOST_POINTS + 1), np.flatnonzero(result.painted)
    rows = np.union1d(sample, painted[:: 10 * len(painted) // MOST_POINTS + 1])
    numbers, names = result.classes.numbers(result.labels[rows]), result.classes.names
    views = [
        painted_view(np.where(result.painted[rows], numbers, IGNORED), names),
        class_view("Prediction, and where to paint next", numbers, names)._replace(pins=scan.xyz[result.suggested]),
    ]
    save_views(path, scan.xyz[rows], views)
    log.info("Wrote %s.", path)
