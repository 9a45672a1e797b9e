"""What a data set's layout says, before any point is read."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from iaf_jax.data.cache import Source
from iaf_jax.data.classes import Classes

DEMO_HINT = "To try the tool with no data, run `make demo` or pass --config=demo."


class Listing(NamedTuple):
    train: list[Source]
    validation: list[Source]
    classes: Classes | None  # None: they are the codes found, less `ignore`.
    ignore: tuple[int, ...] = ()
    notes: Sequence[str] = ()
    place_of: Callable[[str], str] = str  # Scans of one place must stay on one side of a split.
