"""Labelling one scan, from file to file."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from iaf_jax import io
from iaf_jax.data.classes import Classes
from iaf_jax.data.scans import to_raw_scene
from iaf_jax.data.scene import RawScene
from iaf_jax.inference.keeping import Keeper
from iaf_jax.inference.prediction import Prediction, Request
from iaf_jax.inference.segmenter import Segmenter
from iaf_jax.inference.vetting import Reading
from iaf_jax.inference.writing import check_codes, check_destination, with_progress, write_labelled
from iaf_jax.io.channels import own_fields
from iaf_jax.io.cloud import Labelling, single_columns
from iaf_jax.io.frame import unit_lengths

log = logging.getLogger(__name__)

_HELD_PER_GB = 4_000_000  # Points that wait in memory for their labels. A larger scan is decoded a second time.


@dataclass(frozen=True)
class PredictOptions:
    protocol: str = "coverage"
    field: str = "prediction"
    columns: str | None = None
    unit: str | None = None
    up_axis: str | None = None
    check: bool = True
    probabilities: bool = False
    features: bool = False
    keep: Sequence[int] | None = ()  # Codes to leave as they are, besides LAS's flagged ones. None: not even those.
    overwrite: bool = False
    skip_existing: bool = False


# Is given the path of a picture, the scan, its labels and how it was read.
Draw = Callable[[Path, Path, Prediction, Classes, PredictOptions], None]


def label_file(
    segmenter: Segmenter, source: Path, destination: Path, options: PredictOptions, draw: Draw | None
) -> int:
    """Writes the scan with its labels and `confidence` added, and returns the number of its points."""
    later = io.read_chunks(source, options.columns)
    first, classes = next(later), segmenter.classes
    field = first.find(options.field) or options.field
    check_codes(first.name, field, classes.codes, destination)
    check_destination(source, destination, field, options.overwrite)
    stated, options = options, _with_training_frame(options, first, segmenter)
    metres, metres_up = unit_lengths(first, options.unit)
    believed = bool(stated.unit), bool(stated.up_axis or first.frame.crs), first.frame.metres is not None
    reading = Reading(metres, options.up_axis or "z", *believed) if options.check else None
    settings, inputs = segmenter.model.settings.eval, own_fields(segmenter.model.manifest.channels)
    keeper = Keeper.of(first, classes, options.keep, settings.by_height)
    held: list[io.Cloud] = []
    holds = first.total in (None, len(first)) or (first.total or 0) <= _HELD_PER_GB * settings.memory_gb

    def as_input(chunk: io.Cloud) -> RawScene:
        held.extend([chunk] * holds)
        chunk = replace(chunk)  # So that the positions and channels that it works out are not held too.
        return keeper.hide(chunk, to_raw_scene(chunk, options.unit, options.up_axis, inputs))

    request = Request(options.protocol, options.probabilities, options.features)
    scans = map(as_input, with_progress(chain([first], later), first.total, "Reading"))
    result = segmenter.predict_chunks(scans, str(source), request, reading)
    if kept := keeper.restore(result):
        log.info(
            "%s points of %s keep their own class, as noise, overlap, withheld or named by --keep.", f"{kept:,}", source
        )
    if result.height_above_ground is not None:
        result.height_above_ground /= np.float32(metres_up)  # As the file's own heights are.
    again = iter(held) if holds else io.read_chunks(source, options.columns)
    labelling = Labelling(field, dict(zip(classes.codes, classes.names, strict=True)))
    if draw:  # Before the scan, whose presence says that all is done.
        draw(destination.with_suffix(".png"), source, result, classes, options)
    write_labelled(source, again, destination, _new_fields(result, field, classes.codes), labelling)
    return len(result.labels)


def _with_training_frame(options: PredictOptions, cloud: io.Cloud, segmenter: Segmenter) -> PredictOptions:
    """Where neither the user nor the file says otherwise, a scan is read as the training scans were."""
    manifest, silent = segmenter.model.manifest, cloud.frame.metres is None and not cloud.frame.angular
    inherited = {"unit": manifest.unit, "up_axis": manifest.up_axis} if silent else {}
    for name, value in inherited.items():
        if value and getattr(options, name) is None:
            log.info("Reading %s with --%s=%s, as in training.", cloud.name, name.replace("_", "-"), value)
            options = replace(options, **{name: value})  # type: ignore[arg-type]
    return options


def _new_fields(result: Prediction, field: str, codes: tuple[int, ...]) -> dict[str, np.ndarray]:
    fields = {field: result.labels, "confidence": result.confidence}
    if result.height_above_ground is not None:
        fields["height_above_ground"] = result.height_above_ground
    if result.probabilities is not None:
        fields |= {f"probability_{code}": values for code, values in zip(codes, result.probabilities.T, strict=True)}
    return fields if result.features is None else fields | single_columns({"feature": result.features})
