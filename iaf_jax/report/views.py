"""The ways of colouring a scene, shared by the PNGs and the interactive view."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8
from matplotlib import colormaps

from iaf_jax.data.cells import body_bounds
from iaf_jax.data.scene import RawScene, Scene
from iaf_jax.data.surfaces import kind_of
from iaf_jax.metrics.ipbm import Boundaries
from iaf_jax.report.palette import class_colors

_WIDEST_ROOM = 20.0  # Metres.
_GREY = (0.82, 0.82, 0.82)
_PALE = (0.94, 0.94, 0.94)  # Paler than any class.
_ERROR_KINDS = {  # In the IAF-Net paper's colours.
    "correct": _GREY,
    "isolated (ISA)": (0.95, 0.8, 0.0),
    "boundary (CBA)": (1.0, 0.4, 0.0),
    "interior (CIA)": (0.0, 0.75, 0.85),
}


class View(NamedTuple):
    """Either colours, or categories with a legend, or a quantity with a scale."""

    title: str
    values: np.ndarray  # [n, 3] bytes, [n] indices into `legend`, or [n] numbers from 0 to 1.
    legend: tuple[str, ...] = ()
    palette: Float[np.ndarray, "categories 3"] | None = None
    sparse: bool = False  # Nearly all points are of the last category, so a PNG draws the others over them.
    pins: Float[np.ndarray, "pins 3"] | None = None  # Places that a PNG numbers from 1.

    @property
    def is_quantity(self) -> bool:
        return self.values.ndim == 1 and not self.legend

    def colors(self) -> Float[np.ndarray, "n 3"]:
        if self.palette is not None:
            return self.palette[self.values]
        return colormaps["viridis"](self.values)[:, :3] if self.is_quantity else self.values / 255

    def select(self, rows: np.ndarray) -> "View":
        return self._replace(values=self.values[rows])


def _categories(
    title: str, numbers: Int[np.ndarray, " n"], names: tuple[str, ...], colors: np.ndarray, rest: str
) -> View:
    return View(title, np.where(numbers < 0, len(names), numbers), (*names, rest), np.r_[colors, [(0.55, 0.5, 0.45)]])


def class_view(title: str, numbers: Int[np.ndarray, " n"], names: tuple[str, ...]) -> View:
    return _categories(title, numbers, names, class_colors(names), "unlabelled")


def painted_view(numbers: Int[np.ndarray, " n"], names: tuple[str, ...]) -> View:
    return class_view("Painted", numbers, names)._replace(palette=np.r_[class_colors(names), [_GREY]], sparse=True)


def error_view(kinds: Int[np.ndarray, " n"]) -> View:
    return _categories("Error kind", kinds, tuple(_ERROR_KINDS), np.array(list(_ERROR_KINDS.values())), "not scored")


def boundary_views(
    found: Boundaries,
    rgb: UInt8[np.ndarray, "scored 3"] | None,
    truth: Int[np.ndarray, " scored"],
    names: tuple[str, ...],
) -> list[View]:
    """The IAF-Net paper's Figures 10 and 13: from all the points, by way of a measure, to each subset."""
    rank = np.argsort(np.argsort(found.difference)) / len(truth)
    colors = np.full((len(truth), 3), 110, np.uint8) if rgb is None else rgb

    def subset(title: str, chosen: Bool[np.ndarray, " scored"]) -> View:
        view = class_view(f"{title}: {chosen.mean():.0%} of the points", np.where(chosen, truth, -1), names)
        return view._replace(legend=(*names, "the rest"), palette=np.r_[class_colors(names), [_PALE]])

    return [
        View("All the points", colors),
        View("Local difference in position and colour, by rank", rank),
        subset("Geometry boundary", found.geometry),
        class_view("Truth", truth, names),
        View("Share of neighbours of another class", found.foreign),
        subset("Category boundary", found.category),
    ]


def mined_view(title: str, mined: Bool[np.ndarray, " n"]) -> View:
    return View(title, mined.astype(int), ("other", "mined"), np.array([_GREY, (0.85, 0.1, 0.1)]))


def region_view(regions: Int[np.ndarray, " n"]) -> View:
    return View("Regions", np.random.default_rng(0).integers(30, 240, (regions.max() + 1, 3), np.uint8)[regions])


def is_outdoors(xyz: Float[np.ndarray, "n 3"]) -> bool:
    """Whether finite points are a site that is best seen from above."""
    scene = Scene.of(RawScene(xyz, {}))
    return bool(scene.extent[:2].max() > _WIDEST_ROOM and kind_of(scene) != "indoor")


def cutaway(xyz: Float[np.ndarray, "n 3"]) -> tuple[Bool[np.ndarray, " n"], Bool[np.ndarray, " n"]]:
    """The points to draw, which strays are not, and those of them that would hide a room from the camera."""
    shown = np.isfinite(xyz).all(axis=1)
    if not shown.any():
        return shown, shown
    low, high = body_bounds(xyz[shown])
    with np.errstate(invalid="ignore"):
        place = (xyz - low) / np.maximum(high - low, 1e-9)
    shown &= ((place >= 0) & (place <= 1)).all(axis=1)
    top = place[:, 2] > 0.8
    if not 0.1 < top[shown].mean() < 0.7 or is_outdoors(xyz[shown]):  # No ceiling.
        return shown, np.zeros_like(shown)
    return shown, top | ((place[:, :2] < 0.07).any(axis=1) & (place[:, 2] > 0.05))
