"""Counting a data set's labels, and finding what would make its model or its scores wrong."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int

from iaf_jax.data.cache import StoredScene
from iaf_jax.data.classes import membership
from iaf_jax.data.dataset import Dataset
from iaf_jax.data.scale import measure
from iaf_jax.errors import UserError
from iaf_jax.io.conventions import is_las_classification

_OVERWHELMING = 0.95
_ENOUGH_POINTS = 100
_OTHER_UNIT = 30


def format_census(dataset: Dataset) -> str:
    """The points of each class and group, for training and for validation."""
    names, sides = [*_target_names(dataset), "(unlabelled)"], []
    for scenes in (dataset.train, dataset.validation):
        counts = _counts(dataset, scenes)
        sides.append([*counts, sum(scene.size for scene in scenes) - counts.sum()])
    width = max(map(len, names))
    lines = [f"  {name:<{width}}{train:>15,}{held:>15,}" for name, train, held in zip(names, *sides, strict=True)]
    return "\n".join([f"{'Classes':<{width + 2}}{'training':>15}{'validation':>15}", *lines])


def lopsided_classes(dataset: Dataset) -> list[str]:
    """A warning for the classes that only training has, and one for those that only validation has."""
    table, names = membership(len(dataset.classes), dataset.groups), np.array(dataset.classes.names)
    taught, scored = (_counts(dataset, side) @ table > 0 for side in (dataset.train, dataset.validation))
    remarks = {
        "No validation point is of these classes, so they get no score": taught & ~scored & bool(dataset.validation),
        "No training point is of these classes, so they cannot be learned": scored & ~taught,
    }
    return [f"{remark}: {', '.join(names[which])}." for remark, which in remarks.items() if which.any()]


def remarks(dataset: Dataset) -> list[str]:
    """What whoever reads the scores should know."""
    scenes, notes = dataset.train + dataset.validation, lopsided_classes(dataset)
    alike = defaultdict(list)
    for scene in dataset.train:
        alike[_fingerprint(scene)].append(scene)
    for held in dataset.validation:
        suspects = alike[_fingerprint(held)]
        if twin := next((each for each in suspects if np.allclose(_outline(each), _outline(held), atol=1e-3)), None):
            notes.append(
                f"{held.origin_file} has the points of the training scan {twin.origin_file}, so its "
                "scores are too good."
            )
    if hidden := sum(scene.hidden_size for scene in scenes):
        notes.append(
            f"{hidden:,} points are LAS's noise, overlap or withheld ones, and are left out. "
            "To learn such a code, name it in dataset.json."
        )
    return notes


def _fingerprint(stored: StoredScene) -> tuple[int, ...]:
    """What copies share. Among the thousands of scans that are read in place, many have one size by chance."""
    return tuple(stored.code_counts.values()) if stored.is_in_place else (stored.size,)


def _outline(stored: StoredScene) -> Float[np.ndarray, " 6"]:
    """The same for copies that are shifted, in another order or in another format."""
    xyz = stored.open().points["xyz"]
    return np.r_[xyz.mean(axis=0), xyz.std(axis=0)]


def check_units(dataset: Dataset) -> None:
    """A file in another unit is both far sparser and far larger than the rest, or the reverse."""
    scenes = [scene for scene in dataset.labelled + dataset.validation if scene.size >= _ENOUGH_POINTS]
    if len(scenes) < 2:
        return
    sizes = np.log(np.maximum([measure(scene.open(), places=1)[:2] for scene in scenes], 1e-9))
    order = np.argsort(sizes.sum(axis=1))
    gaps = np.diff(sizes[order].sum(axis=1))
    small, large = np.split(order, [gaps.argmax() + 1])
    factors = np.exp(np.median(sizes[large], axis=0) - np.median(sizes[small], axis=0))
    if factors.min() > _OTHER_UNIT and gaps.max() > 2 * np.log(_OTHER_UNIT / 2):
        odd, word = (small, "smaller") if len(small) < len(large) else (large, "larger")
        raise UserError(
            f"These scans are about {factors.min():,.0f} times {word} than the others, and so seem to be in another "
            f"unit: {', '.join(str(scenes[row].origin_file) for row in odd[:5])}. Convert them, or put them in a "
            'subfolder with a dataset.json such as {"unit": "mm"}. If they are right, set --config.data.scale.'
        )


def check_labels(dataset: Dataset, root: str) -> None:
    if scene := next((each for each in dataset.train + dataset.validation if each.label_rivals), None):
        raise UserError(
            f"The labels of {scene.origin_file} could be `{'` or `'.join((scene.label_field, *scene.label_rivals))}`. "
            'Name one with --config.data.label_field, or as "label_field" in dataset.json.'
        )
    counts, description = _counts(dataset, dataset.train), Path(root) / "dataset.json"
    blanks = [
        (code, scene.code_counts.get(code, 0))
        for scene in dataset.train
        if (code := _blank_code(scene)) in scene.labels.targets
    ]
    share = sum(count for _, count in blanks) / counts.sum()
    if share > _OVERWHELMING and not dataset.described:
        found = sorted({code for code, count in blanks if count})
        raise UserError(
            f"{share:.1%} of the training points have the code {' or '.join(map(str, found))}, which programs give to "
            f'points that nobody has labelled. If that is what it means, write {{"ignore": {found}}} in {description}. '
            f'If it is a class, name it and the others there, as in {{"classes": {{"{found[0]}": "other", ...}}}}.'
        )
    if np.count_nonzero(counts) == 1:
        only = _target_names(dataset)[counts.argmax()]
        label = f"is `{only}`" if dataset.described else f"has the code {only}"
        raise UserError(
            f"Every labelled training point in {root} {label}, and a model needs two classes to tell "
            f'apart. Label some points of another, or check "label_field" and "ignore" in {description}.'
        )


def _counts(dataset: Dataset, scenes: list[StoredScene]) -> Int[np.ndarray, " targets"]:
    return sum((scene.counts for scene in scenes), np.zeros(len(dataset.classes) + len(dataset.groups), int))


def _target_names(dataset: Dataset) -> list[str]:
    names = dataset.classes.names
    return [*names, *(" or ".join(names[number] for number in group) for group in dataset.groups)]


def _blank_code(scene: StoredScene) -> int:
    """What a point that nobody has labelled usually holds: LAS's "unclassified", or else zero."""
    return int(is_las_classification(scene.origin_file, scene.label_field))
