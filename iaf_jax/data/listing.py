"""What a data set's layout says, before any point is read, and how it is split if it does not say."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from iaf_jax.data.cache import Source
from iaf_jax.data.cells import body_bounds
from iaf_jax.data.classes import Classes
from iaf_jax.data.scene import Scan
from iaf_jax.errors import UserError

DEMO_HINT = "To try the tool with no data, run `make demo` or pass --config=demo."

_ONE_IN = 5  # Scans, or parts of a scan, go to validation.
_GAP = 0.05  # Of a scan's length, between its training and validation parts.


class Listing(NamedTuple):
    train: list[Source]
    validation: list[Source]
    classes: Classes | None  # None: they are the codes found, less `ignore`.
    ignore: tuple[int, ...] = ()
    notes: Sequence[str] = ()
    place_of: Callable[[str], str] = str  # Scans of one place must stay on one side of a split.

    def split(self) -> "Listing":
        """Holds out a fifth of the scans, or of each scan if there are few, unless both sides are given."""
        if self.train and self.validation:
            return self
        scans = self.train + self.validation
        places = sorted({self.place_of(scan.name) for scan in scans}, key=lambda name: zlib.crc32(name.encode()))
        if held_out := places[: len(places) // _ONE_IN]:
            train, validation = (
                [s for s in scans if (self.place_of(s.name) in held_out) == side] for side in (False, True)
            )
            names = ", ".join(held_out[:10]) + (" and more" if len(held_out) > 10 else "")
        else:
            train, validation = ([_part_of(scan, side) for scan in scans] for side in ("train", "val"))
            names = f"the last 1/{_ONE_IN} of each scan, behind a gap"
        note = f"The data is not split for training and validation, so this is held out: {names}."
        return self._replace(train=train, validation=validation, notes=[*self.notes, note])


def _part_of(source: Source, side: str) -> Source:
    arguments = (side, source.reader, *source.arguments)
    return replace(source, name=f"{source.name} ({side})", reader=_read_part, arguments=arguments)


def _read_part(files: tuple[Path, ...], side: str, reader: Callable[..., Scan], *arguments: Any) -> Scan:
    scan = reader(files, *arguments)
    finite = np.isfinite(scan.xyz).all(axis=1)
    if not finite.any():
        return scan
    extent = np.ptp(body_bounds(scan.xyz[finite]), axis=0)[:2]
    along = scan.xyz[:, extent.argmax()]
    border = np.quantile(along[finite], 1 - 1 / _ONE_IN)
    train = along < border - _GAP * extent.max()
    if not train.any():
        raise UserError(
            f"{files[0]} is too small to split for validation. Give separate training and validation scans."
        )
    return scan.select(train if side == "train" else along >= border)
