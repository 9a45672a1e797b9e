"""Completing the labels of one scan that is in memory."""

import logging
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Int64, Num, UInt8

from iaf_jax.completion.far import guessed_odds, tiled_odds
from iaf_jax.completion.models import load_sparingly, predicted
from iaf_jax.completion.nodes import NO_NODE
from iaf_jax.completion.prior import Prior
from iaf_jax.completion.review import numbered_patches, patch_centers
from iaf_jax.completion.site import Site
from iaf_jax.completion.spreading import Method, Spread, spread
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
        result, found = _near_the_dabs(site, _prior(site.scan, model, task.name) if model else None, task.method)
        learner, advice, far = found.learner, found.advice, site.wanted & (site.nodes.owners == NO_NODE)
        del found
        # Tuning a model is faster than the forest. A network from scratch would learn too little in the time.
        by_network = bool(advice and far.any())
        if by_network or task.workdir:
            from iaf_jax.completion.student import Lesson, train_student

            # However long the rest took, the network has two thirds of the time, or all if the labels depend on it.
            started = max(started, time.monotonic() - 20 * task.minutes * (not by_network))
            student = train_student(
                site, result, Lesson(task.workdir, task.minutes, started, model, task.unit, task.up_axis)
            )
    if far.any():
        log.info("Labelling the %s points that lie far from any dab.", f"{far.sum():,}")
        if advice:
            guess = predicted(student, site.scan, task.name)
            _write(result, ((rows, guessed_odds(guess, rows, site.classes, advice)) for rows in _in_parts(far)))
        else:
            _write(result, tiled_odds(site, far, learner))
    return result


def _reserved(workdir: str | Path | None) -> AbstractContextManager:
    if not workdir:
        return nullcontext()
    from iaf_jax.completion.student import reserved

    return reserved(workdir)


def _near_the_dabs(site: Site, prior: Prior | None, method: Method) -> tuple[Completion, Spread]:
    assert site.scan.codes is not None
    nodes, graph, painted = site.nodes, site.graph(), site.painted_nodes()
    found = spread(graph, nodes, painted, len(site.classes), prior, method)
    centers = patch_centers(graph.xyz, found.uncertainty, site.wanted[nodes.rows] & (painted < 0), found.segmentations)
    result = Completion(np.maximum(site.scan.codes, IGNORED), site.painted.astype(np.float32))
    result.classes, result.painted = site.classes, site.painted
    result.review = np.append(numbered_patches(graph.xyz, centers), np.uint8(0))[nodes.owners] * site.wanted
    result.suggested, result.doubted = nodes.rows[centers], nodes.rows[found.doubted]
    _write(
        result, ((rows, found.of_points(rows, nodes)) for rows in _in_parts(site.wanted & (nodes.owners != NO_NODE)))
    )
    return result, found


def _in_parts(points: Bool[np.ndarray, " n"]) -> Iterator[Int64[np.ndarray, " m"]]:
    for start in range(0, len(points), _POINTS_AT_ONCE):
        yield start + np.flatnonzero(points[start : start + _POINTS_AT_ONCE])


def _write(result: Completion, parts: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
    for rows, odds in parts:
        result.labels[rows] = np.take(result.classes.codes, odds.argmax(axis=1))
        result.confidence[rows] = odds.max(axis=1)


def _prior(scan: RawScene, model: str, name: str) -> Prior:
    log.info("Starting from the model %s.", model)
    segmenter = load_sparingly(model)
    return Prior.of(predicted(segmenter, scan, name), segmenter.classes)
