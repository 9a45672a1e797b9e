"""Finding the dabs that were probably painted with the wrong class."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from iaf_jax.completion.dabs import Dabs
from iaf_jax.completion.forest import second_opinions
from iaf_jax.completion.traits import Traits

# Log-odds that a dab is wrong, from a logistic regression on rooms in which one dab in twenty was.
_WEIGHTS, _BAR = np.array([-0.9, 1.3, 1.1, 3.7, -3.2]), 3.0
_MOST_DABS = 2000  # Among more, one wrong dab is outvoted anyway.


def trusted(
    dabs: Dabs, traits: Sequence[Traits], segmentations: Sequence[Int[np.ndarray, " n"]], classes: int
) -> Bool[np.ndarray, " dabs"]:
    if not classes < len(dabs.classes) <= _MOST_DABS:
        return np.ones(len(dabs.classes), bool)
    suspicion = _suspicion(dabs, second_opinions(traits, dabs, classes), _sharing(dabs, segmentations))
    trust = suspicion < _BAR
    for number in np.unique(dabs.classes):  # Most of a class's dabs are what the user means by it.
        own = np.flatnonzero(dabs.classes == number)
        trust[own[np.argsort(suspicion[own])[: len(own) // 2 + 1]]] = True
    return trust


def _sharing(dabs: Dabs, segmentations: Sequence[Int[np.ndarray, " n"]]) -> Float[np.ndarray, "dabs dabs"]:
    """How often two dabs lie in one segment."""
    shares = 1 / np.bincount(dabs.owners)[dabs.owners]
    members = sparse.hstack([sparse.csr_array((shares, (dabs.owners, each[dabs.nodes]))) for each in segmentations])
    return (members @ members.T).toarray() / len(segmentations)


def _suspicion(
    dabs: Dabs, opinions: Float[np.ndarray, "dabs classes"], sharing: Float[np.ndarray, "dabs dabs"]
) -> Float[np.ndarray, " dabs"]:
    """A dab that is merely unusual is spared: it resembles no other class, or its class is a mixed bag."""
    is_own = dabs.classes[:, None] == np.arange(opinions.shape[1])
    own, rival = opinions[is_own], (opinions * ~is_own).max(axis=1)
    alike = dabs.classes[:, None] == dabs.classes
    siblings = alike & ~np.eye(len(own), dtype=bool)
    usual = (siblings * own).sum(axis=1) / np.maximum(siblings.sum(axis=1), 1)
    signs = np.log(own + 0.01), np.log(rival + 0.01), np.log(usual + 0.05)
    return _WEIGHTS @ np.array([*signs, (sharing * ~alike).max(axis=1), (sharing * siblings).max(axis=1)])
