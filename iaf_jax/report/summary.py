"""The report's opening: what the scores mean, and what to do next, in plain words."""

from typing import Any, NamedTuple

import numpy as np

_WEAK = 70  # IoU.
_MOST_WEAK = 3
_RARE = 0.01  # Of the training points.
_OVERFITTED = 15  # Points of IoU by which a class does better in training than in validation.


class Weakness(NamedTuple):
    name: str
    iou: float
    points: int
    confusion: str
    needs_labels: bool  # Or else longer training.
    why: str


def weaknesses(scores: dict[str, Any], shares: dict[str, float], rows: list[dict[str, Any]]) -> list[Weakness]:
    """The weakest classes. `shares` are of the training points, and `rows` are the training log's."""
    names, matrix = list(scores["iou"]), np.array(scores["confusion"])
    ranked = sorted((iou, number) for number, iou in enumerate(scores["iou"].values()) if iou is not None)
    found = []
    for iou, number in ranked[:_MOST_WEAK]:
        if iou < _WEAK:
            advice = _advice(iou, shares.get(names[number]), _training_iou(rows, names[number]))
            found.append(
                Weakness(names[number], iou, int(matrix[number].sum()), _confusion(matrix, names, number), *advice)
            )
    return found


def verdict(scores: dict[str, Any], weak: list[Weakness]) -> list[str]:
    """How good the model is, and then what would help."""
    if scores["oa"] is None:
        return ["No labelled scans were held out, so how good the model is cannot be said."]
    present = [iou for iou in scores["iou"].values() if iou is not None]
    quality = (
        f"On the scans that it was tested on, the model labels {scores['oa']:.0f} of every 100 points correctly. "
        f"It finds {sum(iou >= _WEAK for iou in present)} of their {len(present)} classes well."
    )
    labels, time = (", ".join(each.name for each in weak if each.needs_labels == need) for need in (True, False))
    advice = [
        f"More labels should help with {labels}." * bool(labels),
        f"Longer training should help with {time}." * bool(time),
    ]
    if not time:
        advice.append(
            "Longer training alone would change little."
            if labels
            else "Neither longer training nor more labels would change much."
        )
    return [quality, " ".join(filter(None, advice))]


def _confusion(matrix: np.ndarray, names: list[str], number: int) -> str:
    """Its greater fault: missing its own points, or claiming another class's."""
    missed, claimed = (
        np.where(np.arange(len(names)) == number, 0, x) for x in (matrix[number, : len(names)], matrix[:, number])
    )
    if missed.sum() >= claimed.sum():
        return f"{missed.max() / matrix[number].sum():.0%} of it is taken for {names[missed.argmax()]}"
    return f"{claimed.max() / matrix[:, number].sum():.0%} of what is labelled so is really {names[claimed.argmax()]}"


def _training_iou(rows: list[dict[str, Any]], name: str) -> float | None:
    """Over the last tenth of the run."""
    values = [x for row in rows[-max(1, len(rows) // 10) :] if (x := row.get("iou", {}).get(name)) is not None]
    return float(np.mean(values)) if values else None


def _advice(iou: float, share: float | None, in_training: float | None) -> tuple[bool, str]:
    if in_training is not None and in_training > iou + _OVERFITTED:
        return True, f"It scores {in_training:.0f} on the training scans, so it needs more varied examples."
    if share is not None and share < _RARE:
        return True, f"It is only {share:.2%} of the training points."
    if in_training is None:
        return True, "More examples of it are the likeliest help."
    return False, f"It scores only {in_training:.0f} even on the training scans, so it has not been learned yet."
