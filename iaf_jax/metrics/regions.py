"""How well regions follow the true labels: the two measures of the REFL-Net paper's Table IV."""

import numpy as np
from jaxtyping import Float, Int

from iaf_jax.host import kdtree

_NEIGHBORS = 5


def cluster_entropy(regions: Int[np.ndarray, " n"], labels: Int[np.ndarray, " n"]) -> float | None:
    """The entropy of the labels in a region, in nats, averaged over regions. Negative labels are left out."""
    if not (labelled := labels >= 0).any():
        return None
    regions, labels = (np.unique(values[labelled], return_inverse=True)[1] for values in (regions, labels))
    pairs, counts = np.unique(regions * (labels.max() + 1) + labels, return_counts=True)
    shares = counts / np.bincount(regions)[pairs // (labels.max() + 1)]
    return float(np.sum(shares * np.log(1 / shares)) / (regions.max() + 1))


def boundary_recall(
    xyz: Float[np.ndarray, "n 3"], regions: Int[np.ndarray, " n"], labels: Int[np.ndarray, " n"], both_ends: bool = True
) -> float | None:
    """The percentage of label boundaries that lie within one edge of a region boundary, or None if there is none.

    Boundaries are edges of the 5-nearest-neighbour graph. `labels` may be classes or object ids. The papers' code
    applies the tolerance only at an edge's target, which `both_ends=False` repeats.
    """
    if len(xyz) < 2:
        return None
    nearest = kdtree.nearest(kdtree.build(xyz), None, min(_NEIGHBORS + 1, len(xyz)))
    others = nearest != np.arange(len(xyz))[:, None]
    others[others.all(axis=1), -1] = False  # Duplicates crowded the point out of its own list.
    source, target = np.nonzero(others)[0], nearest[others]
    labelled = (labels[source] >= 0) & (labels[target] >= 0)
    source, target = source[labelled], target[labelled]
    true, predicted = labels[source] != labels[target], regions[source] != regions[target]
    touched = np.zeros(len(xyz), bool)
    touched[source[predicted]] = touched[target[predicted]] = True
    covered = touched[target] | (touched[source] & both_ends)
    return float(100 * covered[true].mean()) if true.any() else None
