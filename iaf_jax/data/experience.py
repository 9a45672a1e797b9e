"""A summary of what a run was trained on, against which new scans are held."""

from collections.abc import Sequence

import msgspec
import numpy as np
from jaxtyping import Float, Int

from iaf_jax.data.scale import Dimensions
from iaf_jax.data.surfaces import Kind

_SURENESS = 8  # A label counts by its probability to this power, so that a guess counts for next to nothing.
_SAMPLE = 20_000


class Experience(msgspec.Struct, frozen=True):
    """Lengths are in metres, as the least and the greatest of the scans."""

    kinds: tuple[Kind, ...]
    spacing: tuple[float, float]
    extent: tuple[float, float]
    height: tuple[float, float]
    shares: tuple[float, ...]  # Of each class among the labelled points.

    @staticmethod
    def of(
        kinds: Sequence[Kind], dimensions: Sequence[Dimensions], counts: Float[np.ndarray, " classes"]
    ) -> "Experience":
        spacing, extent, height = ((min(values), max(values)) for values in zip(*dimensions, strict=True))
        return Experience(tuple(sorted(set(kinds))), spacing, extent, height, tuple((counts / counts.sum()).tolist()))

    def impression(self, numbers: Int[np.ndarray, " n"], probability: Float[np.ndarray, " n"]) -> "Impression":
        """Of a scan to which the network gave these class numbers."""
        numbers, probability = (values[:: len(values) // _SAMPLE + 1] for values in (numbers, probability))
        sure = np.bincount(numbers, np.nan_to_num(probability) ** _SURENESS, len(self.shares)) / len(numbers)
        return Impression(float(np.sqrt(sure * self.shares).sum()), float(np.nan_to_num(probability).mean()))


class Impression(msgspec.Struct, frozen=True):
    """How a scan strikes the network.

    It is sure of a bare plane whichever way that faces, so its probability alone says little. It recognises the whole
    range of its classes only in a scan that is upright and at the right scale.
    """

    resemblance: float  # The overlap of the classes that it is sure of with the training classes, from 0 to 1.
    probability: float  # The mean, of each point's likeliest class.

    @staticmethod
    def typical(impressions: Sequence["Impression"]) -> "Impression | None":
        values = [(each.resemblance, each.probability) for each in impressions]
        return Impression(*np.median(values, axis=0).tolist()) if values else None


def misfit(value: float, span: tuple[float, float]) -> float:
    """How far a length lies outside a span, as the logarithm of a ratio."""
    low, high, value = np.log(np.maximum([*span, value], 1e-9))
    return float(max(low - value, value - high, 0))
