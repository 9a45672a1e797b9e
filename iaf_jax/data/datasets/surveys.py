"""Simulated airborne surveys, of which training can have as many as it wants."""

from pathlib import Path

import numpy as np

from iaf_jax import io
from iaf_jax.data.cache import Source
from iaf_jax.data.classes import Legend
from iaf_jax.data.datasets.listing import Listing
from iaf_jax.data.scene import RawScene
from iaf_jax.io.channels import CHANNELS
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


def write_survey(path: Path, seed: int) -> int:
    """Writes one that no run trains on, with its true classes, and returns the number of its points."""
    scan = _simulate((), seed, 0, 1)
    assert scan.codes is not None
    fields = dict(zip("xyz", scan.xyz.T, strict=True)) | {"classification": scan.codes.astype(np.uint8)}
    if "returns" in scan.channels:
        fields |= dict(zip(CHANNELS["returns"].fields[0], scan.channels["returns"].T, strict=True))
    io.write(path, io.Cloud(fields))
    return len(scan.xyz)


def _source(stream: int, number: int) -> Source:
    return Source(f"survey {stream}-{number}", (Path(__file__),), _simulate, (stream, number))


def _simulate(_: tuple[Path, ...], *seeds: int) -> RawScene:
    from iaf_jax.data.survey import simulate  # SciPy is slow to import.

    return simulate(np.random.default_rng(seeds))
