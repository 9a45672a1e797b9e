"""`complete` on labelled scans that are reduced to five dabs of each class. Only points outside the dabs are scored."""

import argparse
import logging
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage

import iaf_jax
from benchmarks.peers.forest import forest_labels
from iaf_jax.completion.scan import Completion, Task, complete_scan
from iaf_jax.completion.spreading import Method
from iaf_jax.data.scans import to_raw_scene, with_rgb8
from iaf_jax.data.scene import RawScene

_DABS = 5
_FEWEST = 0.005  # A class with a smaller share of a scan is neither painted nor scored.
_WATER, _ROOF = 9, 64


class Painter(NamedTuple):
    scan: RawScene
    truth: np.ndarray  # 0 where it is not scored.
    radius: float
    is_survey: bool

    def painted(self, centers: np.ndarray, codes: np.ndarray | None = None) -> np.ndarray:
        """A dab covers only the class of its centre, even if it is given another code."""
        labels, xyz = np.zeros_like(self.truth), self.scan.xyz
        for center, code in zip(centers, self.truth[centers] if codes is None else codes, strict=True):
            rows = np.flatnonzero(self.truth == self.truth[center])
            labels[rows[np.linalg.norm(xyz[rows] - xyz[center], axis=1) < self.radius]] = code
        return labels

    def first_dabs(self, rng: np.random.Generator) -> np.ndarray:
        codes = np.unique(self.truth[self.truth > 0])
        return np.concatenate([rng.choice(np.flatnonzero(self.truth == code), _DABS) for code in codes])

    def completed(self, labels: np.ndarray, **options: object) -> Completion:
        return complete_scan(self.scan._replace(codes=labels), Task(**options))

    def iou(self, labels: np.ndarray, predicted: np.ndarray, code: int | None = None) -> float:
        """Of one class, or the mean of all."""
        scored = (self.truth > 0) & (labels == 0)
        pairs = [(self.truth[scored] == c, predicted[scored] == c) for c in np.unique(code or self.truth[scored])]
        return 100 * np.mean([(actual & found).sum() / (actual | found).sum() for actual, found in pairs])

    def forest(self, labels: np.ndarray) -> np.ndarray:
        return forest_labels(self.scan, labels, 0.4 if self.is_survey else 0.04 * self.radius / 0.15)


Rows = Iterator[tuple[str, float]]


def scores(painter: Painter, rng: np.random.Generator) -> Rows:
    labels = painter.painted(painter.first_dabs(rng))
    yield "random forest", painter.iou(labels, painter.forest(labels))
    yield "complete", painter.iou(labels, painter.completed(labels).labels)
    if painter.is_survey:
        alone = iaf_jax.load("aerial").predict(painter.scan.xyz, **painter.scan.channels).labels
        yield "the aerial model alone", painter.iou(labels, np.where(np.isin(alone, (3, 4)), 5, alone))


def ingredients(painter: Painter, rng: np.random.Generator) -> Rows:
    labels = painter.painted(painter.first_dabs(rng))
    for name in (field.name for field in fields(Method) if field.name != "model" or painter.is_survey):
        yield f"without {name}", painter.iou(labels, painter.completed(labels, method=Method(**{name: False})).labels)


def mistakes(painter: Painter, rng: np.random.Generator) -> Rows:
    centers = painter.first_dabs(rng)
    codes = painter.truth[centers]
    # Rounded at random, so that it is one in ten on average.
    for dab in rng.permutation(len(codes))[: int(len(codes) / 10 + rng.random())]:
        codes[dab] = rng.choice(np.setdiff1d(painter.truth[centers], codes[dab]))
    labels = painter.painted(centers, codes)
    for name, method in {"one dab in ten wrong": Method(), "the same, without doubts": Method(doubts=False)}.items():
        yield name, painter.iou(labels, painter.completed(labels, method=method).labels)


