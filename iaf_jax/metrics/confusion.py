"""OA, mAcc and IoU, all from one confusion matrix pooled over the scenes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int, Int64


def confusion_matrix(
    truth: Int[np.ndarray, " n"], prediction: Int[np.ndarray, " n"], classes: int
) -> Int64[np.ndarray, "classes classes"]:
    """Counts by true class, then predicted class. Points whose truth is not a class are left out."""
    scored = (truth >= 0) & (truth < classes)
    pairs = truth[scored].astype(np.int64) * classes + prediction[scored]
    return np.bincount(pairs, minlength=classes**2).reshape(classes, classes)


def summarise_confusion(matrix: Int[np.ndarray, "classes classes"], names: Sequence[str]) -> dict[str, Any]:
    """Percentages. Means are over the classes present in the truth, and undefined values are None."""
    hits, actual = np.diag(matrix), matrix.sum(axis=1)
    present = actual > 0
    iou = 100 * hits / np.maximum(actual + matrix.sum(axis=0)[: len(hits)] - hits, 1)
    anything = present.any()
    return {
        "oa": float(100 * hits.sum() / actual.sum()) if anything else None,
        "macc": float(np.mean(100 * hits[present] / actual[present])) if anything else None,
        "miou": float(iou[present].mean()) if anything else None,
        "iou": {name: float(value) if seen else None for name, value, seen in zip(names, iou, present, strict=True)},
        "absent": [name for name, seen in zip(names, present, strict=True) if not seen],
        "points": int(actual.sum()),
        "confusion": matrix.tolist(),
    }
