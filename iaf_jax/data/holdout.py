"""Setting labels aside for validation, in data that comes without a split."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from iaf_jax.data.cache import Source, StoredScene
from iaf_jax.data.cells import body_bounds
from iaf_jax.data.datasets.listing import Listing
from iaf_jax.data.scene import RawScene
from iaf_jax.errors import UserError

_GAP = 0.05  # Of a scan's length, between its training and validation parts.
_POSITIONS = 5  # Of a strip, along each side of a scan.

Counts = Int[np.ndarray, "*choices 2 classes"]  # The points of each class in training, and in validation.


class Strip(NamedTuple):
    """A band across a scan, which holds a `share` of its points with these `codes`, or of them all."""

    share: float
    codes: tuple[int, ...] = ()
    number: int = 0  # 0 is the end of the longer side. Then come positions along that side, and along the other.

    def sides(
        self, xyz: Float[np.ndarray, "n 3"], codes: Int[np.ndarray, " n"]
    ) -> tuple[Bool[np.ndarray, " n"], Bool[np.ndarray, " n"]]:
        """The points left for training, and those held out."""
        counted = np.isfinite(xyz).all(axis=1) & (np.isin(codes, self.codes) if self.codes else True)
        if not counted.any():
            return ~counted, ~counted
        across, position = divmod(max(self.number - 1, 0), _POSITIONS)
        extent = np.ptp(body_bounds(xyz[counted]), axis=0)[:2]
        along, gap = xyz[:, (axis := extent.argmax() ^ across)], _GAP * extent[axis]
        start = (1 - self.share) * (1 - position / (_POSITIONS - 1))
        low, high = np.quantile(along[counted], [start, min(start + self.share, 1)])
        low, high = low if start else -np.inf, high if position else np.inf
        return (along < low - gap) | (along > high + gap), (along >= low) & (along <= high)


def plain_split(listing: Listing, share: float) -> Listing:
    """Goes by the scans' names alone. `labelled_split` starts from this choice."""
    scans = listing.train + listing.validation
    places = _shuffled_places(listing, scans)
    held_out = places[: int(len(places) * share)]
    strips = {} if held_out or not share else {scan.name: Strip(share) for scan in scans}
    return _divided(listing, held_out, strips)


def labelled_split(listing: Listing, share: float, scenes: Sequence[StoredScene]) -> Listing:
    """Holds out whole places if there are enough, and strips of scans where that puts more classes on both sides."""
    labelled = [scene for scene in scenes if scene.counts.any()]
    places = _shuffled_places(listing, labelled)
    rows, counts = {place: row for row, place in enumerate(places)}, np.zeros((len(places), scenes[0].labels.size), int)
    for scene in labelled:
        counts[rows[listing.place_of(scene.name)]] += scene.counts
    out = _choose_places(counts, int(len(places) * share))
    total, siblings = np.array([counts[~out].sum(axis=0), counts[out].sum(axis=0)]), Counter[str]()
    siblings.update(listing.place_of(scene.name) for scene in labelled)
    lopsided = total.any(axis=0) & ~total.all(axis=0)
    divisible = [
        scene
        for scene in labelled
        if not out.any()
        or (siblings[place := listing.place_of(scene.name)] == 1 and counts[rows[place]][lopsided].any())
    ]
    held_out = [place for place in places if out[rows[place]]]
    options = {
        scene.name: _strip_options(scene, share, listing.place_of(scene.name) in held_out, first=not out.any())
        for scene in divisible
    }
    return _divided(listing, held_out, _choose_strips(total, options))


def _shuffled_places(listing: Listing, scans: Iterable[Source | StoredScene]) -> list[str]:
    return sorted({listing.place_of(scan.name) for scan in scans}, key=lambda name: zlib.crc32(name.encode()))


def _harm(counts: Counts) -> Int[np.ndarray, "*choices"]:
    """Worst is a class with next to nothing to learn from, then one that cannot be scored, then one mostly held out."""
    train, validation, weight = counts[..., 0, :], counts[..., 1, :], counts.shape[-1] + 1
    faults = (9 * train <= validation, validation == 0, train < validation)
    return np.sum([weight ** (2 - rank) * fault.sum(axis=-1) for rank, fault in enumerate(faults)], axis=0)


