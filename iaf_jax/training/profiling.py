"""A trace of a few training steps, for Perfetto or TensorBoard."""

import logging
from collections.abc import Generator, Iterator
from itertools import islice
from pathlib import Path
from typing import TypeVar

import jax

log = logging.getLogger(__name__)

T = TypeVar("T")

_STEPS = 10


def profiled(batches: Iterator[T], folder: Path | None) -> Generator[T, None, None]:
    """Traces the work on the few batches after the first, which compiles."""
    if folder:
        yield next(batches)
        with jax.profiler.trace(folder, create_perfetto_trace=True):
            log.info("Writing a profile of up to %d steps to %s.", _STEPS, folder)
            yield from islice(batches, _STEPS)
    yield from batches
