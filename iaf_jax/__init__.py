"""Semantic segmentation of 3D point clouds in JAX. Importing this package does not import JAX."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from iaf_jax.errors import UserError

if TYPE_CHECKING:
    from iaf_jax.completion.scan import complete
    from iaf_jax.inference.segmenter import Segmenter
    from iaf_jax.io import Cloud, read, write

__all__ = ["Cloud", "UserError", "complete", "load", "read", "write"]


def load(workdir: str | Path, step: str | int | None = None) -> "Segmenter":
    """Opens a run folder, or the shipped model "aerial". `step` is "best", "latest" or a number."""
    from iaf_jax.inference.segmenter import Segmenter

    return Segmenter.load(workdir, step)


def __getattr__(name: str) -> Any:
    """Loads these on first use, so that a command imports NumPy only after its restart."""
    if name == "complete":
        return import_module("iaf_jax.completion.scan").complete
    if name not in ("io", "Cloud", "read", "write"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    io = import_module("iaf_jax.io")
    return io if name == "io" else getattr(io, name)
