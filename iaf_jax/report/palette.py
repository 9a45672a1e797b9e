"""Class colours."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from matplotlib import colormaps

# The colours in which S3DIS is usually shown.
_USUAL = {
    "ceiling": (0, 255, 0),
    "floor": (0, 0, 255),
    "wall": (0, 255, 255),
    "beam": (255, 255, 0),
    "column": (255, 0, 255),
    "window": (100, 100, 255),
    "door": (200, 200, 100),
    "table": (170, 120, 200),
    "chair": (255, 0, 0),
    "sofa": (200, 100, 100),
    "bookcase": (10, 200, 100),
    "board": (200, 200, 200),
    "clutter": (50, 50, 50),
}


def class_colors(names: Sequence[str]) -> Float[np.ndarray, "classes 3"]:
    """From 0 to 1."""
    if set(names) <= set(_USUAL):
        return np.array([_USUAL[name] for name in names]) / 255
    if len(names) > 20:
        return colormaps["turbo"](np.linspace(0, 1, len(names)))[:, :3]
    return colormaps["tab10" if len(names) <= 10 else "tab20"](np.arange(len(names)))[:, :3]
