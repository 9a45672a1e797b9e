"""What a data set's layout says, before any point is read."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from iaf_jax.data.cache import Source
from iaf_jax.data.classes import Classes, Legend

DEMO_HINT = "To try the tool with no data, run `make demo` or pass --config=demo."


class Listing(NamedTuple):
    train: list[Source]
    validation: list[Source]
    legend: Legend
    notes: Sequence[str] = ()
    place_of: Callable[[str], str] = str  # Scans of one place must stay on one side of a split.
    local_legends: Mapping[str, Legend] = {}  # By subfolder, those that its sources have instead.
    # By seed and number, training scenes without end, of which `train` is only a sample.
    endless: Callable[[int, int], Source] | None = None
    classes: Classes | None = None  # If they are fixed, and do not follow from the legends.
