"""SemanticKITTI: a .bin of x, y, z and remission, and a .label of 16-bit classes under 16-bit instance ids."""

from pathlib import Path

import numpy as np

from iaf_jax.errors import UserError
from iaf_jax.io.cloud import Cloud, Frame
from iaf_jax.runtime.atomic import replacing


def label_file(scan: Path) -> Path | None:
    """Beside the scan, or in labels/ beside its folder."""
    places = (scan.with_suffix(".label"), scan.absolute().parent.parent / "labels" / f"{scan.stem}.label")
    return next((path for path in places if path.is_file()), None)


def read_labels(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Classes and instances."""
    return tuple(_rows(path, "<u2", 2).T)  # type: ignore[return-value]


def read(path: Path) -> Cloud:
    fields = dict(zip(("x", "y", "z", "intensity"), _rows(path, "<f4", 4).T, strict=True))
    if labels := label_file(path):
        fields["label"], fields["instance"] = read_labels(labels)
        if len(fields["label"]) != len(fields["x"]):
            raise UserError(
                f"{labels} has {len(fields['label']):,} labels, but {path} has {len(fields['x']):,} points."
            )
    return Cloud(fields, str(path), frame=Frame((1.0, 1.0)))


def _rows(path: Path, dtype: str, width: int) -> np.ndarray:
    if path.stat().st_size % (size := np.dtype(dtype).itemsize * width):
        raise UserError(f"{path} is not a whole number of {size}-byte rows. It is cut short, or not SemanticKITTI's.")
    return np.fromfile(path, dtype).reshape(-1, width)


def write(path: Path, cloud: Cloud) -> None:
    """Writes the prediction, or else the labels, as a .label file, and the points too if `path` is a .bin."""
    if field := cloud.find("prediction", "label"):
        codes = np.maximum(cloud.labels(field), 0)  # 0 is SemanticKITTI's "unlabeled".
        if codes.max(initial=0) > 0xFFFF:
            raise UserError(f"{path}: a .label file cannot hold the code {codes.max()}. Write a .ply file.")
        with replacing(path.with_suffix(".label")) as temporary:
            np.stack([codes, cloud.fields.get("instance", np.zeros_like(codes))], axis=1).astype("<u2").tofile(
                temporary
            )
    if path.suffix.lower() == ".bin":
        intensity = cloud.channel("intensity")
        with replacing(path) as temporary:
            np.c_[cloud.xyz, np.zeros(len(cloud)) if intensity is None else intensity].astype("<f4").tofile(temporary)
