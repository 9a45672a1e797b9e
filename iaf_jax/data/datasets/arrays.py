"""The array files in which other tools keep preprocessed scenes."""

from pathlib import Path

import numpy as np

from iaf_jax.data.scene import RawScene
from iaf_jax.errors import UserError
from iaf_jax.io import npy
from iaf_jax.io.cloud import as_codes, as_rgb8


def read_arrays(files: tuple[Path, ...], labelled: bool = True) -> RawScene:
    """Joins files side by side into x y z r g b and a label, however they share those columns out.

    A headerless .bin is mmdetection3d's: six float32 per point if it comes first, and otherwise one int64.
    """
    parts: list[np.ndarray] = []
    for file in files:
        try:
            if file.suffix != ".bin":
                part = npy.load(file)
            else:
                part = np.fromfile(file, "<i8") if parts else np.fromfile(file, "<f4").reshape(-1, 6)
            parts.append(part.reshape(len(part), -1).astype(np.float64))
        except UserError:
            raise
        except (ValueError, EOFError, TypeError) as error:
            raise UserError(f"{file} is not a readable array of numbers ({error}). Preprocess it again.") from None
    if len({len(part) for part in parts}) > 1 or sum(part.shape[1] for part in parts) != 6 + labelled:
        shapes = ", ".join(f"{file} is {list(part.shape)}" for file, part in zip(files, parts, strict=True))
        raise UserError(f"Expected x y z r g b and a label for each point, but {shapes}. Preprocess it again.")
    table = np.hstack(parts)
    codes = as_codes(table[:, 6], str(files[-1])) if labelled else None
    return RawScene(table[:, :3], {"rgb": as_rgb8(table[:, 3:6])}, codes)