def review(painter: Painter, rng: np.random.Generator) -> Rows:
    centers = painter.first_dabs(rng)
    first = painter.completed(labels := painter.painted(centers))
    unpainted = np.flatnonzero((painter.truth > 0) & (labels == 0))
    for name, more in [("suggested", first.suggested), *(("random", rng.choice(unpainted, 10)) for _ in range(3))]:
        again = painter.painted(np.r_[centers, more])
        after, before = painter.iou(again, painter.completed(again).labels), painter.iou(labels, first.labels)
        yield f"gain from ten {name} dabs", after - before


def network(painter: Painter, rng: np.random.Generator) -> Rows:
    labels = painter.painted(painter.first_dabs(rng))
    with tempfile.TemporaryDirectory() as run:
        yield "complete", painter.iou(labels, painter.completed(labels, workdir=run).labels)
        alone = iaf_jax.load(run).predict(painter.scan.xyz, **painter.scan.channels, check_scale=False)
    yield "its run alone", painter.iou(labels, alone.labels)


def water(painter: Painter, rng: np.random.Generator) -> Rows:
    return _new_class(painter, rng, painter.scan.codes == _WATER, _WATER)


def roof(painter: Painter, rng: np.random.Generator) -> Rows:
    """One building, of at most half of all, is a class of its own."""
    cells, built = (painter.scan.xyz[:, :2] - painter.scan.xyz[:, :2].min(axis=0)).astype(int), painter.truth == 6
    plan = np.zeros(cells.max(axis=0) + 1, bool)
    plan[tuple(cells[built].T)] = True
    houses = ndimage.label(plan, np.ones((3, 3)))[0][tuple(cells.T)] * built
    sizes = np.bincount(houses)
    choices = np.flatnonzero((sizes >= _FEWEST * len(houses)) & (sizes <= built.sum() / 2))
    return _new_class(painter, rng, houses == rng.choice(choices), _ROOF) if len(choices) else iter(())


def _new_class(painter: Painter, rng: np.random.Generator, members: np.ndarray, code: int) -> Rows:
    painter = painter._replace(truth=np.where(members, code, painter.truth))
    labels = painter.painted(painter.first_dabs(rng))
    yield "its IoU, by the random forest", painter.iou(labels, painter.forest(labels), code)
    yield "its IoU, by complete", painter.iou(labels, painter.completed(labels).labels, code)


CASES: dict[str, Callable[[Painter, np.random.Generator], Rows]] = {
    case.__name__: case for case in (scores, ingredients, mistakes, review, network, water, roof)
}


def open_scan(path: Path, radius: float | None, unscored: list[int]) -> Painter:
    """A LAS or LAZ survey is reduced to ground, vegetation and buildings."""
    cloud, is_survey = iaf_jax.read(path), path.suffix.lower() in (".las", ".laz")
    scan = with_rgb8(to_raw_scene(cloud))._replace(codes=(codes := cloud.labels()))
    if is_survey:
        truth = np.select([codes == 2, np.isin(codes, (4, 5)), codes == 6], [2, 5, 6])
    else:
        truth = np.where(np.isin(codes, unscored), 0, codes + 1)
    truth = np.where(np.bincount(truth)[truth] >= _FEWEST * len(truth), truth, 0)
    return Painter(scan, truth, radius or (1.5 if is_survey else 0.15), is_survey)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["scores"])
    parser.add_argument("--radius", type=float, help="of a dab (default: 0.15 m, and 1.5 m in LAS and LAZ files)")
    parser.add_argument("--unscored", type=int, nargs="+", default=[], metavar="CODE")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--scans", type=Path, nargs="+", required=True)
    flags = parser.parse_args()
    logging.getLogger("iaf_jax").setLevel(logging.ERROR)
    painters = [open_scan(path, flags.radius, flags.unscored) for path in flags.scans]
    for case in flags.cases:
        found = defaultdict(lambda: defaultdict(list))
        for place, painter in enumerate(painters):
            for seed in range(flags.seeds):
                for name, value in CASES[case](painter, np.random.default_rng(seed)):
                    found[name][place].append(value)
        for name, by_scan in found.items():
            means = [np.mean(values) for values in by_scan.values()]
            print(f"{case}: {name}: {np.mean(means):.1f} ({', '.join(f'{x:.1f}' for x in means)})", flush=True)


if __name__ == "__main__":
    main()
