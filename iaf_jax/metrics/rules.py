"""The scores in which a benchmark's own rules differ from ours, or add to them."""

from collections.abc import Iterable
from statistics import fmean
from typing import Any

import numpy as np

from iaf_jax.data.datasets.benchmark import Benchmark


def official_scores(benchmark: Benchmark, scores: dict[str, Any]) -> dict[str, Any]:
    """The keys to change in what `summarise_confusion` gave for the benchmark's classes."""
    iou = dict(zip(benchmark.classes.codes, scores["iou"].values(), strict=True))
    if not (benchmark.averages_all and scores["points"]):
        means = {name: _mean(iou[code] for code in codes) for name, codes in benchmark.subsets.items()}
        return {"miou_of": means} if means else {}
    # SemanticKITTI's accuracy passes over the points that were given no class, though its IoU does not.
    matrix = np.array(scores["confusion"])[:, : len(iou)]
    return {
        "miou": fmean(value or 0 for value in iou.values()),
        "miou_of": {"present": scores["miou"]},
        "oa": float(100 * matrix.trace() / max(matrix.sum(), 1)),
    }


def _mean(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return fmean(defined) if defined else None
