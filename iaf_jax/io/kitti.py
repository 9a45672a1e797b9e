"""SemanticKITTI: a .bin of x, y, z and remission, and a .label of 16-bit classes under 16-bit instance ids."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32

from iaf_jax.errors import UserError
from iaf_jax.io.cloud import Cloud, Frame, checked_lengths
from iaf_jax.io.columns import name_columns, split_names
from iaf_jax.io.folders import companions
from iaf_jax.runtime.atomic import replacing

POINT_BYTES = 16
_SAMPLE = 20_000


class BinHeader(NamedTuple):
    columns: list[str]


def read_labels(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Classes and instances."""
    return tuple(_rows(path, "<u2", 2).T)  # type: ignore[return-value]


def read_points(path: Path) -> Float32[np.ndarray, "n 4"]:
    """Of a file that is known to be SemanticKITTI's own."""
    return _rows(path, "<f4", 4)


def read(path: Path, columns: str | None) -> Cloud:
    """`columns` reads the like files of other sensors, which have other numbers of floats to a point."""
    values, labels = _rows(path, "<f4", 1)[:, 0], [read_labels(file) for file in companions(path)]
    if not (columns or (labels and 4 * len(labels[0][0]) == len(values))) and (width := _width(values)) != 4:
        example = ",".join(["x", "y", "z", "intensity", *"_" * width][:width])
        raise UserError(
            f"{path} seems to have {width} numbers to a point, and SemanticKITTI has 4. Name them, as in "
            f"--columns={example}."
        )
    columns = columns or "x,y,z,intensity"
    table = list(_rows(path, "<f4", len(split_names(columns))).T)
    fields = dict(zip(names := name_columns(table, path, columns), table, strict=True))
    if labels:
        fields["label"], fields["instance"] = labels[0]
    return checked_lengths(Cloud(fields, str(path), BinHeader(names), Frame((1.0, 1.0))))


def _width(values: np.ndarray) -> int:
    """The numbers to a point. Those that far apart are of one column, and so the most alike."""
    ranks = np.argsort(np.argsort(values[:_SAMPLE]))
    widths = [width for width in range(3, 17) if len(values) % width == 0 and len(values) > 50 * width]
    unlike = {width: np.abs(ranks[width:] - ranks[:-width]).mean() for width in widths}
    # Four gets the benefit of the doubt, and a multiple is as alike as the width itself.
    close = [width for width in widths if unlike[width] < 1.3 * min(unlike.values())]
    return 4 if 4 in close or not close else close[0]


def _rows(path: Path, dtype: str, width: int) -> np.ndarray:
    if path.stat().st_size % (size := np.dtype(dtype).itemsize * width):
        raise UserError(f"{path} is not a whole number of {size}-byte rows. It is cut short, or not SemanticKITTI's.")
    return np.fromfile(path, dtype).reshape(-1, width)


def write(path: Path, cloud: Cloud) -> None:
    """Writes the prediction, or else the labels, as a .label file, and the points too if `path` is a .bin."""
    predicted = cloud.labelling.field if cloud.labelling else cloud.find("prediction")
    if field := predicted or cloud.find("label"):
        codes = np.maximum(cloud.labels(field), 0)  # 0 is SemanticKITTI's "unlabeled".
        if codes.max(initial=0) > 0xFFFF:
            raise UserError(f"{path}: a .label file cannot hold the code {codes.max()}. Write a .ply file.")
        with replacing(path.with_suffix(".label")) as temporary:
            instances = 0 * codes if predicted else cloud.fields.get("instance", 0 * codes)
            np.stack([codes, instances], axis=1).astype("<u2").tofile(temporary)
    elif path.suffix.lower() == ".label":
        raise UserError(f"{cloud.name} has no `prediction` or `label` field to write to {path}.")
    if path.suffix.lower() == ".bin":
        intensity = cloud.channel("intensity")
        columns = [cloud.xyz, np.zeros(len(cloud)) if intensity is None else intensity]
        if isinstance(cloud.header, BinHeader):  # It keeps its own columns.
            columns = [cloud.fields[name] for name in cloud.header.columns]
        with replacing(path) as temporary:
            np.column_stack(columns).astype("<f4").tofile(temporary)
