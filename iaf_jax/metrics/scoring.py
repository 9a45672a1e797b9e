"""Scoring any tool's predictions, from files, with no run folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Int32
from tqdm import tqdm

from iaf_jax import io
from iaf_jax.data.classes import IGNORED, Classes, Legend, classes_of, label_maps, settled
from iaf_jax.data.datasets.description import Description, read_description
from iaf_jax.data.datasets.folder import never_classified
from iaf_jax.errors import UserError
from iaf_jax.io.frame import to_metres
from iaf_jax.io.labels import LABEL_EXTENSIONS, read_labels_or_cloud
from iaf_jax.io.outputs import pair_outputs
from iaf_jax.metrics.scoreboard import Scoreboard
from iaf_jax.settings.schema import Ipbm

_MOST_CODES = 1000


@dataclass(frozen=True)
class ScoreOptions:
    truth_field: str | None = None
    prediction_field: str | None = None
    classes: Path | None = None  # A dataset.json. By default the one in the truth's folder, or in its parent.
    ignore: Sequence[int] = ()
    columns: str | None = None
    unit: str | None = None
    any_positions: bool = False  # The prediction's points may have been moved.
    errors: str | None = None  # Where to write the points with their error kinds.
    ipbm: Ipbm = Ipbm()  # noqa: RUF009


class _Side(NamedTuple):
    file: Path
    codes: Int32[np.ndarray, " n"]
    cloud: io.Cloud | None


def score_files(truth: Path, prediction: Path, options: ScoreOptions = ScoreOptions()) -> dict[str, Any]:
    pairs = _pair_files(truth, prediction)
    description, board = _description(truth, options), Scoreboard(options.ipbm)
    legend, ignore = description.legend, (*description.legend.ignore, *options.ignore)
    classes = classes_of([legend]) if legend.names else None
    columns, truth_field = options.columns or description.columns, options.truth_field or description.label_field
    outputs = {}
    if options.errors:
        outputs = {
            source: target for target, source in pair_outputs(list(pairs), options.errors, list(pairs.values())).items()
        }
    for truth_file, prediction_file in tqdm(pairs.items(), "Scoring", unit="scan", leave=False, delay=2, disable=None):
        known = _read_side(truth_file, truth_field, columns)
        guessed = _read_side(prediction_file, options.prediction_field, columns, description.label_field, "prediction")
        _check_same_points(known, guessed, f"{truth_file} and {prediction_file}", options.any_positions)
        true_codes, predicted, scored = _as_classes(known, guessed, legend, ignore)
        if known.cloud is not None and not classes:
            scored &= ~np.isin(known.codes, never_classified(known.cloud, truth_field))
        cloud = guessed.cloud if known.cloud is None else known.cloud
        xyz = rgb = None
        if cloud is not None:
            xyz, rgb = (
                to_metres(cloud, options.unit or description.unit) if options.ipbm.enabled else cloud.xyz,
                cloud.rgb,
            )
            scored &= np.isfinite(xyz).all(axis=1)
        kinds = board.add(truth_file.name, true_codes, predicted, scored, xyz, rgb)
        if outputs:
            if cloud is None or kinds is None:
                raise UserError(f"Error kinds need IPBM and positions, so {truth_file} must be a point file.")
            io.write(outputs[truth_file], cloud.with_fields({"prediction": guessed.codes, "error_kind": kinds}))
    codes = tuple(code for code in board.codes if code >= 0 and code not in ignore)
    return board.summarise(classes or Classes(codes, tuple(map(str, codes))))


def _as_classes(
    known: _Side, guessed: _Side, legend: Legend, ignore: tuple[int, ...]
) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " n"], Bool[np.ndarray, " n"]]:
    """The truth and the prediction in the classes' own codes, and which points are scored."""
    found, kept = [set(np.unique(side.codes).tolist()) for side in (known, guessed)], ~np.isin(known.codes, ignore)
    if not legend.names:
        for file, count in zip((known.file, guessed.file), map(len, found), strict=True):
            if count > _MOST_CODES:
                raise UserError(f"{file} has {count:,} labels, over the limit of {_MOST_CODES:,}. Name another field.")
        return known.codes, guessed.codes, kept & (known.codes >= 0)
    classes = classes_of([legend])
    (labels,), groups = label_maps([legend], classes)
    labels.check(found[0] - set(ignore), known.file)
    labels.check(found[1] - {*ignore, *classes.codes}, guessed.file)
    # A prediction may use any of a class's merged codes, but cannot be "any of these".
    own, merged = classes.numbers(guessed.codes), labels(guessed.codes)
    predicted = np.where((own == IGNORED) & (merged < len(classes)), merged, own)
    truth, codes = settled(labels(known.codes), predicted, len(classes), groups), np.array(classes.codes)
    return codes[truth], np.where(predicted == IGNORED, guessed.codes, codes[predicted]), kept & (truth != IGNORED)


def _description(truth: Path, options: ScoreOptions) -> Description:
    if options.classes and not options.classes.is_file():
        raise UserError(f"There is no file {options.classes}. --classes takes a dataset.json.")
    folder = truth.absolute() if truth.is_dir() else truth.absolute().parent
    is_split = folder.name.lower() in ("train", "val", "validation", "test") and not (folder / "dataset.json").exists()
    return read_description(options.classes or (folder.parent if is_split else folder) / "dataset.json")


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
    if not path.exists():
        raise UserError(f"There is no file or folder {path}.")
    files: dict[str, Path] = {}
    for file in io.scans_in(path, LABEL_EXTENSIONS) if path.is_dir() else [path]:
        first = files.setdefault(file.stem.casefold(), file)
        if first != file and (first.suffix, file.suffix) != (".bin", ".label"):
            raise UserError(f"{first} and {file} have the same name, so they cannot be paired. Move one of them.")
    return files


def _read_side(file: Path, field: str | None, columns: str | None, *preferred: str | None) -> _Side:
    content = read_labels_or_cloud(file, columns)
    if not isinstance(content, io.Cloud):
        return _Side(file, content, None)
    return _Side(file, content.labels(field or content.find(*filter(None, reversed(preferred)))), content)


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
