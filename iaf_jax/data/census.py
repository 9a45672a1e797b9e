"""Counting a data set's labels, and refusing those from which nothing useful could be learned."""

from pathlib import Path

from iaf_jax.data.cache import StoredScene
from iaf_jax.data.dataset import Dataset
from iaf_jax.errors import UserError

_OVERWHELMING = 0.95


def format_census(dataset: Dataset) -> str:
    """The points of each class, for training and for validation."""
    sides, classes = (dataset.train, dataset.validation), dataset.classes
    rows = [
        (name, *(sum(scene.count([code]) for scene in side) for side in sides))
        for code, name in zip(classes.codes, classes.names, strict=True)
    ]
    rows.append(("(unlabelled)", *(sum(scene.size - scene.count(classes.codes) for scene in side) for side in sides)))
    width = max(map(len, (*classes.names, "(unlabelled)")))
    lines = [f"  {name:<{width}}{train:>15,}{validation:>15,}" for name, train, validation in rows]
    return "\n".join([f"{'Classes':<{width + 2}}{'training':>15}{'validation':>15}", *lines])


def lopsided_classes(dataset: Dataset) -> list[str]:
    """A warning for the classes that only training has, and one for those that only validation has."""
    named = dict(zip(dataset.classes.codes, dataset.classes.names, strict=True))
    taught, scored = (
        {code for scene in side for code in scene.code_counts} for side in (dataset.train, dataset.validation)
    )
    remarks = {
        "No validation point is of these classes, so they get no score": taught - scored if dataset.validation else (),
        "No training point is of these classes, so they cannot be learned": scored - taught,
    }
    names = {remark: [name for code, name in named.items() if code in codes] for remark, codes in remarks.items()}
    return [f"{remark}: {', '.join(found)}." for remark, found in names.items() if found]


def check_labels(dataset: Dataset, root: str) -> None:
    codes, description = dataset.classes.codes, Path(root) / "dataset.json"
    blanks = [(code, scene.count([code])) for scene in dataset.train if (code := _blank_code(scene)) in codes]
    share = sum(count for _, count in blanks) / sum(scene.count(codes) for scene in dataset.train)
    if share > _OVERWHELMING and not dataset.described:
        found = sorted({code for code, count in blanks if count})
        raise UserError(
            f"{share:.1%} of the training points have the code {' or '.join(map(str, found))}, which programs give to "
            f'points that nobody has labelled. If that is what it means, write {{"ignore": {found}}} in {description}. '
            f'If it is a class, name it and the others there, as in {{"classes": {{"{found[0]}": "other", ...}}}}.'
        )
    if len(present := [code for code in codes if any(scene.count([code]) for scene in dataset.train)]) == 1:
        raise UserError(
            f"Every labelled training point in {root} has the code {present[0]}, and a model needs two classes to tell "
            f'apart. Label some points of another, or check "label_field" and "ignore" in {description}.'
        )


def _blank_code(scene: StoredScene) -> int:
    """What a point that nobody has labelled usually holds: LAS's "unclassified", or else zero."""
    return int(scene.origin_file.suffix.lower() in (".las", ".laz") and scene.label_field == "classification")
