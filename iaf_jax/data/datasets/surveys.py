"""Simulated airborne surveys, of which training can have as many as it wants."""

from pathlib import Path

import numpy as np

from iaf_jax.data.cache import Source
from iaf_jax.data.classes import Legend
from iaf_jax.data.datasets.listing import Listing
from iaf_jax.data.scene import RawScene
from iaf_jax.io.conventions import Asprs
from iaf_jax.settings.schema import Data

_SAMPLE = 24  # The training surveys that stand for all, when classes are counted.
_VALIDATION = 16


def list_surveys(_: Data) -> Listing:
    train, validation = (
        [_source(stream, number) for number in range(count)] for stream, count in enumerate((_SAMPLE, _VALIDATION))
    )
    legend = Legend({int(code): (code.title,) for code in Asprs if code != Asprs.WATER})
    return Listing(train, validation, legend, endless=lambda seed, number: _source(2 + seed, number))


def _source(stream: int, number: int) -> Source:
    return Source(f"survey {stream}-{number}", (Path(__file__),), _simulate, (stream, number))


def _simulate(_: tuple[Path, ...], stream: int, number: int) -> RawScene:
    from iaf_jax.data.survey import simulate  # SciPy is slow to import.

    return simulate(np.random.default_rng([stream, number]))
