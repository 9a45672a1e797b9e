"""A public benchmark whose classes, splits, scoring and submissions are fixed by its organisers."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from iaf_jax.data.cache import Source
from iaf_jax.data.classes import Classes, Legend
from iaf_jax.data.datasets.listing import DEMO_HINT, Listing
from iaf_jax.errors import UserError
from iaf_jax.settings.schema import Data

Splits = tuple[dict[str, list[Source]], list[str]]  # The scans of train, val and test, and notes.
Entry = Callable[[str, Int[np.ndarray, " n"]], tuple[str, bytes]]  # From a scan's name and codes to its file.


class Benchmark(NamedTuple):
    title: str
    classes: Classes
    sizes: Mapping[str, int]  # The scans in each split.
    find_splits: Callable[[Data], Splits]
    advice: str  # On getting the data.
    place_of: Callable[[str], str] = str  # As `Listing.place_of`.
    merged: Mapping[int, int] = {}  # Further codes in its files, and the code of the class that each belongs to.
    other_codes: range = range(0)  # Those of these that are no class are not scored, besides `classes.ignore`.
    subsets: Mapping[str, tuple[int, ...]] = {}  # The codes of classes that have a mean IoU of their own.
    averages_all: bool = False  # A class that the truth lacks counts as 0 in the mean IoU.
    entry: Entry | None = None  # None if it takes no submissions.

    @property
    def legend(self) -> Legend:
        names = self.classes.legend.names or {}
        return Legend(names | {code: names[own] for code, own in self.merged.items()}, self.classes.ignore)

    def list_scans(self, data: Data) -> Listing:
        splits, notes = self.find_splits(data)
        train, validation = splits["train"], splits["val"]
        if not (train or validation):
            found = [f"No labelled {self.title} scans were found in {data.root}.", *notes[:1], self.advice, DEMO_HINT]
            raise UserError(" ".join(found))
        if (len(train), len(validation)) != (self.sizes["train"], self.sizes["val"]):
            notes.append(
                f"This is not the complete {self.title}, so scores are not comparable with published ones: it has "
                f"{len(train)} of {self.sizes['train']} training and {len(validation)} of {self.sizes['val']} "
                "validation scans."
            )
        return Listing(train, validation, self.legend, notes, self.place_of, classes=self.classes)
