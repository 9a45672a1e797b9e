"""The class codes to which file formats give a meaning of their own."""

from pathlib import Path

LAS_FLAGGED = (7, 12, 18)  # Low noise, overlap and high noise.


def is_las_classification(file: str | Path, field: str) -> bool:
    return Path(file).suffix.lower() in (".las", ".laz") and field == "classification"


def never_classified(file: str | Path, field: str) -> tuple[int, ...]:
    """The code that LAS, SemanticKITTI and Semantic3D give to points with no class."""
    is_benchmarks = Path(file).suffix.lower() in (".bin", ".label", ".labels")
    return (0,) if is_benchmarks or is_las_classification(file, field) else ()
