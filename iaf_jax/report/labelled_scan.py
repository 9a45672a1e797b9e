"""`predict --picture`: a scan beside its labels."""

import logging
from pathlib import Path

import numpy as np

from iaf_jax import io
from iaf_jax.data.classes import Classes
from iaf_jax.data.scans import to_raw_scene
from iaf_jax.inference.labelling import PredictOptions
from iaf_jax.inference.prediction import Prediction
from iaf_jax.io.cloud import as_rgb8
from iaf_jax.report.pictures import MOST_POINTS, save_views
from iaf_jax.report.views import View, class_view

log = logging.getLogger(__name__)


def save_picture(path: Path, source: Path, result: Prediction, classes: Classes, options: PredictOptions) -> None:
    rng, share, start, parts = np.random.default_rng(0), 2 * MOST_POINTS / max(len(result.labels), 1), 0, []
    for chunk in io.read_chunks(source, options.columns):
        rows = np.flatnonzero(rng.random(len(chunk)) < share)
        scan = to_raw_scene(chunk, options.unit, options.up_axis).select(rows)
        parts.append((scan.xyz, scan.channels.get("rgb", np.zeros((len(rows), 3))), result.labels[start + rows]))
        start += len(chunk)
    xyz, color, codes = map(np.concatenate, zip(*parts, strict=True))
    views = [View("Scan", as_rgb8(color))] * bool(color.any())
    save_views(path, xyz, [*views, class_view("Prediction", classes.numbers(codes), classes.names)])
    log.info("Wrote %s.", path)
