"""Completing the labels of one scan that is in memory."""

import logging
import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Int64, Num, UInt8

from iaf_jax.completion.models import load_sparingly, predicted
from iaf_jax.completion.nodes import NO_NODE
from iaf_jax.completion.prior import Advice, Prior
from iaf_jax.completion.review import numbered_patches, patch_centers
from iaf_jax.completion.site import Site
from iaf_jax.completion.spreading import Method, spread
from iaf_jax.data.classes import IGNORED, Classes
from iaf_jax.data.scans import checked_arrays
from iaf_jax.data.scene import RawScene
from iaf_jax.errors import UserError
from iaf_jax.inference.prediction import Prediction
from iaf_jax.io.cloud import as_codes

log = logging.getLogger(__name__)

_POINTS_AT_ONCE = 250_000


class Completion(Prediction):
    """It unpacks as `labels, confidence`. Painted points have their own labels, with a confidence of 1."""

    classes: Classes
    painted: Bool[np.ndarray, " n"]
    review: UInt8[np.ndarray, " n"]  # 1 in the patch most worth painting next, 2 in the next, and 0 outside them.
    suggested: Int64[np.ndarray, " patches"]  # The point in the middle of each of those patches.
    doubted: Int64[np.ndarray, " dabs"]  # A point of each dab that the others contradict.


@dataclass(frozen=True)
class Task:
    name: str = "The cloud"
    unlabelled: Collection[int] = (0,)  # Besides the negative codes.
    flagged: Collection[int] = ()  # Codes that stay as they are, and are no class unless they are painted in dabs.
    minutes: float = 1.0
    model: str | Path | None = None
    workdir: str | Path | None = None
    unit: str | None = None  # These two are only recorded in the run.
    up_axis: str | None = None
    method: Method = Method()  # noqa: RUF009


def complete(
    xyz: Num[np.ndarray, "n 3"],
    labels: Num[np.ndarray, " n"],
    rgb: Num[np.ndarray, "n 3"] | None = None,
    *,
    unlabelled: Collection[int] = (0,),
    minutes: float = 1.0,
    model: str | Path | None = None,
    workdir: str | Path | None = None,
    **channels: Num[np.ndarray, "n *width"] | None,
) -> Completion:
    """Learns from the labelled points, and labels the rest. The arrays are as for `Segmenter.predict`."""
    scan = checked_arrays(xyz, {"rgb": rgb, **channels}, ())
    if np.shape(labels) != (len(scan.xyz),):
        raise UserError(f"`labels` must have the shape [{len(scan.xyz)}], not {list(np.shape(labels))}.")
    scan = scan._replace(codes=as_codes(np.asarray(labels), "`labels`"))
    return complete_scan(scan, Task(unlabelled=unlabelled, minutes=minutes, model=model, workdir=workdir))


def complete_scan(scan: RawScene, task: Task, started: float | None = None) -> Completion:
    """The time budget runs from `started`, on `time.monotonic`."""
    started = started or time.monotonic()
    if not 0 < task.minutes < np.inf:
        raise UserError(f"--minutes must be more than 0, not {task.minutes:g}.")
    site = Site.of(scan, task.unlabelled, task.flagged, task.name)
    with _reserved(task.workdir):
        model = str(task.model or "aerial" * (site.is_aerial and task.method.model))
        result, advice = _near_the_dabs(site, _prior(site.scan, model, task.name) if model else None, task.method)
        far = site.wanted & (site.nodes.owners == NO_NODE)
        if not (far.any() or task.workdir):
            return result
        from iaf_jax.completion.student import Lesson, train_student

        started = max(started, time.monotonic() - 20 * task.minutes)  # However long the rest took, two thirds are left.
        lesson = Lesson(task.workdir, task.minutes, started, model, task.unit, task.up_axis)
        student = train_student(site, result, lesson)
    if far.any():
        log.info("The network labels the %s points that lie far from any dab.", f"{far.sum():,}")
        guess = predicted(student, site.scan, task.name)
        _write(result, far, lambda rows: _guessed_odds(guess, rows, site.classes, advice))
    return result


def _reserved(workdir: str | Path | None) -> AbstractContextManager:
    if not workdir:
        return nullcontext()
    from iaf_jax.completion.student import reserved

    return reserved(workdir)


def _near_the_dabs(site: Site, prior: Prior | None, method: Method) -> tuple[Completion, Advice | None]:
    assert site.scan.codes is not None
    nodes, graph, painted = site.nodes, site.graph(), site.painted_nodes()
    found = spread(graph, nodes, painted, len(site.classes), prior, method)
    centers = patch_centers(graph.xyz, found.uncertainty, site.wanted[nodes.rows] & (painted < 0), found.segmentations)
    result = Completion(np.maximum(site.scan.codes, IGNORED), site.painted.astype(np.float32))
    result.classes, result.painted = site.classes, site.painted
    result.review = np.append(numbered_patches(graph.xyz, centers), np.uint8(0))[nodes.owners] * site.wanted
    result.suggested, result.doubted = nodes.rows[centers], nodes.rows[found.doubted]
    _write(result, site.wanted & (nodes.owners != NO_NODE), lambda rows: found.of_points(rows, nodes))
    return result, found.advice


def _write(result: Completion, points: Bool[np.ndarray, " n"], odds_of: Callable[[np.ndarray], np.ndarray]) -> None:
    for start in range(0, len(points), _POINTS_AT_ONCE):
        odds = odds_of(rows := start + np.flatnonzero(points[start : start + _POINTS_AT_ONCE]))
        result.labels[rows] = np.take(result.classes.codes, odds.argmax(axis=1))
        result.confidence[rows] = odds.max(axis=1)


def _prior(scan: RawScene, model: str, name: str) -> Prior:
    log.info("Starting from the model %s.", model)
    segmenter = load_sparingly(model)
    return Prior.of(predicted(segmenter, scan, name), segmenter.classes)


def _guessed_odds(guess: Prediction, rows: np.ndarray, classes: Classes, advice: Advice | None) -> np.ndarray:
    """The other classes share the rest evenly, as keeping every class's odds would take too much memory."""
    chances = guess.confidence[rows, None]
    odds = np.where(guess.labels[rows, None] == classes.codes, chances, (1 - chances) / (len(classes) - 1))
    return advice.weighed(odds, rows) if advice else odds
