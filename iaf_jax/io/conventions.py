"""The class codes to which file formats give a meaning of their own."""

from collections.abc import Mapping
from enum import IntEnum
from pathlib import Path


class Asprs(IntEnum):
    """The standard classes of LAS files that airborne surveys use most."""

    UNCLASSIFIED = 1
    GROUND = 2
    LOW_VEGETATION = 3
    MEDIUM_VEGETATION = 4
    HIGH_VEGETATION = 5
    BUILDING = 6
    LOW_NOISE = 7
    WATER = 9
    WIRE = 14
    BRIDGE = 17
    HIGH_NOISE = 18

    @property
    def title(self) -> str:
        return self.name.lower().replace("_", " ")


VEGETATION = (Asprs.LOW_VEGETATION, Asprs.MEDIUM_VEGETATION, Asprs.HIGH_VEGETATION)
VEGETATION_BORDERS = (0.5, 2.0)  # Between the three, in metres above the ground. The standard sets none.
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
