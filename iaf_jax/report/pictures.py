"""PNG views of a labelled cloud."""

from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float, Int
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from iaf_jax.data.cells import body_bounds
from iaf_jax.data.classes import Classes
from iaf_jax.files import replacing
from iaf_jax.io import Cloud
from iaf_jax.report.palette import class_colors

_MOST_POINTS = 150_000
_ELEVATION, _AZIMUTH = np.radians(42), np.radians(30)


def cutaway(xyz: Float[np.ndarray, "n 3"]) -> Bool[np.ndarray, " n"]:
    """The points to draw: no strays and, if a ceiling would hide the scene, neither it nor the two near walls."""
    shown = np.isfinite(xyz).all(axis=1)
    if not shown.any():
        return shown
    low, high = body_bounds(xyz[shown])
    with np.errstate(invalid="ignore"):
        place = (xyz - low) / np.maximum(high - low, 1e-9)
    shown &= ((place >= 0) & (place <= 1)).all(axis=1)
    ceiling = place[:, 2] > 0.85
    if ceiling[shown].mean() > 0.1 and not ceiling[shown].all():
        shown &= ~ceiling & ((place[:, :2] > 0.04).all(axis=1) | (place[:, 2] < 0.1))
    return shown


def save_prediction_picture(path: Path, cloud: Cloud, codes: Int[np.ndarray, " n"], classes: Classes) -> None:
    """The scan's own colours, if it has any, beside its predicted classes."""
    rows = np.flatnonzero(cutaway(cloud.xyz))
    rows = np.random.default_rng(0).permutation(rows)[:_MOST_POINTS]
    x, y, z = cloud.xyz[rows].T
    across, away = x * np.cos(_AZIMUTH) - y * np.sin(_AZIMUTH), x * np.sin(_AZIMUTH) + y * np.cos(_AZIMUTH)
    up, depth = z * np.cos(_ELEVATION) + away * np.sin(_ELEVATION), away * np.cos(_ELEVATION) - z * np.sin(_ELEVATION)
    order, palette, numbers = np.argsort(-depth), class_colors(classes.names), classes.numbers(codes[rows])
    views = ({} if cloud.rgb is None else {"Scan": cloud.rgb[rows] / 255}) | {"Prediction": palette[numbers]}

    figure = Figure(figsize=(6.5 * len(views) + 1.5, 5.5), layout="constrained")
    size = float(np.clip(200_000 / max(len(rows), 1), 1, 30))
    for axes, (title, colors) in zip(figure.subplots(1, len(views), squeeze=False)[0], views.items(), strict=True):
        axes.scatter(across[order], up[order], size, colors[order], linewidths=0)
        axes.set(title=title, aspect="equal")
        axes.set_axis_off()
    drawn = np.unique(numbers)
    patches = [Patch(color=palette[number]) for number in drawn]
    legend = figure.legend(patches, [classes.names[n] for n in drawn], loc="outside right center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # Class names are the user's text.
    with replacing(path) as temporary:
        figure.savefig(temporary, dpi=110)
