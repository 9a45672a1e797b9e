"""What the steps since the last log line add up to."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import astuple

from iaf_jax.data.experience import Impression
from iaf_jax.metrics.reliability import Calibration
from iaf_jax.training.step import StepMetrics


class Tally(msgspec.Struct):
    """Checkpointed with the weights, so that a resumed run logs the same rows."""

    steps: int = 0
    loss: float = 0.0
    gradient_norm: float = 0.0
    correct: int = 0
    labelled: int = 0
    rate: float = 0.0
    overlap: list[list[int]] = []  # As `StepMetrics.overlap`.

    def add(self, metrics: StepMetrics) -> None:
        self.rate = float(metrics.rate)
        if metrics.finite:
            self.steps += 1
            self.loss += float(metrics.loss)
            self.gradient_norm += float(metrics.gradient_norm)
            self.correct += int(metrics.overlap[0].sum())
            self.labelled += int(metrics.overlap[2].sum())
            self.overlap = (np.array(self.overlap or 0, np.int64) + metrics.overlap).tolist()

    def means(self, names: Sequence[str]) -> dict[str, Any]:
        counts = zip(names, *(self.overlap or [[0] * len(names)] * 3), strict=True)
        return {
            "loss": self.loss / self.steps if self.steps else None,
            "accuracy": 100 * self.correct / self.labelled if self.labelled else None,
            "learning_rate": self.rate,
            "gradient_norm": self.gradient_norm / self.steps if self.steps else None,
            "iou": {name: 100 * hits / (given + true - hits) if true else None for name, hits, given, true in counts},
        }


class Pace(msgspec.Struct):
    """How fast those steps went, leaving out compiling, validating and saving."""

    points: int = 0
    seconds: float = 0.0
    waited: float = 0.0

    def add(self, other: "Pace") -> None:
        self.points, self.seconds, self.waited = (a + b for a, b in zip(astuple(self), astuple(other), strict=True))

    def means(self) -> dict[str, float | None]:
        rate = self.points / self.seconds if self.seconds else None
        return {"points_per_second": rate, "data_wait_seconds": self.waited}


class Record(msgspec.Struct):
    """Where a run stands."""

    stage: str  # "backbone" or "final".
    step: int = 0
    first_batch: int = 0  # After another run's first stage, the batches go on from where that left off.
    seconds: float = 0.0
    share: float = 0.0  # Of the schedule, by the clock.
    validation_due: bool = False  # It was saved first, and the validation has not finished.
    backbone_scores: dict[str, Any] | None = None  # Set when the first of two stages is over.
    calibration: Calibration | None = None  # This and the next are from this stage's latest validation.
    usual: Impression | None = None
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    tally: Tally = msgspec.field(default_factory=Tally)
