"""The indistinguishable points based metric (IPBM) of the IAF-Net paper: which kind of mistake a model makes.

A misclassified point is sorted by the share of its K neighbours that are misclassified too: few (an isolated
small area, ISA), about half (a complex boundary area, CBA) or most (a confusing interior area, CIA).
"""

import math
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Int8, Int64, Num

from iaf_jax.errors import UserError
from iaf_jax.host import kdtree
from iaf_jax.io.cloud import as_rgb8
from iaf_jax.metrics.neighborhoods import count_neighborhoods
from iaf_jax.settings.schema import Ipbm, to_plain

SUBSETS = ("original", "category_boundary", "geometry_boundary")
KINDS = ("correct", "isa", "cba", "cia")  # A point's error kind is an index into these, or -1 if it is not scored.
CURVE_BINS = 50


@dataclass(frozen=True)
class IpbmCounts:
    """Counts add up over scenes, and are divided only at the end."""

    kinds: Int64[np.ndarray, "subsets kinds"] = field(default_factory=lambda: np.zeros((3, 4), np.int64))
    curve: Int64[np.ndarray, " bins"] = field(
        default_factory=lambda: np.zeros(CURVE_BINS, np.int64)
    )  # Errors by m / K.

    def __add__(self, other: "IpbmCounts") -> "IpbmCounts":
        return IpbmCounts(self.kinds + other.kinds, self.curve + other.curve)

    def scores(self) -> dict[str, dict[str, float | None]]:
        """Percentages of each subset's points. Lower is better."""
        return {
            subset: {
                kind: float(100 * n / row.sum()) if row.sum() else None
                for kind, n in zip(KINDS[1:], row[1:], strict=True)
            }
            for subset, row in zip(SUBSETS, self.kinds, strict=True)
        }

    def summarise(self, settings: Ipbm) -> dict[str, Any]:
        details = {"settings": to_plain(settings), "counts": self.kinds.tolist(), "curve": self.curve.tolist()}
        return {"ipbm": self.scores(), "ipbm_details": details}


class Boundaries(NamedTuple):
    """A scene's two boundary subsets, and what chose them."""

    rows: Int[np.ndarray, " scored"]  # In the scene.
    foreign: Float[np.ndarray, " scored"]  # The share of neighbours that are of another class.
    category: Bool[np.ndarray, " scored"]
    difference: Float[np.ndarray, " scored"]  # From the neighbours, in position and colour.
    geometry: Bool[np.ndarray, " scored"]


def ipbm(
    xyz: Float[np.ndarray, "n 3"],
    truth: Int[np.ndarray, " n"],
    prediction: Int[np.ndarray, " n"],
    rgb: Num[np.ndarray, "n 3"] | None = None,
    settings: Ipbm = Ipbm(),  # noqa: B008
) -> tuple[IpbmCounts, Int8[np.ndarray, " n"]]:
    """Scores one scene. Returns its counts and each point's error kind. Points with a negative truth are left out."""
    return ipbm_in_detail(xyz, truth, prediction, rgb, settings)[:2]


def ipbm_in_detail(
    xyz: Float[np.ndarray, "n 3"],
    truth: Int[np.ndarray, " n"],
    prediction: Int[np.ndarray, " n"],
    rgb: Num[np.ndarray, "n 3"] | None,
    settings: Ipbm,
) -> tuple[IpbmCounts, Int8[np.ndarray, " n"], Boundaries | None]:
    """`ipbm`, and the subsets if any point is scored."""
    xyz, truth, prediction = np.asarray(xyz), np.asarray(truth), np.asarray(prediction)
    if xyz.shape != (len(truth), 3) or truth.shape != prediction.shape or truth.ndim != 1:
        raise UserError(
            f"Expected [n, 3] positions and [n] labels, not {xyz.shape}, {truth.shape} and {prediction.shape}."
        )
    kinds, rows = np.full(len(truth), -1, np.int8), np.flatnonzero((truth >= 0) & np.isfinite(xyz).all(axis=1))
    if not len(rows):
        return IpbmCounts(), kinds, None
    if settings.spacing:
        rows = np.sort(rows[kdtree.farthest(kdtree.build(xyz[rows].astype(np.float64)), len(rows), settings.spacing)])
    color = np.zeros((len(xyz), 3), np.uint8) if rgb is None else as_rgb8(np.asarray(rgb))
    if len(rows) < len(xyz):
        xyz, color, truth, prediction = xyz[rows], color[rows], truth[rows], prediction[rows]
    color, wrong, k = color * np.float32(settings.color_weight / 255), truth != prediction, min(settings.k, len(rows))
    near = count_neighborhoods(xyz, color, truth, wrong, k, settings.squared)
    kinds[rows] = own_kinds = _kinds(near.wrong, wrong, k, settings)

    counts = [np.bincount(own_kinds, minlength=4)]
    category, geometry = near.foreign >= _at_least(settings.rho, k), _largest(near.difference, settings.epsilon)
    for subset in (category, geometry):
        subset_kinds = own_kinds[subset]
        if settings.within_subset and subset.any():
            few = min(k, int(subset.sum()))
            inside = count_neighborhoods(xyz[subset], color[subset], truth[subset], wrong[subset], few)
            subset_kinds = _kinds(inside.wrong, wrong[subset], few, settings)
        counts.append(np.bincount(subset_kinds, minlength=4))
    curve = np.bincount((near.wrong[wrong].astype(np.int64) - 1) * CURVE_BINS // k, minlength=CURVE_BINS)
    return (
        IpbmCounts(np.array(counts), curve),
        kinds,
        Boundaries(rows, near.foreign / k, category, near.difference, geometry),
    )


def _at_least(share: float, k: int) -> int:
    """The fewest of k that reach a share. In floats 0.33 · 500 is not 165."""
    return math.ceil(Fraction(str(share)) * k)


def _kinds(m: Int[np.ndarray, " n"], wrong: Bool[np.ndarray, " n"], k: int, settings: Ipbm) -> Int8[np.ndarray, " n"]:
    return np.where(wrong, 1 + np.digitize(m, [_at_least(zeta, k) for zeta in settings.zeta]), 0).astype(np.int8)


def _largest(values: Float[np.ndarray, " n"], share: float) -> Bool[np.ndarray, " n"]:
    """Ties go to the lower index."""
    count = math.floor(Fraction(str(share)) * len(values))
    if not count:
        return np.zeros(len(values), bool)
    least = np.partition(values, -count)[-count]
    chosen = values > least
    chosen[np.flatnonzero(values == least)[: count - chosen.sum()]] = True
    return chosen
