"""The usual tool for a few labels: a random forest on eigenvalues, heights and colour at five scales."""

import numpy as np
from sklearn.ensemble import RandomForestClassifier

from iaf_jax.completion.graph import nearest
from iaf_jax.data.cells import group_cells
from iaf_jax.data.scene import RawScene
from iaf_jax.data.surfaces import principal_axes


def forest_labels(scan: RawScene, labels: np.ndarray, finest: float) -> np.ndarray:
    """`labels` is 0 where unlabelled, and `finest` is the smallest voxel."""
    xyz = scan.xyz - scan.xyz.min(axis=0)
    names = ("intensity", "returns") if "returns" in scan.channels else scan.channels
    own = np.column_stack([*(scan.channels[name] for name in names), *[xyz[:, 2]] * ("returns" not in names)])
    table = [own]
    for level in range(5):
        firsts, voxels = group_cells((xyz // (finest * 2**level)).astype(np.int64))
        points = xyz[firsts]
        near, heights = nearest(points, 16), points[nearest(points * [1, 1, 0], 48), 2]
        variances, axes = principal_axes(points[near])
        shares = variances / variances.sum(axis=1, keepdims=True).clip(1e-12)
        table.append(np.column_stack([shares, np.abs(axes[:, 2, ::2]), own[firsts][near].mean(axis=1)])[voxels])
        table += [xyz[:, 2:] - extreme(heights, axis=1, keepdims=True)[voxels] for extreme in (np.min, np.max)]
    rows, forest = np.hstack(table, dtype=np.float32), RandomForestClassifier(class_weight="balanced", random_state=0)
    return forest.fit(rows[labels > 0], labels[labels > 0]).predict(rows)
