"""Completing the labels of one scan that is in memory."""

import logging
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Float, Int64, Num, UInt8

from iaf_jax.completion.graph import Graph
from iaf_jax.completion.nodes import NO_NODE, Nodes, outwards
from iaf_jax.completion.painting import are_dabs, is_labelled, painted_classes
from iaf_jax.completion.prior import Advice, Prior
from iaf_jax.completion.review import numbered_patches, patch_centers
from iaf_jax.completion.spreading import Method, spread
from iaf_jax.data.classes import IGNORED, Classes
from iaf_jax.data.scale import choose_scale, measure
from iaf_jax.data.scans import checked_arrays, informative_channels, with_rgb8
from iaf_jax.data.scene import RawScene, Scene
from iaf_jax.data.surfaces import kind_of
from iaf_jax.errors import UserError
from iaf_jax.inference.prediction import Prediction, Request
from iaf_jax.io import CHUNK_POINTS
from iaf_jax.io.channels import CHANNELS
from iaf_jax.io.cloud import as_codes
from iaf_jax.settings.schema import Cropping

if TYPE_CHECKING:
    from iaf_jax.inference.segmenter import Segmenter

log = logging.getLogger(__name__)

_RECIPE = Cropping(voxel=0.05, spacings=1.5)  # It makes the scale 1 in a room, as for the default network.
_SPARSEST_SURVEY = 5.0  # Metres between points.
_NARROWEST_SURVEY = 20.0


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
    scan = with_rgb8(scan._replace(xyz=np.asarray(scan.xyz, np.float64)))
    codes = scan.codes
    assert codes is not None
    placed = np.isfinite(scan.xyz).all(axis=1)
    blank = ~is_labelled(codes, task.unlabelled)
    painted_classes(codes[placed & ~blank], task.unlabelled, task.name)
    order = outwards(scan.xyz, np.where(placed & ~blank, codes, IGNORED))
    scale, is_outdoors = _site(scan.xyz[np.sort(order[:CHUNK_POINTS])])
    for code in set(task.flagged) - set(task.unlabelled):
        if not are_dabs(scan.xyz[own := placed & (codes == code)], scale, len(codes)):
            placed[own] = False
    classes, order = painted_classes(codes[placed & ~blank], task.unlabelled, task.name), order[placed[order]]
    if not placed.all():
        scan = scan._replace(xyz=np.where(placed[:, None], scan.xyz, np.nan))
    result = Completion(np.maximum(codes, IGNORED), (placed & ~blank).astype(np.float32))
    result.classes, result.painted = classes, placed & ~blank
    with ExitStack() as stack:
        if task.workdir:
            from iaf_jax.completion.student import reserved  # It imports JAX, which a room does without.

            stack.enter_context(reserved(task.workdir))
        nodes = Nodes.of(scan.xyz, order, scale)
        del order
        model = str(task.model or "aerial" * (is_outdoors and task.method.model))
        _fill(result, scan, nodes, placed & blank, task, model, scale, started)
    return result


def _site(xyz: Float[np.ndarray, "n 3"]) -> tuple[float, bool]:
    """The scale, and whether the aerial model has something to say."""
    scene = Scene.of(RawScene(xyz, {}))
    size = measure(scene)
    is_wide = size.spacing < _SPARSEST_SURVEY and size.extent > _NARROWEST_SURVEY
    return choose_scale([size], _RECIPE), is_wide and kind_of(scene) != "indoor"


def _fill(
    result: Completion,
    scan: RawScene,
    nodes: Nodes,
    wanted: Bool[np.ndarray, " n"],
    task: Task,
    model: str,
    scale: float,
    started: float,
) -> None:
    classes, prior = result.classes, _prior(scan, model, task.name) if model else None
    readable = {name: scan.channels[name] for name in informative_channels(scan) if name in CHANNELS}
    graph = Graph.of(nodes.averaged(RawScene(scan.xyz, readable)), scale)
    votes = nodes.votes(np.where(result.painted, classes.numbers(result.labels), IGNORED), len(classes))
    # In a node with two classes the rarer one wins, so that none is lost.
    painted = np.where(votes.any(axis=1), (votes / votes.sum(axis=0).clip(1)).argmax(axis=1), IGNORED)
    found = spread(graph, nodes, painted, len(classes), prior, task.method)

    def write(points: Bool[np.ndarray, " n"], odds_of: Callable[[np.ndarray], np.ndarray]) -> None:
        for start in range(0, len(points), step := CHUNK_POINTS // 4):
            odds = odds_of(rows := start + np.flatnonzero(points[start : start + step]))
            result.labels[rows], result.confidence[rows] = np.take(classes.codes, odds.argmax(axis=1)), odds.max(axis=1)

    write(wanted & (nodes.owners != NO_NODE), lambda rows: found.of_points(rows, nodes))
    centers = patch_centers(graph.xyz, found.uncertainty, wanted[nodes.rows] & (painted < 0), found.segmentations)
    result.review = np.append(numbered_patches(graph.xyz, centers), np.uint8(0))[nodes.owners] * wanted
    result.suggested, result.doubted = nodes.rows[centers], nodes.rows[found.doubted]
    far = wanted & (nodes.owners == NO_NODE)
    if not (far.any() or task.workdir):
        return
    from iaf_jax.completion.student import Lesson, sure_labels, train_student

    numbers = sure_labels(found.of_points(nodes.rows, nodes))
    taught = scan._replace(codes=None).select(nodes.rows)._replace(codes=np.append(classes.codes, IGNORED)[numbers])
    del graph
    started = max(started, time.monotonic() - 20 * task.minutes)  # However long the rest took, two thirds are left.
    lesson = Lesson(task.workdir, task.minutes, started, model, scale, task.unit, task.up_axis)
    student = train_student(taught, classes, lesson)
    if far.any():
        log.info("The network labels the %s points that lie far from any dab.", f"{far.sum():,}")
        guess = _predicted(student, scan, task.name)
        write(far, lambda rows: _guessed_odds(guess, rows, classes, found.advice))


def _prior(scan: RawScene, model: str, name: str) -> Prior:
    from iaf_jax.inference.segmenter import Segmenter

    log.info("Starting from the model %s.", model)
    segmenter = Segmenter.load(model)
    return Prior.of(_predicted(segmenter, scan, name), segmenter.classes)


def _predicted(segmenter: "Segmenter", scan: RawScene, name: str) -> Prediction:
    return segmenter.predict_chunks([scan], name, Request(), None)


def _guessed_odds(guess: Prediction, rows: np.ndarray, classes: Classes, advice: Advice | None) -> np.ndarray:
    """The other classes share the rest evenly, as keeping every class's odds would take too much memory."""
    chances = guess.confidence[rows, None]
    odds = np.where(guess.labels[rows, None] == classes.codes, chances, (1 - chances) / (len(classes) - 1))
    return advice.weighed(odds, rows) if advice else odds
