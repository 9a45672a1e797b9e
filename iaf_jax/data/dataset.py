"""Opening a data set of any kind."""

import logging
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np
from jaxtyping import Float, Float32

from iaf_jax.data.cache import Source, StoredScene, store_all
from iaf_jax.data.classes import Classes, Groups, Legend, classes_of, label_maps, membership
from iaf_jax.data.datasets import list_dataset
from iaf_jax.data.datasets.listing import Listing
from iaf_jax.data.holdout import labelled_split, plain_split
from iaf_jax.data.scans import require_channels
from iaf_jax.data.scene import OWN_COLUMNS
from iaf_jax.errors import UserError
from iaf_jax.io.channels import CHANNELS, REGION, FieldScale, indispensable, own_fields
from iaf_jax.io.conventions import has_own_numbering
from iaf_jax.settings.schema import Data

log = logging.getLogger(__name__)

_MOST_CLASSES = 1000
_FIELD_SAMPLE = 1_000_000


@dataclass(frozen=True)
class Dataset:
    train: list[StoredScene]
    validation: list[StoredScene]
    classes: Classes
    groups: Groups
    channels: tuple[str, ...]
    notes: list[str]  # What is missing or was repaired.
    described: bool = True  # Something says what the codes mean, which are otherwise those found.
    legends: dict[str, Legend] = field(default_factory=dict)  # By subfolder, those that say more than `classes` does.
    endless: Callable[[int, int], Source] | None = None  # As `Listing.endless`.

    @property
    def labelled(self) -> list[StoredScene]:
        """The training scenes that have something to teach."""
        return [scene for scene in self.train if scene.counts.any()]

    @property
    def class_counts(self) -> Float[np.ndarray, " classes"]:
        """The training points of each class. Those of a group are shared out evenly."""
        table = membership(len(self.classes), self.groups)
        return np.sum([scene.counts for scene in self.train], axis=0) @ (table / table.sum(axis=1, keepdims=True))

    def class_weights(self, balance: float) -> Float32[np.ndarray, " classes"]:
        """Each class's share of the training points to the power of minus `balance`."""
        counts = self.class_counts
        # The floor keeps a class with a handful of points from taking over.
        return ((counts / counts.sum() + 0.005) ** -balance).astype(np.float32)

    def field_scale(self, name: str) -> FieldScale:
        step = sum(scene.size for scene in self.labelled) // _FIELD_SAMPLE + 1
        return FieldScale.of(np.concatenate([np.array(scene.open().points[name][::step]) for scene in self.labelled]))


def open_dataset(
    data: Data,
    with_regions: bool = False,
    can_drop: bool = False,
    trained_on: Mapping[str, str] | None = None,
    learned: tuple[int, ...] = (),
) -> Dataset:
    """If the model `can_drop` channels, a scan need not have them all.

    A run that resumes was `trained_on` these scenes, and has `learned` these codes.
    """
    if taken := [name for name in data.channels or () if name in (*OWN_COLUMNS, REGION)]:
        raise UserError(
            f"`{taken[0]}` has its own use. To read a field of that name, write it as `{taken[0].title()}`."
        )
    listing = _as_trained(list_dataset(data), trained_on or {})
    if data.kind == "folder" and not (listing.train or trained_on):
        raise UserError(f"{data.root} has scans to validate on, but none to train on. Put some in its train/.")
    dataset = _read(_announced(_split(listing, data.holdout, trained_on or {}, learned)), learned)
    if not dataset.labelled:
        raise UserError(f"No training point in {data.root} has a class: they are all unlabelled or ignored.")
    channels = _usual_channels(dataset, can_drop) if data.channels is None else data.channels
    channels += (REGION,) * with_regions
    offered = {name for scene in dataset.train for name in scene.channels} | set(channels if learned else ())
    required = indispensable(channels, can_drop) + tuple(name for name in channels if name not in offered)
    return _checked(replace(dataset, channels=channels), required)


def open_for_scoring(
    data: Data, classes: Classes, legend: Legend, channels: tuple[str, ...], trained_on: Mapping[str, str]
) -> Dataset:
    """The scenes on which to score a trained model: the validation split, or all of a folder of new scans.

    `legend` is the run's, for scans that come with none.
    """
    listing = list_dataset(msgspec.structs.replace(data, channels=own_fields(channels)))
    # The run's own data is split as it was for training. Any other is scored whole.
    if {name.removesuffix(" (train)") for name in trained_on} <= {s.name for s in listing.train + listing.validation}:
        split = _split(_as_trained(listing, trained_on), data.holdout, trained_on, classes.codes)
        listing = split if [source.name for source in split.train] == list(trained_on) else listing
    if not listing.validation and [source.name for source in listing.train] == list(trained_on):
        listing = listing._replace(notes=["These scenes have the names of those that the run trained on."])
    sources = _announced(listing).validation or listing.train
    scenes, legends = store_all(sources), []
    aside = _set_aside(scenes)
    for source in sources:
        own = source.legend or listing.legend
        names = {code: names for code, names in (own.names or legend.names or {}).items() if code not in own.ignore}
        legends.append(Legend(names, own.ignore + aside))
    scenes, groups = _mapped(scenes, legends, classes)
    return _checked(Dataset([], scenes, classes, groups, channels, _notes(listing, scenes)), channels)


def _as_trained(listing: Listing, trained_on: Mapping[str, str]) -> Listing:
    """A stored run that read no subfolder goes on without them."""
    if not trained_on or any("/" in name for name in trained_on):
        return listing
    train, validation = (
        [each for each in side if "/" not in each.name] for side in (listing.train, listing.validation)
    )
    is_whole_train = list(trained_on) == [each.name for each in train]
    return listing._replace(train=train, validation=listing.validation if is_whole_train else validation)


