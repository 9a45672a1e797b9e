"""Labelling scans from file to file."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
from tqdm import tqdm

from iaf_jax import io
from iaf_jax.data.classes import Classes
from iaf_jax.data.scans import to_raw_scene
from iaf_jax.errors import UserError
from iaf_jax.inference.prediction import Prediction, Request
from iaf_jax.inference.segmenter import Segmenter
from iaf_jax.inference.vetting import Reading
from iaf_jax.io.channels import own_fields
from iaf_jax.io.cloud import single_columns
from iaf_jax.io.frame import METRES_PER_UNIT

log = logging.getLogger(__name__)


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


# Is given the path of a picture, the scan, its labels and how it was read.
Draw = Callable[[Path, Path, Prediction, Classes, PredictOptions], None]


def predict_files(
    segmenter: Segmenter, pairs: dict[Path, Path], options: PredictOptions, draw: Draw | None = None
) -> None:
    """Writes each scan with its labels and `confidence` added. A bad file does not stop the others."""
    if options.field.lower() in ("x", "y", "z", "confidence") or not options.field.strip():
        raise UserError(f"--field={options.field} would replace the positions or the confidence. Choose another name.")
    failures = []
    for destination, source in pairs.items():
        try:
            _predict_file(segmenter, source, destination, options, draw)
        except (UserError, OSError) as error:
            failures.append(str(error))
    if failures:
        summary = [f"{len(failures)} of {len(pairs)} scans were not labelled:"] * (len(pairs) > 1)
        raise UserError("\n".join(summary + failures))


def _predict_file(
    segmenter: Segmenter, source: Path, destination: Path, options: PredictOptions, draw: Draw | None
) -> None:
    later = io.read_chunks(source, options.columns)
    first = next(later)
    whole = first.total in (None, len(first))
    field = first.find(options.field) or options.field
    _check_field(first, field, segmenter, destination)
    stated, options = options, _with_training_frame(options, first, segmenter)
    metres = METRES_PER_UNIT[options.unit] if options.unit else (first.frame.metres or (1.0,))[0]
    believed = bool(stated.unit), bool(stated.up_axis or first.frame.crs), first.frame.metres is not None
    reading = Reading(metres, options.up_axis or "z", *believed) if options.check else None

    def chunks(rest: Iterator[io.Cloud], task: str) -> Iterator[io.Cloud]:
        with tqdm(desc=task, total=first.total, unit="pt", unit_scale=True, leave=False, delay=2, disable=None) as bar:
            for chunk in rest:
                yield chunk
                bar.update(len(chunk))

    fields, request = (
        own_fields(segmenter.model.manifest.channels),
        Request(options.protocol, options.probabilities, options.features),
    )
    parts = chunks(chain([first], later), "Reading")
    scans = (to_raw_scene(chunk, options.unit, options.up_axis, fields) for chunk in parts)
    result = segmenter.predict_chunks(scans, str(source), request, reading)
    again = iter([first]) if whole else io.read_chunks(source, options.columns)
    io.write_chunks(
        destination, _labelled(chunks(again, "Writing"), _new_fields(result, field, segmenter.classes.codes))
    )
    log.info("Wrote %s (%s points).", destination, f"{len(result.labels):,}")
    if destination.name.lower().endswith(".copc.laz"):
        log.info("It is plain LAZ. For tools that go by the name, rename it without `.copc`.")
    if draw:
        draw(destination.with_suffix(".png"), source, result, segmenter.classes, options)


def _with_training_frame(options: PredictOptions, cloud: io.Cloud, segmenter: Segmenter) -> PredictOptions:
    """Where neither the user nor the file says otherwise, a scan is read as the training scans were."""
    manifest, silent = segmenter.model.manifest, cloud.frame.metres is None and not cloud.frame.angular
    inherited = {"unit": manifest.unit, "up_axis": manifest.up_axis} if silent else {}
    for name, value in inherited.items():
        if value and getattr(options, name) is None:
            log.info("Reading %s with --%s=%s, as in training.", cloud.name, name.replace("_", "-"), value)
            options = replace(options, **{name: value})  # type: ignore[arg-type]
    return options


def _check_field(cloud: io.Cloud, field: str, segmenter: Segmenter, destination: Path) -> None:
    """Refuses before the work is done, rather than after."""
    codes = segmenter.classes.codes
    if (
        field == "classification"
        and destination.suffix.lower() in (".las", ".laz")
        and not 0 <= min(codes) <= max(codes) <= 255
    ):
        raise UserError(
            f"{cloud.name}: LAS's classification holds 0 to 255, unlike the codes {list(codes)}. Use another --field."
        )


def _new_fields(result: Prediction, field: str, codes: tuple[int, ...]) -> dict[str, np.ndarray]:
    fields = {field: result.labels, "confidence": result.confidence}
    if result.probabilities is not None:
        fields |= {f"probability_{code}": values for code, values in zip(codes, result.probabilities.T, strict=True)}
    return fields if result.features is None else fields | single_columns({"feature": result.features})


def _labelled(chunks: Iterator[io.Cloud], fields: dict[str, np.ndarray]) -> Iterator[io.Cloud]:
    start, largest = 0, int(fields["classification"].max(initial=0)) if "classification" in fields else None
    for chunk in chunks:
        rows = slice(start, start := start + len(chunk))
        if largest is not None and hasattr(chunk.header, "largest_class"):
            chunk = replace(chunk, header=chunk.header._replace(largest_class=largest))
        yield chunk.with_fields({name: np.ascontiguousarray(values[rows]) for name, values in fields.items()})
