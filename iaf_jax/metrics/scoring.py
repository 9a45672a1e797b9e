"""Scoring any tool's predictions, from files, with no run folder."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from jaxtyping import Bool, Int, Int32
from tqdm import tqdm

from iaf_jax import io
from iaf_jax.data.classes import IGNORED, Classes, Legend, classes_of, label_maps, settled
from iaf_jax.data.datasets import BENCHMARKS
from iaf_jax.data.datasets.description import Description, read_description
from iaf_jax.errors import UserError
from iaf_jax.io.conventions import LAS_FLAGGED, has_own_numbering, is_las_classification, never_classified
from iaf_jax.io.folders import companions, files_under
from iaf_jax.io.frame import to_metres
from iaf_jax.io.labels import LABEL_EXTENSIONS, read_labels_or_cloud
from iaf_jax.io.outputs import check_replaceable, pair_outputs
from iaf_jax.metrics.scoreboard import Scoreboard
from iaf_jax.settings.schema import Ipbm

log = logging.getLogger(__name__)

_MOST_CODES = 1000
_SEQUENCE_FOLDERS = ("velodyne", "labels", "predictions")  # SemanticKITTI's, which all speak of the same scans.
_PREDICTED = re.compile(r"(scalar_)?pred(s|ict\w*|_\w+)?|\w+_pred(s|iction|icted)?", re.IGNORECASE)


@dataclass(frozen=True)
class ScoreOptions:
    truth_field: str | None = None
    prediction_field: str | None = None
    classes: Path | None = None  # A dataset.json or a benchmark's name. By default the truth's own dataset.json.
    ignore: Sequence[int] = ()
    columns: str | None = None
    unit: str | None = None
    any_positions: bool = False  # The prediction's points may have been moved.
    errors: str | None = None  # Where to write the points with their error kinds.
    ipbm: Ipbm = Ipbm()  # noqa: RUF009


class _Side(NamedTuple):
    file: Path
    codes: Int32[np.ndarray, " n"]
    cloud: io.Cloud | None = None  # If it has positions.
    field: str = ""


def score_files(truth: Path, prediction: Path, options: ScoreOptions = ScoreOptions()) -> dict[str, Any]:
    pairs = _pair_files(truth, prediction)
    (description, classes), board = _meaning(truth, options), Scoreboard(options.ipbm)
    legend, ignore = description.legend, (*description.legend.ignore, *options.ignore)
    columns, truth_field = options.columns or description.columns, options.truth_field or description.label_field
    outputs, fields = {}, set()
    if options.errors:
        written = pair_outputs([truth], options.errors, list(pairs.values()))
        outputs = {source: target for target, source in written.items()}
        for target in written:
            check_replaceable(target, lambda cloud: cloud.find("error_kind"), "Choose another --errors.")
    for truth_file, prediction_file in tqdm(pairs.items(), "Scoring", unit="scan", leave=False, delay=2, disable=None):
        known = _read_truth(truth_file, truth_field, columns)
        guessed = _read_prediction(prediction_file, options.prediction_field, columns, known)
        _check_same_points(known, guessed, f"{truth_file} and {prediction_file}", options.any_positions)
        fields.add((known.field, guessed.field))
        true_codes, predicted, scored = _as_classes(known, guessed, legend, classes, ignore + _flagged(known, legend))
        if not classes:
            scored &= ~np.isin(known.codes, never_classified((companions(truth_file) or [truth_file])[-1], known.field))
        labelled = scored.copy()
        cloud = guessed.cloud if known.cloud is None else known.cloud
        xyz = rgb = None
        if cloud is not None:
            xyz, rgb = (
                to_metres(cloud, options.unit or description.unit) if options.ipbm.enabled else cloud.xyz,
                cloud.rgb,
            )
            scored &= np.isfinite(xyz).all(axis=1)
        board.leave_out(known.codes[~labelled], int((labelled & ~scored).sum()))
        name = truth_file.relative_to(truth).as_posix() if truth.is_dir() else truth_file.name
        kinds = board.add(name, true_codes, predicted, scored, xyz, rgb)
        if options.errors:
            if cloud is None or kinds is None or truth_file not in outputs:
                raise UserError(f"Error kinds need IPBM and positions, so {truth_file} must be a point file.")
            io.write(outputs[truth_file], cloud.with_fields({"prediction": guessed.codes, "error_kind": kinds}))
    for pair in sorted(fields):
        log.info("The truth is %s, and the prediction is %s.", *(f"`{x}`" if x else "a file of labels" for x in pair))
    if not classes and all(file.suffix.lower() == ".label" for file in pairs.values()):
        log.info("Each code is a class. For SemanticKITTI's 19 classes and its rules, pass --classes=semantickitti.")
    codes = tuple(code for code in board.codes if code >= 0 and code not in ignore)
    return board.summarise(classes or Classes(codes, tuple(map(str, codes))))


def _flagged(known: _Side, legend: Legend) -> tuple[int, ...]:
    """LAS's noise and overlap, which `predict` leaves as they are, unless their codes have another meaning."""
    if not is_las_classification(known.file, known.field):
        return ()
    if legend.names:
        return tuple(code for code in LAS_FLAGGED if code not in legend.names)
    return () if has_own_numbering(dict(zip(*np.unique(known.codes, return_counts=True), strict=True))) else LAS_FLAGGED


