"""Files that may hold one label per point rather than points."""

from pathlib import Path

import numpy as np
from jaxtyping import Int32

from iaf_jax import io
from iaf_jax.io import kitti, npy, ply, text
from iaf_jax.io.cloud import Cloud, as_codes
from iaf_jax.io.table import read_table

LABEL_EXTENSIONS = (".label", ".labels")


def read_labels_or_cloud(path: Path, columns: str | None) -> Int32[np.ndarray, " n"] | Cloud:
    suffix = path.suffix.lower()
    if suffix == ".label":
        return kitti.read_labels(path)[0].astype(np.int32)
    if suffix == ".npy":
        array = npy.load(path)
        is_labels = not array.dtype.names and array.size in array.shape and array.shape != (1, 3)
        return as_codes(array.ravel(), str(path)) if is_labels else npy.as_cloud(array, path, columns)
    if suffix in (*io.TEXT_EXTENSIONS, ".labels"):
        table = read_table(path)
        return as_codes(table.columns[0], str(path)) if len(table.columns) == 1 else text.as_cloud(table, path, columns)
    return next(ply.read_chunks(path, None, needs_positions=False)) if suffix == ".ply" else io.read(path, columns)
