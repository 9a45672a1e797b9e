"""Running a network over one scene and keeping everything that a picture can show."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from iaf_jax.data.cache import StoredScene
from iaf_jax.data.classes import Groups, settled
from iaf_jax.host import kdtree
from iaf_jax.inference.segmenter import Segmenter
from iaf_jax.inputs.crops import Crop
from iaf_jax.metrics.ipbm import ipbm
from iaf_jax.report.views import View, class_view, cutaway, error_view, mined_view, region_view

_SHOWN_POINTS = 70_000
_FEATURES_PER_CROP = 60


class Inspection(NamedTuple):
    """A scene thinned for display. Its predictions and error kinds were found at full resolution."""

    name: str
    xyz: Float[np.ndarray, "n 3"]
    views: list[View]
    samples: dict[str, np.ndarray]  # A few points' `inputs`, `features` and `truth`.


class _Watcher:
    """For each point, keeps what was seen by the crop that had it nearest its middle."""

    def __init__(self, focus: Float[np.ndarray, " 3"], xyz: Float[np.ndarray, "n 3"]) -> None:
        self._focus, self._xyz, self._regions_so_far, self._focus_gap = focus, xyz, 0, np.inf
        self.outwards = np.full(len(xyz), np.inf)
        self.seen: dict[str, np.ndarray] = {}
        self.attention: np.ndarray | None = None
        self.samples: list[dict[str, np.ndarray]] = []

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
        few = np.random.default_rng(0).permutation(len(crop.rows))[:_FEATURES_PER_CROP]
        inputs = np.c_[crop.xyz, crop.features][few]
        self.samples.append({"inputs": inputs, "features": views["features"][few], "rows": crop.rows[few]})

    def _keep_attention(self, crop: Crop, views: dict[str, np.ndarray]) -> None:
        gaps = np.linalg.norm(self._xyz[crop.rows] - self._focus, axis=1)
        if (gap := gaps.min() + crop.distance[gaps.argmin()]) < self._focus_gap:
            regions, query = views["regions"][crop.slots], views["regions"][gaps.argmin()]
            weights = views["attention"][query][regions]
            self._focus_gap, self.attention = gap, np.full(len(self._xyz), -1.0)
            self.attention[crop.members] = np.where(regions == query, 2, weights / weights.max())


def inspect_scene(segmenter: Segmenter, stored: StoredScene, groups: Groups) -> Inspection:
    scene, names = stored.open().without(stored.hidden), segmenter.classes.names
    xyz = scene.points["xyz"]
    rgb = scene.points["rgb"] if "rgb" in stored.channels else None
    shown, hiding = cutaway(xyz)
    watcher = _Watcher(np.median(xyz[shown & ~hiding], axis=0), xyz)
    predicted, probability, *_ = segmenter.label_scene(
        scene, segmenter.model.protocol("coverage"), [watcher], detailed=True
    )
    truth = settled(stored.labels(scene.points["code"]), predicted, len(names), groups)
    kinds = ipbm(xyz, truth, predicted, rgb, segmenter.model.settings.eval.ipbm)[1]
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
    samples = {key: np.concatenate([sample[key] for sample in watcher.samples]) for key in watcher.samples[0]}
    samples["truth"] = truth[samples.pop("rows")]
    return Inspection(stored.name, xyz[rows], views, samples)


def _attention_view(weights: Float[np.ndarray, " n"]) -> View:
    """Weights run from 0 to 1; the attending region has 2, and points outside its crop have -1."""
    legend = ("outside its crop", "under 25% of the most", "25 to 50%", "50 to 75%", "over 75%", "the attending region")
    palette = (
        np.array([(225, 225, 225), (198, 219, 239), (107, 174, 214), (33, 113, 181), (8, 29, 88), (230, 30, 30)]) / 255
    )
    return View("One region's attention", np.digitize(weights, [0, 0.25, 0.5, 0.75, 1.5]), legend, palette)