def _as_classes(
    known: _Side, guessed: _Side, legend: Legend, classes: Classes | None, ignore: tuple[int, ...]
) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " n"], Bool[np.ndarray, " n"]]:
    """The truth and the prediction in the classes' own codes, and which points are scored."""
    found, kept = [set(np.unique(side.codes).tolist()) for side in (known, guessed)], ~np.isin(known.codes, ignore)
    if not classes:
        for file, count in zip((known.file, guessed.file), map(len, found), strict=True):
            if count > _MOST_CODES:
                raise UserError(f"{file} has {count:,} labels, over the limit of {_MOST_CODES:,}. Name another field.")
        return known.codes, guessed.codes, kept & (known.codes >= 0)
    (labels,), groups = label_maps([legend], classes)
    labels.check(found[0] - set(ignore), known.file)
    labels.check(found[1] - {*ignore, *classes.codes}, guessed.file)
    # A prediction may use any of a class's merged codes, but cannot be "any of these".
    own, merged = classes.numbers(guessed.codes), labels(guessed.codes)
    predicted = np.where((own == IGNORED) & (merged < len(classes)), merged, own)
    truth, codes = settled(labels(known.codes), predicted, len(classes), groups), np.array(classes.codes)
    return codes[truth], np.where(predicted == IGNORED, guessed.codes, codes[predicted]), kept & (truth != IGNORED)


def _meaning(truth: Path, options: ScoreOptions) -> tuple[Description, Classes | None]:
    """Of the truth's codes. Without classes, they are those found."""
    if (benchmark := BENCHMARKS.get(str(options.classes))) and not Path(str(options.classes)).is_file():
        names, ignore = msgspec.structs.astuple(benchmark.legend)
        return Description(names, (*ignore, *set(benchmark.other_codes) - set(names))), benchmark.classes
    legend = (description := _description(truth, options)).legend
    return description, classes_of([legend]) if legend.names else None


def _description(truth: Path, options: ScoreOptions) -> Description:
    if options.classes and not options.classes.is_file():
        raise UserError(
            f"There is no file {options.classes}. --classes takes a dataset.json, or one of {', '.join(BENCHMARKS)}."
        )
    if options.classes:
        return read_description(options.classes)
    folder = truth.absolute() if truth.is_dir() else truth.absolute().parent
    is_split = folder.name.lower() in ("train", "val", "validation", "test") and not (folder / "dataset.json").exists()
    if truth.is_dir() and (below := next(truth.glob("*/**/dataset.json"), None)):
        raise UserError(f"{below} describes only a part of the truth. Score each part by itself, or pass --classes.")
    return read_description((folder.parent if is_split else folder) / "dataset.json")


def _pair_files(truth: Path, prediction: Path) -> dict[Path, Path]:
    if truth.is_file() and prediction.is_file():
        return {truth: prediction}
    truths, predictions = _by_name(truth), _by_name(prediction)
    # One file may be scored against a folder that holds its partner among others.
    for own, other, folder, whole in (
        (truths, predictions, prediction, prediction.is_dir()),
        (predictions, truths, truth, truth.is_dir()),
    ):
        if whole and (alone := [str(file) for name, file in own.items() if name not in other]):
            more = f" and {len(alone) - 3} more" * (len(alone) > 3)
            raise UserError(
                f"{folder} has no file of the same name as {', '.join(alone[:3])}{more}. Files are paired by name."
            )
    if not (shared := [name for name in truths if name in predictions]):
        raise UserError(f"No file in {truth} has the name of one in {prediction}. Files are paired by name.")
    return {truths[name]: predictions[name] for name in shared}


