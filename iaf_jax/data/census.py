"""Counting a data set's labels, and refusing those from which nothing useful could be learned."""

from pathlib import Path

import numpy as np
from jaxtyping import Int

from iaf_jax.data.cache import StoredScene
from iaf_jax.data.classes import membership
from iaf_jax.data.dataset import Dataset
from iaf_jax.errors import UserError

_OVERWHELMING = 0.95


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


def check_labels(dataset: Dataset, root: str) -> None:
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
    return int(scene.origin_file.suffix.lower() in (".las", ".laz") and scene.label_field == "classification")
