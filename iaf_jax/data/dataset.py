"""Opening a data set of any kind."""

import logging
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import msgspec
import numpy as np
from jaxtyping import Float32, Int

from iaf_jax.data.cache import StoredScene, store_all
from iaf_jax.data.classes import Classes
from iaf_jax.data.datasets import folder, rooms, s3dis, scannet
from iaf_jax.data.datasets.listing import Listing
from iaf_jax.data.holdout import labelled_split, plain_split
from iaf_jax.errors import UserError
from iaf_jax.settings.schema import Channel, Data

log = logging.getLogger(__name__)

_LISTERS: dict[str, Callable[[Data], Listing]] = {
    "s3dis": s3dis.list_rooms,
    "scannet": scannet.list_scans,
    "folder": folder.list_scans,
    "generated": rooms.list_generated,
}
_MOST_CLASSES = 1000


@dataclass(frozen=True)
class Dataset:
    train: list[StoredScene]
    validation: list[StoredScene]
    classes: Classes
    channels: tuple[str, ...]
    notes: list[str]  # What is missing or was repaired.
    described: bool = True  # Something says what the codes mean, which are otherwise those found.

    @property
    def labelled(self) -> list[StoredScene]:
        """The training scenes that have something to teach."""
        return [scene for scene in self.train if scene.count(self.classes.codes)]

    @property
    def class_counts(self) -> Int[np.ndarray, " classes"]:
        return np.array([sum(scene.count([code]) for scene in self.train) for code in self.classes.codes])

    def class_weights(self, balance: float) -> Float32[np.ndarray, " classes"]:
        """Each class's share of the training points to the power of minus `balance`."""
        counts = self.class_counts
        # The floor keeps a class with a handful of points from taking over.
        return ((counts / counts.sum() + 0.005) ** -balance).astype(np.float32)


def open_dataset(
    data: Data, with_regions: bool = False, can_drop: bool = False, trained_on: Mapping[str, str] | None = None
) -> Dataset:
    """If the model `can_drop` channels, a scan need not have them all. A run that resumes was `trained_on` these."""
    listing = _announced(_split(_list(data), data.holdout, trained_on or {}))
    scenes = store_all(listing.train + listing.validation)
    train, validation, classes = scenes[: len(listing.train)], scenes[len(listing.train) :], _classes(listing, scenes)
    dataset = Dataset(train, validation, classes, (), _notes(listing, scenes), listing.classes is not None)
    if not dataset.labelled:
        raise UserError(f"No training point in {data.root} has a class: they are all unlabelled or ignored.")
    channels = _usual_channels(dataset, can_drop) if data.channels is None else data.channels
    channels += ("region",) * with_regions
    offered = {name for scene in train for name in scene.channels}
    required = tuple(name for name in channels if not can_drop or name == "region" or name not in offered)
    return _checked(replace(dataset, channels=channels), required)


def _split(listing: Listing, share: float, trained_on: Mapping[str, str]) -> Listing:
    if listing.train and listing.validation:
        return listing
    plain = plain_split(listing, share)
    if not share:
        return plain
    scenes = store_all(listing.train + listing.validation, quietly=True)
    codes = _classes(listing, scenes).codes
    chosen = labelled_split(listing, share, scenes, tuple(sorted(codes)))
    # A stored run may have been split by names alone, and must not be validated on what it has learned.
    if trained_on and _summaries(chosen, trained_on) != trained_on and _summaries(plain, trained_on) == trained_on:
        return plain
    return chosen


def _summaries(listing: Listing, expected: Mapping[str, str]) -> dict[str, str] | None:
    """Those of the training scenes, which are read only if they have the expected names."""
    if [source.name for source in listing.train] != list(expected):
        return None
    return {scene.name: summarise(scene) for scene in store_all(listing.train, quietly=True)}


