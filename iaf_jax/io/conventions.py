"""The class codes to which file formats give a meaning of their own."""

from collections.abc import Mapping
from pathlib import Path

LAS_FLAGGED = (7, 12, 18)  # Low noise, overlap and high noise.


def has_own_numbering(counts: Mapping[int, int]) -> bool:
    """Whether LAS points with these counts by code plainly do not follow LAS's classes, where 7, 8 and 18 are rare."""
    return sum(counts.get(code, 0) for code in (7, 8, 18)) > 0.03 * sum(counts.values())


def is_las_classification(file: str | Path, field: str) -> bool:
    return Path(file).suffix.lower() in (".las", ".laz") and field == "classification"


def never_classified(file: str | Path, field: str) -> tuple[int, ...]:
    """The code that LAS, SemanticKITTI and Semantic3D give to points with no class."""
    is_benchmarks = Path(file).suffix.lower() in (".bin", ".label", ".labels")
    return (0,) if is_benchmarks or is_las_classification(file, field) else ()
