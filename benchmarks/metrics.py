"""Each metric on arrays."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy.spatial import cKDTree
from sklearn import metrics as sklearn_metrics

from benchmarks.inputs import Inputs
from benchmarks.measure import cost_of
from benchmarks.table import Case, Result
from benchmarks.timing import best_seconds
from iaf_jax.metrics.confusion import confusion_matrix
from iaf_jax.metrics.ipbm import ipbm
from iaf_jax.metrics.regions import boundary_recall, cluster_entropy


def cases(inputs: Inputs) -> Iterator[Case]:
    for name in ("confusion_matrix", "ipbm", "cluster_entropy", "boundary_recall"):
        for count in (100_000 // inputs.shrink, 1_000_000 // inputs.shrink):
            yield Case(f"`{name}`", f"{count:,}", partial(_measure, inputs, name, count), f"{count // 10:,}")


def _measure(inputs: Inputs, name: str, count: int) -> Result:
    cloud = inputs.labelled(count)
    xyz, truth, prediction = cloud.xyz, cloud.fields["label"], cloud.fields["prediction"]
    regions = np.floor(2 * (xyz - xyz.min(axis=0))).astype(np.int64) @ [1 << 20, 1 << 10, 1]
    ours, peer, theirs = {
        "confusion_matrix": (
            partial(confusion_matrix, truth, prediction, 257),
            "scikit-learn",
            partial(sklearn_metrics.confusion_matrix, truth, prediction),
        ),
        "ipbm": (partial(ipbm, xyz, truth, prediction, cloud.rgb), "SciPy's queries alone", partial(_query, xyz, 500)),
        "cluster_entropy": (
            partial(cluster_entropy, regions, truth),
            "scikit-learn's counts alone",
            partial(sklearn_metrics.cluster.contingency_matrix, regions, truth, sparse=True),
        ),
        "boundary_recall": (
            partial(boundary_recall, xyz, regions, truth),
            "SciPy's queries alone",
            partial(_query, xyz, 6),
        ),
    }[name]
    return Result(cost_of(ours), {peer: best_seconds(theirs, warm_up=False)})


def _query(xyz: np.ndarray, k: int) -> None:
    tree = cKDTree(xyz)
    for start in range(0, len(xyz), 10_000):
        tree.query(xyz[start : start + 10_000], k, workers=-1)
