"""Running a network over one scene and keeping everything that a picture can show."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from iaf_jax.data.cache import StoredScene
from iaf_jax.data.classes import Groups, settled
from iaf_jax.data.dataset import Dataset
from iaf_jax.data.scene import Scene
from iaf_jax.host import kdtree
from iaf_jax.inference.segmenter import Segmenter, Watcher
from iaf_jax.inference.voting import Poll
from iaf_jax.inputs.crops import Crop
from iaf_jax.metrics.ipbm import ipbm_in_detail
from iaf_jax.report.embedding import FeatureSampler, Sample
from iaf_jax.report.views import View, boundary_views, class_view, cutaway, error_view, mined_view, region_view

_SHOWN_POINTS = 70_000


class Inspection(NamedTuple):
    """A scene thinned for display. Its predictions and error kinds were found at full resolution."""

    name: str
    xyz: Float[np.ndarray, "n 3"]
    views: list[View]
    boundaries: tuple[Float[np.ndarray, "scored 3"], list[View]] | None  # IPBM's subsets, on points of their own.


class _Watcher:
    """For each point, keeps what was seen by the crop that had it nearest its middle."""

    def __init__(self, focus: Float[np.ndarray, " 3"], xyz: Float[np.ndarray, "n 3"]) -> None:
        self._focus, self._xyz, self._regions_so_far, self._focus_gap = focus, xyz, 0, np.inf
        self.outwards = np.full(len(xyz), np.inf)
        self.seen: dict[str, np.ndarray] = {}
        self.attention: np.ndarray | None = None

    def __call__(self, crop: Crop, views: dict[str, np.ndarray], _: np.ndarray) -> None:
        better = crop.distance[crop.slots] < self.outwards[crop.members]
        rows, slots = crop.members[better], crop.slots[better]
        self.outwards[rows] = crop.distance[slots]
        for name in {"mined", "regions"} & set(views):
            offset = self._regions_so_far if name == "regions" else 0
            self.seen.setdefault(name, np.zeros(len(self._xyz), int))[rows] = views[name][slots] + offset
        if "regions" in views:
            self._regions_so_far += views["regions"][: len(crop.rows)].max() + 1
        if "attention" in views:
            self._keep_attention(crop, views)

    def _keep_attention(self, crop: Crop, views: dict[str, np.ndarray]) -> None:
        gaps = np.linalg.norm(self._xyz[crop.rows] - self._focus, axis=1)
        if (gap := gaps.min() + crop.distance[gaps.argmin()]) < self._focus_gap:
            regions, query = views["regions"][crop.slots], views["regions"][gaps.argmin()]
            weights = views["attention"][query][regions]
            self._focus_gap, self.attention = gap, np.full(len(self._xyz), -1.0)
            self.attention[crop.members] = np.where(regions == query, 2, weights / weights.max())


def inspect_scenes(
    segmenter: Segmenter, shown: Sequence[StoredScene], dataset: Dataset
) -> tuple[list[Inspection], Sample | None]:
    """Also samples each class's features: in these scenes, and in others for a class that they have too little of."""
    sampler = FeatureSampler(len(segmenter.classes))
    inspections = [_inspect(segmenter, stored, dataset.groups, sampler) for stored in shown]
    others = [stored for stored in dataset.validation if stored not in shown]
    while stored := sampler.richest_in_a_short_class(others):
        others.remove(stored)
        _label(segmenter, stored, stored.open().without(stored.hidden), sampler)
    return inspections, sampler.sample


def _label(
    segmenter: Segmenter, stored: StoredScene, scene: Scene, sampler: FeatureSampler, *watchers: Watcher
) -> Poll:
    sampler.begin(stored.name, stored.labels(scene.points["code"]))
    return segmenter.label_scene(scene, segmenter.model.protocol("coverage"), [sampler, *watchers], detailed=True)


def _inspect(segmenter: Segmenter, stored: StoredScene, groups: Groups, sampler: FeatureSampler) -> Inspection:
    scene, names = stored.open().without(stored.hidden), segmenter.classes.names
    xyz = scene.points["xyz"]
    rgb = scene.points["rgb"] if "rgb" in stored.channels else None
    shown, hiding = cutaway(xyz)
    watcher = _Watcher(np.median(xyz[shown & ~hiding], axis=0), xyz)
    predicted, probability, *_ = _label(segmenter, stored, scene, sampler, watcher)
    truth = settled(stored.labels(scene.points["code"]), predicted, len(names), groups)
    _, kinds, found = ipbm_in_detail(xyz, truth, predicted, rgb, segmenter.model.settings.eval.ipbm)
    views = [] if rgb is None else [View("Colour", rgb)]
    views += [class_view("Truth", truth, names), class_view("Prediction", predicted, names)]
    views += [View("Confidence", segmenter.confidence(probability)), error_view(kinds)]

    rows = np.sort(np.random.default_rng(0).permutation(np.flatnonzero(shown))[:_SHOWN_POINTS])
    views = [view.select(rows) for view in views]
    seen = np.flatnonzero(np.isfinite(watcher.outwards))
    nearest_seen = seen[kdtree.nearest(kdtree.build(xyz[seen]), xyz[rows], 1)[:, 0]]
    if "mined" in watcher.seen:
        views.append(mined_view("Mined points", watcher.seen["mined"][nearest_seen]))
    if "regions" in watcher.seen:
        views.append(region_view(watcher.seen["regions"][nearest_seen]))
    if watcher.attention is not None:
        views.append(_attention_view(watcher.attention[nearest_seen]))
    boundaries = None
    if found:
        panels = boundary_views(found, None if rgb is None else rgb[found.rows], truth[found.rows], names)
        few = np.random.default_rng(0).permutation(len(found.rows))[:_SHOWN_POINTS]
        boundaries = xyz[found.rows[few]], [view.select(few) for view in panels]
    return Inspection(stored.name, xyz[rows], views, boundaries)


def _attention_view(weights: Float[np.ndarray, " n"]) -> View:
    """Weights run from 0 to 1; the attending region has 2, and points outside its crop have -1."""
    legend = ("outside its crop", "under 25% of the most", "25 to 50%", "50 to 75%", "over 75%", "the attending region")
    palette = (
        np.array([(225, 225, 225), (198, 219, 239), (107, 174, 214), (33, 113, 181), (8, 29, 88), (230, 30, 30)]) / 255
    )
    return View("One region's attention", np.digitize(weights, [0, 0.25, 0.5, 0.75, 1.5]), legend, palette)