def _read(listing: Listing, learned: tuple[int, ...], quietly: bool = False) -> Dataset:
    sources, first = listing.train + listing.validation, len(listing.train)
    scenes, legends = store_all(sources, quietly), [source.legend or listing.legend for source in sources]
    if described := any(legend.names is not None for legend in legends):
        _check_all_described(sources, legends)
    everyone = {"": listing.legend, **listing.local_legends}
    classes = listing.classes or (
        classes_of(list(everyone.values())) if described else _classes_found(scenes, legends, learned)
    )
    classes = classes.in_order(learned)  # Imported weights have their authors' order.
    scenes, groups = _mapped(scenes, legends, classes)
    plain = (None, classes.legend.names)
    telling = {place: legend for place, legend in everyone.items() if place or legend.names not in plain}
    notes = _notes(listing, scenes)
    return Dataset(scenes[:first], scenes[first:], classes, groups, (), notes, described, telling, listing.endless)


def _mapped(scenes: list[StoredScene], legends: list[Legend], classes: Classes) -> tuple[list[StoredScene], Groups]:
    maps, groups = label_maps(legends, classes)
    return [replace(scene, labels=labels) for scene, labels in zip(scenes, maps, strict=True)], groups


def _check_all_described(sources: list[Source], legends: list[Legend]) -> None:
    for source, legend in zip(sources, legends, strict=True):
        if legend.names is None:
            raise UserError(
                f"No dataset.json names the classes of {source.files[0]}, though other scans' are named. Put one with "
                '"classes" in its folder, or in one above it.'
            )


def _split(listing: Listing, share: float, trained_on: Mapping[str, str], learned: tuple[int, ...]) -> Listing:
    if listing.train and listing.validation:
        return listing
    plain = plain_split(listing, share)
    if not share:
        return plain
    whole = _read(listing, learned, quietly=True)
    chosen = labelled_split(listing, share, whole.train + whole.validation)
    # A stored run may have been split by names alone, and must not be validated on what it has learned.
    if trained_on and _summaries(chosen, trained_on) != trained_on and _summaries(plain, trained_on) == trained_on:
        return plain
    return chosen


def _summaries(listing: Listing, expected: Mapping[str, str]) -> dict[str, str] | None:
    """Those of the training scenes, which are read only if they have the expected names."""
    if [source.name for source in listing.train] != list(expected):
        return None
    return {scene.name: summarise(scene) for scene in store_all(listing.train, quietly=True)}


def _announced(listing: Listing) -> Listing:
    for note in listing.notes:
        log.warning(note)
    return listing


def _notes(listing: Listing, scenes: list[StoredScene]) -> list[str]:
    return list(dict.fromkeys([*listing.notes, *(note for scene in scenes for note in scene.notes)]))


def _set_aside(scenes: list[StoredScene]) -> tuple[int, ...]:
    return tuple({code for scene in scenes for code in scene.no_class})


def _flagged(scenes: list[StoredScene]) -> set[int]:
    """LAS's codes for noise and overlap, unless the data set plainly numbers its classes in its own way."""
    counts = sum((Counter(scene.code_counts) for scene in scenes if scene.flagged), Counter[int]())
    return (
        set() if has_own_numbering(counts) else {code for scene in scenes for code in scene.flagged if code in counts}
    )


def _classes_found(scenes: list[StoredScene], legends: list[Legend], learned: tuple[int, ...]) -> Classes:
    aside = {*_set_aside(scenes), -1} | (_flagged(scenes) - set(learned))
    used = {code for scene, own in zip(scenes, legends, strict=True) for code in scene.code_counts.keys() - own.ignore}
    codes = tuple(sorted(code for code in used - aside if code >= 0))
    if len(codes) > _MOST_CLASSES:
        raise UserError(
            f"The labels of {scenes[0].origin_file.parent} take {len(codes):,} values, and the limit is "
            f'{_MOST_CLASSES:,} classes. If they are object ids, name the right "label_field" in dataset.json.'
        )
    ignore = used | aside | {code for legend in legends for code in legend.ignore}
    return Classes(codes, tuple(map(str, codes)), tuple(sorted(ignore - set(codes))))


def _usual_channels(dataset: Dataset, can_drop: bool) -> tuple[str, ...]:
    chosen, scenes = [], dataset.labelled + dataset.validation
    for name in CHANNELS:
        lacking = [scene for scene in scenes if name not in scene.channels]
        taught = any(name in scene.channels for scene in dataset.labelled)
        if taught and len(lacking) <= (len(scenes) // 2 if can_drop else 0):
            chosen.append(name)
        elif len(lacking) < len(scenes):
            log.warning("Training without `%s`, which %s does not have.", name, lacking[0].origin_file)
    return tuple(chosen)


def _checked(dataset: Dataset, required: tuple[str, ...]) -> Dataset:
    for scene in dataset.train + dataset.validation:
        scene.labels.check(scene.code_counts.keys() - scene.flagged, scene.origin_file)
    for scene in dataset.labelled + dataset.validation:
        require_channels(required, scene.channels, scene.origin_file)
    return dataset


def summarise(scene: StoredScene) -> str:
    """Enough to notice, on resuming, that a scene is no longer the same."""
    return f"{scene.size} points, label digest {zlib.crc32(repr(scene.code_counts).encode()):08x}"