def _by_name(path: Path) -> dict[str, Path]:
    """By the path below the folder, with no extension."""
    if not path.exists():
        raise UserError(f"There is no file or folder {path}.")
    found = list(files_under(path, io.EXTENSIONS + LABEL_EXTENSIONS)) if path.is_dir() else [path]
    files, attached = dict[str, Path](), {each for file in found for each in companions(file)}
    for file in (each for each in found if each not in attached):
        place = file.relative_to(path) if path.is_dir() else Path(file.name)
        if file.suffix.lower() in (".bin", ".label") and place.parent.name in _SEQUENCE_FOLDERS:
            place = place.parent.parent / place.name
        name = place.with_suffix("").as_posix().casefold()
        if (first := files.setdefault(name, file)) != file:
            raise UserError(f"{first} and {file} have the same name, so they cannot be paired. Move one of them.")
    return files


def _read_truth(file: Path, field: str | None, columns: str | None) -> _Side:
    if not isinstance(content := read_labels_or_cloud(file, columns), io.Cloud):
        return _Side(file, content)
    own = content.label_field(field)
    return _side(file, content, [own, *(() if field else content.label_rivals(own))], "--truth-field")


def _read_prediction(file: Path, field: str | None, columns: str | None, known: _Side) -> _Side:
    """Other tools often keep the truth beside their prediction, and it must not be taken for that."""
    if not isinstance(content := read_labels_or_cloud(file, columns), io.Cloud):
        return _Side(file, content)
    if (
        own := content.require(field)
        if field
        else content.labelling.field
        if content.labelling
        else content.find("prediction")
    ):
        return _side(file, content, [own], "")
    numbers = [name for name in content.fields if name not in "xyz" and _could_be_labels(content.fields[name])]
    if not (choices := [name for name in numbers if _PREDICTED.fullmatch(name)]):
        own = content.find(known.field) if known.field else None
        own = own or content.label_field()
        choices = [own, *content.label_rivals(own)]
        if np.array_equal(content.labels(own), known.codes):
            theirs = known.cloud.fields if known.cloud else ()
            choices += [name for name in numbers if name not in (*choices, *theirs) and np.ptp(content.fields[name])]
    return _side(file, content, choices, "--prediction-field")


def _could_be_labels(values: np.ndarray) -> bool:
    sample = values[:: len(values) // 10_000 + 1]
    return (
        values.ndim == 1 and values.dtype.kind in "iuf" and len(values) > 0 and bool((sample == np.round(sample)).all())
    )


def _side(file: Path, cloud: io.Cloud, choices: list[str], flag: str) -> _Side:
    if len(choices) > 1:
        raise UserError(f"The labels to score in {file} could be `{'` or `'.join(choices)}`. Name one with {flag}.")
    return _Side(file, cloud.labels(choices[0]), cloud if all(map(cloud.find, "xyz")) else None, choices[0])


def _check_same_points(known: _Side, guessed: _Side, files: str, any_positions: bool) -> None:
    if len(known.codes) != len(guessed.codes):
        raise UserError(
            f"{files} have {len(known.codes):,} and {len(guessed.codes):,} points. Each point needs one prediction."
        )
    if any_positions or known.cloud is None or guessed.cloud is None:
        return
    step = len(known.codes) // 10_000 + 1
    here, shift = known.cloud.xyz[::step], (guessed.cloud.xyz - known.cloud.xyz)[::step]
    finite = np.isfinite(shift).all(axis=1)
    if finite.sum() > 1:
        apart = np.abs(shift[finite] - np.median(shift[finite], axis=0)).max(axis=1)
        # Generous, as tools round and shift coordinates, but far below what another point order gives.
        if np.quantile(apart, 0.9) > 0.02 * np.ptp(here[finite], axis=0).max() + 1e-3:
            raise UserError(
                f"{files} do not hold the same points in the same order. Write predictions in the truth's order, or "
                "pass --any-positions if they were only turned or scaled."
            )