def _choose_places(counts: Int[np.ndarray, "places classes"], wanted: int) -> Bool[np.ndarray, " places"]:
    """The first few, swapped with others for as long as that helps."""
    out, everything, settled = np.arange(len(counts)) < wanted, counts.sum(axis=0), False
    while not settled:
        settled = True
        for leaving in np.flatnonzero(out):
            coming = np.r_[leaving, np.flatnonzero(~out)]
            validation = counts[out].sum(axis=0) - counts[leaving] + counts[coming]
            if best := _harm(np.stack([everything - validation, validation], axis=1)).argmin():
                out[leaving], out[coming[best]], settled = False, True, False
    return out


def _strip_options(scene: StoredScene, share: float, held_out: bool, first: bool) -> dict[Strip | None, Counts]:
    """What each strip changes, against leaving the scan whole. That comes last if strips are to come `first`."""
    points, codes, size = scene.open().points, tuple(scene.labels.targets), scene.labels.size
    labelled = np.isin(points["code"], codes)
    xyz, found = points["xyz"][labelled], points["code"][labelled]
    numbers, whole = scene.labels(found), np.zeros((2, size), int)
    whole[int(held_out)] = scene.counts
    options: dict[Strip | None, Counts] = {} if first else {None: 0 * whole}
    for number in range(1, 2 * _POSITIONS + 1):
        strip = Strip(share) if number == 1 and labelled.all() else Strip(share, codes, number)
        sides = strip.sides(xyz, found)
        if all(side.any() for side in sides):
            options[strip] = np.array([np.bincount(numbers[side], minlength=size) for side in sides]) - whole
    return options | {None: 0 * whole}


def _choose_strips(total: Counts, options: dict[str, dict[Strip | None, Counts]]) -> dict[str, Strip]:
    """Each scan's first option, changed for as long as that helps."""
    chosen = {name: next(iter(changes)) for name, changes in options.items()}
    total, settled = total + sum(options[name][strip] for name, strip in chosen.items()), False
    while not settled:
        settled = True
        for name, changes in options.items():
            outcomes = total - changes[chosen[name]] + np.array(list(changes.values()))
            if _harm(outcomes[best := _harm(outcomes).argmin()]) < _harm(total):
                chosen[name], total, settled = list(changes)[best], outcomes[best], False
    return {name: strip for name, strip in chosen.items() if strip}


def _divided(listing: Listing, held_out: Sequence[str], strips: dict[str, Strip]) -> Listing:
    sides: dict[str, list[Source]] = {"train": [], "val": []}
    for scan in listing.train + listing.validation:
        if strip := strips.get(scan.name):
            for side, sources in sides.items():
                name, arguments = f"{scan.name} ({side})", (side, strip, scan.reader, *scan.arguments)
                sources.append(replace(scan, name=name, reader=_read_part, arguments=arguments, in_place=None))
        else:
            sides["val" if listing.place_of(scan.name) in held_out else "train"].append(scan)
    names = [place for place in held_out if place not in strips] + [f"a strip of {name}" for name in strips]
    shown = ", ".join(names[:10]) + (" and more" if len(names) > 10 else "")
    note = f"The data is not split for training and validation, so this is held out: {shown}."
    note = note if names else "Nothing is held out, so the run has no scores and its confidence is not calibrated."
    return listing._replace(train=sides["train"], validation=sides["val"], notes=[*listing.notes, note])


def _read_part(
    files: tuple[Path, ...], side: str, strip: Strip, reader: Callable[..., RawScene], *arguments: Any
) -> RawScene:
    scan = reader(files, *arguments)
    assert scan.codes is not None
    train, validation = strip.sides(scan.xyz, scan.codes)
    if not train.any():
        raise UserError(f"{files[0]} is too small to split for validation. Pass --config.data.holdout=0.")
    return scan.select(train if side == "train" else validation)
