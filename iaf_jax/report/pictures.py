"""PNGs, for papers and for machines with no browser."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar

from iaf_jax.report.views import View, class_view, cutaway, is_outdoors, mined_view
from iaf_jax.runtime.atomic import replacing

MOST_POINTS = 150_000
_MOST_LEGEND_ROWS = 22  # The commonest.
_PIN = {"boxstyle": "circle,pad=0.2", "facecolor": "white", "alpha": 0.85}
_ELEVATION, _AZIMUTH = np.radians(45), np.radians(30)


def save_views(path: Path, xyz: Float[np.ndarray, "n 3"], views: Sequence[View], cut_away: bool = True) -> None:
    """One panel for each view, all from the same camera. A site is seen from above, with north up and a scale."""
    shown, hiding = cutaway(xyz)
    rows = np.random.default_rng(0).permutation(np.flatnonzero(shown & ~(hiding & cut_away)))[:MOST_POINTS]
    from_above = bool(len(rows)) and is_outdoors(xyz[rows])
    across, up, depth = _projected(xyz[rows], from_above)
    order = np.argsort(-depth)
    figure, panels = _panels(len(views))
    for axes, view in zip(panels, views, strict=True):
        _scatter(axes, across[order], up[order], view.select(rows[order]), np.clip(160_000 / max(len(rows), 1), 1, 22))
        if view.sparse:
            few = view.values[rows] < len(view.legend) - 1
            axes.scatter(across[few], up[few], 12, view.select(rows[few]).colors(), linewidths=0)
        for number, pin in enumerate(() if view.pins is None else view.pins, 1):
            axes.text(*_projected(pin, from_above)[:2], str(number), ha="center", va="center", bbox=_PIN)
        if from_above:
            _add_scale(axes, max(np.ptp(across), np.ptp(up)) / 3)
    _save(figure, path)


def _projected(xyz: Float[np.ndarray, "*n 3"], from_above: bool) -> tuple[Any, Any, Any]:
    """Across the picture, up it, and away from the camera."""
    (x, y, z), (elevation, azimuth) = xyz.T, (np.pi / 2, 0) if from_above else (_ELEVATION, _AZIMUTH)
    across, away = x * np.cos(azimuth) - y * np.sin(azimuth), x * np.sin(azimuth) + y * np.cos(azimuth)
    return across, z * np.cos(elevation) + away * np.sin(elevation), away * np.cos(elevation) - z * np.sin(elevation)


def _add_scale(axes: Axes, most: float) -> None:
    decade = 10 ** np.floor(np.log10(most))
    metres = max(step * decade for step in (1, 2, 5) if step * decade <= most)
    bar = AnchoredSizeBar(axes.transData, metres, f"{metres:,.10g} m", "lower left", 0.4, size_vertical=metres / 40)
    axes.add_artist(bar)


def save_mined_points(path: Path, snapshots: dict[int, Path]) -> None:
    """The IAF-Net paper's Figure 6."""
    loaded = {step: dict(np.load(file)) for step, file in sorted(snapshots.items())}
    xyz = loaded[max(loaded)]["xyz"]
    views = [
        mined_view(f"Step {step}", saved["mined"])
        for step, saved in loaded.items()
        if np.array_equal(saved["xyz"], xyz)
    ]
    save_views(path, xyz, views, cut_away=False)


def save_error_curve(path: Path, curve: Sequence[int], zeta: Sequence[float]) -> None:
    """The IAF-Net paper's Figure 8."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.stairs(curve, np.linspace(0, 1, len(curve) + 1), fill=True, color="#4c78a8")
    for name, low, high in zip(("ISA", "CBA", "CIA"), (0, *zeta), (*zeta, 1), strict=True):
        axes.axvline(high, color="grey", linestyle="--")
        axes.text((low + high) / 2, 0.95, name, ha="center", transform=axes.transAxes)
    axes.set(
        xlabel="m / K: the share of neighbours that are misclassified too", ylabel="misclassified points", xlim=(0, 1)
    )
    axes.margins(y=0.12)
    _save(figure, path)


def save_embedding(
    path: Path, features: dict[str, Float[np.ndarray, "n _"]], truth: Int[np.ndarray, " n"], names: tuple[str, ...]
) -> None:
    """t-SNE of each set of features, by true class: the IAF-Net paper's Figure 16."""
    from sklearn.manifold import TSNE

    figure, panels = _panels(len(features))
    for axes, (title, values) in zip(panels, features.items(), strict=True):
        x, y = (
            TSNE(perplexity=min(30, (len(values) - 1) / 3), max_iter=400, init="random", random_state=0)
            .fit_transform(values)
            .T
        )
        _scatter(axes, x, y, class_view(title, truth, names), 12)
    _save(figure, path)


def _panels(count: int) -> tuple[Figure, list[Axes]]:
    """Each has a fixed strip on its right for a legend, so that all show the scene at one size."""
    columns = 2 if count == 4 else min(count, 3)
    rows = -(-count // columns)
    figure = Figure(figsize=(7 * columns, 4.8 * rows))
    cells = figure.subfigures(rows, columns, squeeze=False).flat[:count]
    return figure, [cell.add_axes((0.02, 0.02, 0.7, 0.89)) for cell in cells]


def _scatter(axes: Axes, x: np.ndarray, y: np.ndarray, view: View, size: float) -> None:
    axes.scatter(x, y, size, view.colors(), linewidths=0)
    axes.set_title(view.title, parse_math=False)
    axes.set_aspect("equal", adjustable="datalim")
    axes.set_axis_off()
    axes.margins(0.01)
    if view.is_quantity:
        axes.figure.colorbar(ScalarMappable(cmap="viridis"), axes.inset_axes((1.04, 0.2, 0.04, 0.6)))
    elif view.palette is not None:
        drawn = np.sort(np.argsort(-np.bincount(view.values))[: min(len(np.unique(view.values)), _MOST_LEGEND_ROWS)])
        patches, names = [Patch(color=view.palette[n]) for n in drawn], [view.legend[n][:24] for n in drawn]
        legend = axes.legend(patches, names, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=9)
        for text in legend.get_texts():
            text.set_parse_math(False)  # Class names are the user's text.


def _save(figure: Figure, path: Path) -> None:
    with replacing(path) as temporary:
        figure.savefig(temporary, dpi=100)
