"""Completing a scan's labels, from file to file."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from iaf_jax import io
from iaf_jax.completion.painting import is_labelled
from iaf_jax.completion.scan import Completion, Task, complete_scan
from iaf_jax.data.scans import to_raw_scene
from iaf_jax.data.scene import RawScene
from iaf_jax.errors import UserError
from iaf_jax.inference.writing import check_codes, check_destination, check_field_name, with_progress, write_labelled
from iaf_jax.io.channels import own_fields
from iaf_jax.io.cloud import Labelling, as_codes
from iaf_jax.io.conventions import LAS_FLAGGED, is_las_classification
from iaf_jax.io.frame import from_metres
from iaf_jax.storage.weights import find_run

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CompleteOptions:
    label_field: str | None = None
    unlabelled: Sequence[int] | None = None  # None: 0, and LAS's 1.
    field: str = "prediction"
    minutes: float = 1.0
    model: Path | None = None
    workdir: Path | None = None
    columns: str | None = None
    unit: str | None = None
    up_axis: str | None = None
    overwrite: bool = False


def complete_file(
    source: Path,
    destination: Path,
    options: CompleteOptions,
    started: float | None = None,
    draw: Callable[[Path, RawScene, Completion], None] | None = None,
) -> dict[str, list[dict]]:
    """Writes the scan with its new fields. Returns the patches to paint next and the doubted dabs, as it has them."""
    check_field_name(options.field, "review")
    later = io.read_chunks(source, options.columns)
    first = next(later)
    field, label_field = first.find(options.field) or options.field, _label_field(first, options.label_field)
    check_destination(source, destination, field, options.overwrite)
    is_las = is_las_classification(source, label_field)
    inputs = own_fields(find_run(options.model).read()[1].channels) if options.model else ()
    chunks = with_progress(chain([first], later), first.total, "Reading")
    scan = RawScene.joined(_as_input(chunk, label_field, inputs, options) for chunk in chunks)
    assert scan.codes is not None
    check_codes(str(source), field, np.unique(scan.codes[scan.codes >= 0]).tolist() or [0], destination)
    unlabelled = (0, 1)[: 1 + is_las] if options.unlabelled is None else options.unlabelled
    if not options.overwrite and field != label_field:
        _check_no_dabs_are_lost(source, destination, label_field, is_labelled(scan.codes, unlabelled), unlabelled)
    shared = {name: getattr(options, name) for name in ("minutes", "model", "workdir", "unit", "up_axis")}
    result = complete_scan(scan, Task(str(source), unlabelled, LAS_FLAGGED * is_las, **shared), started)
    if draw:
        draw(destination.with_suffix(".png"), scan, result)
    fields = {field: result.labels, "confidence": result.confidence, "review": result.review}
    chunks = io.read_chunks(source, options.columns)
    labelling = Labelling(field, dict(zip(result.classes.codes, result.classes.names, strict=True)))
    if all(map(first.find, fields)):  # An earlier output, which an editor has saved under its own spelling.
        fields = {first.require(name): values for name, values in fields.items()}
        chunks = (replace(chunk, labelling=labelling) for chunk in chunks)
    write_labelled(source, chunks, destination, fields, labelling)
    log.info(
        "Wrote %s (%s points, of which %s were painted).",
        destination,
        f"{len(scan.xyz):,}",
        f"{result.painted.sum():,}",
    )

    def places(rows: np.ndarray) -> list[dict]:
        xyz = from_metres(scan.xyz[rows], first, options.unit, options.up_axis or "z")
        return [{"xyz": at.tolist(), "code": int(code)} for at, code in zip(xyz, result.labels[rows], strict=True)]

    return {"review": places(result.suggested), "doubted": places(result.doubted)}


def format_places(places: dict[str, list[dict]]) -> str:
    def position(place: dict) -> str:
        return " ".join(f"{value:12.3f}" for value in place["xyz"])

    lines = ["Paint these next:", f"{'review':>6} {'x':>12} {'y':>12} {'z':>12}  labelled now"] * bool(places["review"])
    lines += [f"{number:6} {position(each)}  {each['code']}" for number, each in enumerate(places["review"], 1)]
    lines += ["The other dabs contradict these. They keep their labels, but were not learned from:"] * bool(
        places["doubted"]
    )
    lines += [f"{'':6} {position(each)}  {each['code']}" for each in places["doubted"]]
    return "\n".join(lines) or "No point was left to label. If a code means unlabelled, name it with --unlabelled."


def _label_field(cloud: io.Cloud, name: str | None) -> str:
    if name:
        return cloud.require(name)
    try:
        field = cloud.label_field()
    except UserError:
        raise UserError(
            f"{cloud.name} has no label field. Its fields are: {', '.join(cloud.fields)}. Name the one that you "
            "painted with --label-field, or paint a few patches first, as docs/complete.md shows."
        ) from None
    if rivals := cloud.label_rivals(field):
        raise UserError(
            f"The labels of {cloud.name} could be `{'` or `'.join((field, *rivals))}`. Name one with --label-field."
        )
    return field


def _check_no_dabs_are_lost(
    source: Path, destination: Path, field: str, labelled: np.ndarray, unlabelled: Sequence[int]
) -> None:
    """It is easy to paint on the last output, save it, and then repeat the last command."""
    if not destination.exists() or destination.stat().st_mtime <= source.stat().st_mtime:
        return
    try:
        chunks = (as_codes(chunk.fields[chunk.require(field)], chunk.name) for chunk in io.read_chunks(destination))
        theirs = is_labelled(np.concatenate(list(chunks)), unlabelled)
    except UserError:  # It has no such field.
        return
    if len(theirs) == len(labelled) and theirs[labelled].all() and theirs.sum() > labelled.sum():
        raise UserError(
            f"{destination} has dabs that {source} lacks, which would be lost. Give it as the scan, with another "
            "--output, or pass --overwrite."
        )


def _as_input(chunk: io.Cloud, label_field: str, inputs: tuple[str, ...], options: CompleteOptions) -> RawScene:
    """A withheld point loses its position, and so keeps its code."""
    scan = to_raw_scene(chunk, options.unit, options.up_axis, inputs)
    if (withheld := chunk.find("withheld")) and chunk.fields[withheld].any():
        scan = scan._replace(xyz=np.where(chunk.fields[withheld][:, None] != 0, np.nan, scan.xyz))
    channels = {name: np.array(values) for name, values in scan.channels.items()}  # A view would hold every field.
    return RawScene(scan.xyz, channels, as_codes(chunk.fields[label_field], f"{chunk.name}: field `{label_field}`"))
