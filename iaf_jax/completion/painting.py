"""Which of a scan's codes are the user's classes."""

from collections.abc import Collection

import numpy as np
from jaxtyping import Bool, Float, Int

from iaf_jax.completion.dabs import RADIUS
from iaf_jax.completion.graph import nearest
from iaf_jax.data.classes import Classes
from iaf_jax.errors import UserError

MOST_CLASSES = 100
_MOST_PAINTED = 0.05  # Of a scan. A flagged code on more is the producer's work.
_ADVICE = "Paint about five patches of each of two or more classes, as docs/complete.md shows"


def is_labelled(codes: Int[np.ndarray, " n"], unlabelled: Collection[int]) -> Bool[np.ndarray, " n"]:
    return (codes >= 0) & ~np.isin(codes, list(unlabelled))


def painted_classes(codes: Int[np.ndarray, " painted"], unlabelled: Collection[int], name: str) -> Classes:
    found = tuple(np.unique(codes).tolist())
    blanks = " or ".join([*map(str, sorted(code for code in unlabelled if code >= 0)), "a negative code"])
    if not found:
        raise UserError(
            f"{name} has no labels to learn from: points with {blanks} count as unlabelled. {_ADVICE}. If the labels "
            "are in another field, name it with --label-field. An airborne survey needs none: use `iaf-jax predict "
            "--model=aerial`."
        )
    if len(found) == 1:
        raise UserError(
            f"{name} has only one class, code {found[0]}, and it takes two to tell apart. {_ADVICE}: a class for "
            f"everything else will do. Points with {blanks} count as unlabelled, unless --unlabelled says otherwise."
        )
    if len(found) > MOST_CLASSES:
        raise UserError(
            f"The labels of {name} take {len(found):,} values, and the limit is {MOST_CLASSES} classes. If they are "
            "object ids, name the right field with --label-field."
        )
    return Classes(found, tuple(f"class {code}" for code in found))


def are_dabs(xyz: Float[np.ndarray, "n 3"], scale: float, total: int) -> bool:
    """Whether the points with one of LAS's flagged codes are dabs. Noise is scattered, and overlap is common."""
    if not 4 <= len(xyz) <= _MOST_PAINTED * total:
        return False
    xyz = xyz - xyz[0]
    return bool(np.median(np.linalg.norm(xyz[nearest(xyz, 4)[:, -1]] - xyz, axis=1)) < RADIUS * scale)
