"""A training crop with its labels, and the ways of making a clean one look like part of a real site."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Int32, UInt32

from iaf_jax.data.cells import group_cells
from iaf_jax.data.classes import IGNORED
from iaf_jax.inputs.crops import Crop, Cropper

_SPARSEST = 24  # Thinning keeps at least one point in this many ...
_FULL_VOXEL = 3  # ... of a scan with up to this many to a voxel. A denser one is thinned further.
_COPIES = 4
_MOST_STRAYS = 24


class Example(NamedTuple):
    crop: Crop
    labels: Int32[np.ndarray, " n"]  # Targets, as `data.classes` numbers them.
    key: UInt32[np.ndarray, " 2"]  # For the network's own random draws.
    scene: str

    def select(self, kept: Int[np.ndarray, " kept"]) -> "Example":
        return self._replace(crop=self.crop.select(kept), labels=self.labels[kept])

    def shrunk(self, count: int) -> "Example":
        return self.select(self.crop.middle(count))


def overlaid(first: Example, second: Example, cropper: Cropper) -> Example:
    """The middles of two crops in one space, so that objects turn up outside their usual surroundings."""
    first, second = _halves(first, second, cropper)
    return _joined(first, second, _apart(first, second))


def stacked(first: Example, second: Example, cropper: Cropper, rng: np.random.Generator) -> Example:
    """The middles of two crops as storeys, or now and then as a building with lower ground beside it."""
    first, second = _halves(first, second, cropper)
    shift, below, above = _apart(first, second), first.crop.xyz, second.crop.xyz
    if rng.random() < 0.8:
        slab = rng.uniform(0.1, 0.7) / cropper.scale
        shift[2] = np.quantile(below[:, 2], 0.998) + slab - np.quantile(above[:, 2], 0.002)
    else:
        axis = rng.integers(2)
        shift[axis] = below[:, axis].max() - above[:, axis].min() + rng.uniform(0, 0.5) / cropper.scale
        shift[2] = rng.uniform(-1, 1) * np.ptp(below[:, 2])
    return _joined(first, second, shift)


def _halves(first: Example, second: Example, cropper: Cropper) -> tuple[Example, Example]:
    half = max(1, cropper.cropping.points // 2)
    return first.shrunk(half), second.shrunk(half)


def _apart(first: Example, second: Example) -> Float[np.ndarray, " 3"]:
    return (first.crop.xyz.mean(axis=0) - second.crop.xyz.mean(axis=0)) * np.array([1, 1, 0], np.float32)


def _joined(first: Example, second: Example, shift: Float[np.ndarray, " 3"]) -> Example:
    crop = first.crop.joined(second.crop._replace(xyz=second.crop.xyz + shift))
    return Example(crop, np.r_[first.labels, second.labels], first.key, f"{first.scene} + {second.scene}")


def resampled(example: Example, cropper: Cropper, rng: np.random.Generator) -> Example:
    """The crop as a scan of another density would show it, which is usually a sparser one."""
    voxel = cropper.cropping.voxel
    return (
        _thickened(example, voxel, cropper.cropping.points, rng)
        if voxel and rng.random() < 0.2
        else _thinned(example, rng)
    )


def _thickened(example: Example, voxel: float, most: int, rng: np.random.Generator) -> Example:
    """A dense scan leaves no voxel of a surface empty, and its noise spills into the next."""
    copies = np.tile(example.crop.middle(2 * most // 3), _COPIES)
    xyz = example.crop.xyz[copies] + rng.uniform(0.1, 0.4) * voxel * rng.standard_normal((len(copies), 3), np.float32)
    kept = group_cells(np.floor(xyz * (1 / voxel)).astype(np.int64), rng)[0]
    crop = example.crop.take(copies[kept])._replace(xyz=xyz[kept])
    return example._replace(crop=crop, labels=example.labels[copies[kept]]).shrunk(most)


def _thinned(example: Example, rng: np.random.Generator) -> Example:
    """Evenly, or fading away from one spot as around a tripod."""
    crop, sparseness = example.crop, rng.uniform(0, 1)
    if rng.random() < 0.25:
        away = np.linalg.norm(crop.xyz - rng.choice(crop.xyz), axis=1)
        sparseness = rng.uniform(0.5, 1.5) * away / max(away.max(), 1e-9)
    counts = np.bincount(crop.slots, minlength=len(crop.rows))
    counts = counts * min(1, _FULL_VOXEL / counts.mean())
    lost = (1 - float(_SPARSEST) ** -np.minimum(sparseness, 1)) ** counts  # A voxel goes with its last point.
    kept = np.flatnonzero(rng.random(len(counts)) >= lost)
    return example.select(kept) if len(kept) else example


def with_strays(example: Example, rng: np.random.Generator) -> Example:
    """Throws a few points up or down, as reflections and birds do, and takes away their labels."""
    xyz, labels = example.crop.xyz.copy(), example.labels.copy()
    rows = rng.integers(len(xyz), size=rng.integers(min(_MOST_STRAYS, len(xyz) // 50) + 1))
    xyz[rows, 2] += rng.uniform(-2.5, 1.5, len(rows))
    labels[rows] = IGNORED
    return example._replace(crop=example.crop._replace(xyz=xyz), labels=labels)