def open_for_scoring(data: Data, classes: Classes, channels: tuple[str, ...], trained_on: Mapping[str, str]) -> Dataset:
    """The scenes on which to score a trained model: the validation split, or all of a folder of new scans."""
    listing = _list(data)
    # The run's own data is split as it was for training. Any other is scored whole.
    if {name.removesuffix(" (train)") for name in trained_on} <= {s.name for s in listing.train + listing.validation}:
        split = _split(listing, data.holdout, trained_on)
        listing = split if [source.name for source in split.train] == list(trained_on) else listing
    if not listing.validation and [source.name for source in listing.train] == list(trained_on):
        listing = listing._replace(notes=["These scenes have the names of those that the run trained on."])
    sources = _announced(listing).validation or listing.train
    if listing.classes:
        known = dict(zip(classes.codes, classes.names, strict=True))
        for code, name in zip(listing.classes.codes, listing.classes.names, strict=True):
            if known.get(code, name).lower() not in (name.lower(), str(code)) and name in classes.names:
                raise UserError(f"Code {code} is `{name}` in {data.root} but `{known[code]}` in the run. Recode it.")
    scenes = store_all(sources)
    ignore = {*classes.ignore, *listing.ignore, *_set_aside(scenes)} - set(classes.codes)
    classes = msgspec.structs.replace(classes, ignore=tuple(sorted(ignore)))
    return _checked(Dataset([], scenes, classes, channels, _notes(listing, scenes)), channels)


def _list(data: Data) -> Listing:
    return _LISTERS[data.kind](msgspec.structs.replace(data, root=str(Path(data.root).expanduser())))


def _announced(listing: Listing) -> Listing:
    for note in listing.notes:
        log.warning(note)
    return listing


def _notes(listing: Listing, scenes: list[StoredScene]) -> list[str]:
    return list(dict.fromkeys([*listing.notes, *(note for scene in scenes for note in scene.notes)]))


def _set_aside(scenes: list[StoredScene]) -> tuple[int, ...]:
    return tuple({code for scene in scenes for code in scene.no_class})


def _classes(listing: Listing, scenes: list[StoredScene]) -> Classes:
    if listing.classes:
        return listing.classes
    ignore = listing.ignore + _set_aside(scenes)
    found = sorted({code for scene in scenes for code in scene.code_counts})
    codes = tuple(code for code in found if code >= 0 and code not in ignore)
    if len(codes) > _MOST_CLASSES:
        raise UserError(
            f"The labels of {scenes[0].origin_file.parent} take {len(codes):,} values, and the limit is "
            f'{_MOST_CLASSES:,} classes. If they are object ids, name the right "label_field" in dataset.json.'
        )
    return Classes(codes, tuple(map(str, codes)), tuple(sorted({*found, *ignore, -1} - set(codes))))


def _usual_channels(dataset: Dataset, can_drop: bool) -> tuple[str, ...]:
    chosen, scenes = [], dataset.labelled + dataset.validation
    for name in get_args(Channel):
        lacking = [scene for scene in scenes if name not in scene.channels]
        taught = any(name in scene.channels for scene in dataset.labelled)
        if taught and len(lacking) <= (len(scenes) // 2 if can_drop else 0):
            chosen.append(name)
        elif len(lacking) < len(scenes):
            log.warning("Training without `%s`, which %s does not have.", name, lacking[0].origin_file)
    return tuple(chosen)


def _checked(dataset: Dataset, required: tuple[str, ...]) -> Dataset:
    for scene in dataset.train + dataset.validation:
        dataset.classes.check(scene.code_counts, scene.origin_file)
    for scene in dataset.labelled + dataset.validation:
        require_channels(required, scene.channels, scene.origin_file)
    return dataset


def require_channels(needed: tuple[str, ...], present: tuple[str, ...], origin: object) -> None:
    if missing := [name for name in needed if name not in present]:
        raise UserError(
            f"{origin} has no `{missing[0]}` channel, which the model reads. Use scans that have it, or a model "
            "trained without it (--config.data.channels)."
        )


def summarise(scene: StoredScene) -> str:
    """Enough to notice, on resuming, that a scene is no longer the same."""
    return f"{scene.size} points, label digest {zlib.crc32(repr(scene.code_counts).encode()):08x}"
