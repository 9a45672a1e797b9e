"""Running a network over a scan that is already in memory."""

from pathlib import Path
from typing import TYPE_CHECKING

from iaf_jax.data.scene import RawScene
from iaf_jax.inference.prediction import Prediction, Request
from iaf_jax.runtime.heap import release_freed_memory

if TYPE_CHECKING:
    from iaf_jax.inference.segmenter import Segmenter


def load_sparingly(model: str | Path, window: float | None = None) -> "Segmenter":
    """With small tiles, as the scan and the results take most of the memory."""
    from iaf_jax.inference.segmenter import Segmenter  # It imports JAX, which a room does without.

    return Segmenter.load(model, overrides={"eval.memory_gb": 0.35} | ({"eval.window": window} if window else {}))


def predicted(segmenter: "Segmenter", scan: RawScene, name: str) -> Prediction:
    """Unvetted, as the dabs say how far to believe it."""
    release_freed_memory()
    result = segmenter.predict_chunks([scan], name, Request(), None)
    release_freed_memory()
    return result
