"""What labelling a scan gives."""

import tempfile
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, Int32

from iaf_jax.runtime.atomic import remove_leftovers
from iaf_jax.runtime.caches import cache_folder

_MOST_IN_MEMORY = 2**26  # Values.


class _Labels(NamedTuple):
    labels: Int32[np.ndarray, " n"]  # The class codes of the training files.
    confidence: Float32[np.ndarray, " n"]  # The chance that it is right, or 0 for a point with no position.


class Prediction(_Labels):
    """It unpacks as `labels, confidence`. The rest is there if it was asked for."""

    probabilities: Float32[np.ndarray, "n classes"] | None = None  # The largest in each row is its `confidence`.
    features: Float32[np.ndarray, "n width"] | None = None  # What the network's classifier reads.
    height_above_ground: Float32[np.ndarray, " n"] | None = None  # In metres, from a model that finds the ground.


class Request(NamedTuple):
    protocol: str | None = "coverage"
    probabilities: bool = False
    features: bool = False


def roomy_zeros(rows: int, width: int) -> Float32[np.ndarray, "rows width"]:
    """A large array is backed by a nameless file, so that it does not break the memory budget."""
    if rows * width <= _MOST_IN_MEMORY:
        return np.zeros((rows, width), np.float32)
    with tempfile.TemporaryFile(dir=scratch_folder()) as file:
        return np.asarray(np.memmap(file, np.float32, "w+", shape=(rows, width)))


def scratch_folder() -> str:
    """Not /tmp, which is often in memory."""
    cache_folder("tiles").mkdir(parents=True, exist_ok=True)
    remove_leftovers(cache_folder("tiles"))
    return str(cache_folder("tiles"))
