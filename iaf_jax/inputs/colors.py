"""Colour as a network reads it, and as training may change it."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float

_DARKEST = 0.2  # Added to the brightness, as the tint of a dark point is mostly noise.


def repainted(
    rgb: Float[np.ndarray, "n 3"], chosen: Bool[np.ndarray, " n"], rng: np.random.Generator
) -> Float[np.ndarray, "n 3"]:
    """The chosen points take on about the colour of any one point, and keep their own light and shade."""
    grey = rgb[chosen].mean(axis=1, keepdims=True)
    paint = rng.choice(rgb) * rng.uniform(0.7, 1.2) * rng.uniform(0.9, 1.1, 3)
    rgb = rgb.copy()
    rgb[chosen] = (paint * (grey + _DARKEST) / (grey.mean() + _DARKEST)).clip(0, 1)
    return rgb


def as_chroma(centred: Float[Any, "n 3"]) -> Float[Any, "n 3"]:
    """Grey, and two tints that change little with the light. Mid-grey, which stands for no colour, stays zero.

    Indoors, red, green and blue are nearly equal. A short training would not find their differences by itself.
    """
    xp, (red, green, blue) = centred.__array_namespace__(), centred.T  # JAX in an exported program.
    grey = (red + green + blue) / 3
    tints = (2.5 * (red - blue), 1.5 * (2 * green - red - blue))
    return xp.stack([grey, *(xp.asinh(2 * tint / (grey + 0.5 + _DARKEST)) / 2 for tint in tints)], axis=1)
