"""The random draws that every part of the simulator uses."""

from typing import Any

import numpy as np
from jaxtyping import Float32
from scipy import fft


def log_uniform(rng: np.random.Generator, low: Any, high: Any, size: Any = None) -> Any:
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def some(rng: np.random.Generator, rows: np.ndarray, chance: Any) -> np.ndarray:
    return rows[rng.random(len(rows)) < chance]


def smooth_field(rng: np.random.Generator, cells: int, wavelength: float) -> Float32[np.ndarray, "cells cells"]:
    """Noise of unit spread, with bumps about `wavelength` cells apart."""
    most = int(np.clip(2.5 * cells / wavelength, 2, cells // 2 - 1))  # Higher frequencies have no strength left.
    down, across = np.r_[0 : most + 1, -most:0], np.arange(most + 1)
    strength = np.exp(-((np.hypot(down[:, None], across) * min(wavelength / cells, 1)) ** 2))
    spectrum = np.zeros((cells, most + 1), np.complex64)
    spectrum[down] = strength * rng.standard_normal((*strength.shape, 2)).view(complex)[..., 0]
    spectrum[0, 0] = 0
    field = fft.irfft2(spectrum, (cells, cells))
    return field / field.std()
