"""A forest of randomised trees that learns from the dabs."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Float32, Int
from sklearn.ensemble import ExtraTreesClassifier

from iaf_jax.completion.dabs import Dabs
from iaf_jax.completion.traits import Traits, gathered
from iaf_jax.runtime.threads import prefetch

_TREES = 100
_FOLDS = 10
_ROWS_AT_ONCE = 16_384


def grown_forest(traits: Sequence[Traits], dabs: Dabs) -> ExtraTreesClassifier:
    return _grown(gathered(traits, dabs.nodes), dabs.classes[dabs.owners], _TREES)


def forest_odds(
    forest: ExtraTreesClassifier, traits: Sequence[Traits], classes: int
) -> Float32[np.ndarray, "n classes"]:
    parts = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(traits[0].groups), _ROWS_AT_ONCE))
    return np.concatenate(list(prefetch(lambda rows: _odds(forest, gathered(traits, rows), classes), parts)))


def second_opinions(traits: Sequence[Traits], dabs: Dabs, classes: int) -> Float[np.ndarray, "dabs classes"]:
    """What a forest that has not seen a dab makes of it."""
    table, numbers = gathered(traits, dabs.nodes), dabs.classes[dabs.owners]
    folds = dabs.owners % _FOLDS  # Dabs are in the order of their classes, so each class is dealt out.
    odds = np.zeros((len(table), classes), np.float32)

    def judge(fold: int) -> None:
        held = folds == fold
        odds[held] = _odds(_grown(table[~held], numbers[~held], _TREES // 4), table[held], classes)

    list(prefetch(judge, np.unique(folds)))
    return dabs.means(odds)


def _grown(table: Float32[np.ndarray, "m width"], numbers: Int[np.ndarray, " m"], trees: int) -> ExtraTreesClassifier:
    return ExtraTreesClassifier(trees, class_weight="balanced", random_state=0).fit(table, numbers)


def _odds(forest: ExtraTreesClassifier, table: Float32[np.ndarray, "m width"], classes: int) -> np.ndarray:
    odds = np.zeros((len(table), classes), np.float32)
    odds[:, forest.classes_] = forest.predict_proba(table)
    return odds
