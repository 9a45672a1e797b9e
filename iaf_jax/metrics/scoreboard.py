"""Pooling every score over the scenes of a data set."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int, Int8

from iaf_jax.data.classes import Classes
from iaf_jax.data.datasets import benchmark_of
from iaf_jax.io.cloud import NO_LABEL
from iaf_jax.metrics.confusion import confusion_matrix, summarise_confusion
from iaf_jax.metrics.ipbm import IpbmCounts, ipbm
from iaf_jax.metrics.rules import official_scores
from iaf_jax.settings.schema import Ipbm


class Scoreboard:
    """Counts by class code, so that the classes need to be known only at the end."""

    def __init__(self, ipbm_settings: Ipbm | None) -> None:
        self._settings = ipbm_settings if ipbm_settings and ipbm_settings.enabled else None
        self._pairs: Counter[tuple[int, int]] = Counter()
        self._ipbm = IpbmCounts()
        self._left_out: Counter[str] = Counter()
        self._scenes: list[dict[str, Any]] = []

    def add(
        self,
        name: str,
        truth: Int[np.ndarray, " n"],
        prediction: Int[np.ndarray, " n"],
        scored: np.ndarray,
        xyz: Float[np.ndarray, "n 3"] | None = None,
        rgb: np.ndarray | None = None,
    ) -> Int8[np.ndarray, " n"] | None:
        """Counts the `scored` points of one scene. Returns each point's error kind, if IPBM is being measured."""
        codes = np.union1d(np.unique(truth[scored]), np.unique(prediction[scored]))
        truth, prediction = np.where(scored, np.searchsorted(codes, truth), -1), np.searchsorted(codes, prediction)
        matrix = confusion_matrix(truth, prediction, len(codes))
        self._pairs.update({(int(codes[a]), int(codes[b])): int(matrix[a, b]) for a, b in np.argwhere(matrix)})
        own = summarise_confusion(matrix, list(map(str, codes)))
        self._scenes.append({"name": name} | {key: own[key] for key in ("points", "oa", "miou")})
        if xyz is None:
            self._settings = None  # IPBM over some of the scenes would not add up to the error rate.
        if self._settings is None or xyz is None:
            return None
        counts, kinds = ipbm(xyz, truth, prediction, rgb, self._settings)
        self._ipbm += counts
        return kinds

    def leave_out(self, codes: Int[np.ndarray, " n"], unplaced: int = 0) -> None:
        """Counts the points that are not scored: those with these true codes, and those with no position."""
        for code, count in zip(*np.unique(codes, return_counts=True), strict=True):
            self._left_out["no label, or withheld" if code == NO_LABEL else f"code {code}"] += int(count)
        self._left_out += Counter({"no position": unplaced})

    def contents(self) -> dict[str, Any]:
        """As JSON, for another process's `absorb`."""
        pairs, ipbm = [[*pair, n] for pair, n in self._pairs.items()], self._ipbm
        return {
            "pairs": pairs,
            "ipbm": [ipbm.kinds.tolist(), ipbm.curve.tolist()],
            "scenes": self._scenes,
            "left_out": self._left_out,
        }

    def absorb(self, contents: dict[str, Any]) -> None:
        self._pairs.update({(truth, prediction): count for truth, prediction, count in contents["pairs"]})
        self._ipbm += IpbmCounts(*map(np.array, contents["ipbm"]))
        self._left_out.update(contents["left_out"])
        self._scenes += contents["scenes"]

    @property
    def codes(self) -> list[int]:
        return sorted({code for pair in self._pairs for code in pair})

    def summarise(self, classes: Classes) -> dict[str, Any]:
        """A prediction that is no class counts as wrong, in an extra last column of the matrix."""
        column, matrix = (
            {code: n for n, code in enumerate(classes.codes)},
            np.zeros((len(classes), len(classes) + 1), np.int64),
        )
        for (truth, prediction), count in self._pairs.items():
            matrix[column[truth], column.get(prediction, -1)] += count
        scores = summarise_confusion(matrix if matrix[:, -1].any() else matrix[:, :-1], classes.names)
        if benchmark := benchmark_of(classes):
            scores |= official_scores(benchmark, scores)
        scores |= self._ipbm.summarise(self._settings) if self._settings else {"ipbm": None}
        return scores | {"scenes": len(self._scenes), "per_scene": self._scenes, "left_out": dict(self._left_out)}


def pool_results(results: Sequence[dict[str, Any]], settings: Ipbm) -> dict[str, Any]:
    """One set of scores from several, as if all their scenes had been scored together."""
    pooled = summarise_confusion(np.sum([result["confusion"] for result in results], axis=0), list(results[0]["iou"]))
    pooled["ipbm"] = None
    if all(result["ipbm"] for result in results):
        details = [result["ipbm_details"] for result in results]
        pooled |= sum(
            (IpbmCounts(np.array(d["counts"]), np.array(d["curve"])) for d in details), IpbmCounts()
        ).summarise(settings)
    scenes = [scene for result in results for scene in result["per_scene"]]
    notes = list(dict.fromkeys(note for result in results for note in result["notes"]))
    pooled["left_out"] = dict(sum((Counter(result.get("left_out")) for result in results), Counter()))
    return pooled | {"scenes": len(scenes), "per_scene": scenes, "protocol": results[0]["protocol"], "notes": notes}
