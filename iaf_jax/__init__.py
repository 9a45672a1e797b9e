"""Semantic segmentation of 3D point clouds in JAX. Importing this package does not import JAX."""

from pathlib import Path
from typing import TYPE_CHECKING

from iaf_jax.errors import UserError
from iaf_jax.io import Cloud, read, write

if TYPE_CHECKING:
    from iaf_jax.inference.segmenter import Segmenter

__all__ = ["Cloud", "UserError", "load", "read", "write"]


def load(workdir: str | Path, step: str | int | None = None) -> "Segmenter":
    """Opens a run folder for labelling. `step` is "best", "latest" or a number; the default is the run's choice."""
    from iaf_jax.inference.segmenter import Segmenter

    return Segmenter.load(workdir, step)
