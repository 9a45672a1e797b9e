"""Cutting the network's input out of a scene."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float32, Int, Int64
from msgspec.structs import replace

from iaf_jax.data.cells import group_cells
from iaf_jax.data.ground import elevation, floor_height
from iaf_jax.data.scene import Scene, take_positions
from iaf_jax.inputs import augment as augmentation
from iaf_jax.settings.schema import Augment, Cropping

_WIDTHS = {
    "rgb": 3,
    "intensity": 1,
    "returns": 2,
    "normals": 1,
    "one": 1,
    "height": 1,
    "elevation": 1,
    "xyz": 3,
    "region": 1,
}


class Crop(NamedTuple):
    """The network's input, and the points of the scene that it speaks for."""

    xyz: Float32[np.ndarray, "n 3"]
    features: Float32[np.ndarray, "n channels"]
    rows: Int64[np.ndarray, " n"]  # In the scene.
    distance: Float[np.ndarray, " n"]  # From the crop's centre, in the measure of its shape.
    members: Int64[np.ndarray, " m"]  # Scene rows: these points and, after thinning, the others in their voxels ...
    slots: Int[np.ndarray, " m"]  # ... and for each, which of the n stands for it.

    def select(self, kept: Int[np.ndarray, " kept"]) -> "Crop":
        renumbered = np.full(len(self.rows), -1)
        renumbered[kept] = np.arange(len(kept))
        slots = renumbered[self.slots]
        xyz, features, rows, distance = (values.take(kept, axis=0) for values in self[:4])
        return Crop(xyz, features, rows, distance, self.members[slots >= 0], slots[slots >= 0])

    def joined(self, other: "Crop") -> "Crop":
        return Crop(*map(np.concatenate, zip(self, other._replace(slots=other.slots + len(self.rows)), strict=True)))

    def nearest(self, count: int) -> "Crop":
        """A smaller crop around the same centre."""
        return self if count >= len(self.rows) else self.select(self.middle(count))

    def middle(self, count: int) -> Int[np.ndarray, " count"]:
        """The points nearest the centre, in their order."""
        return np.sort(np.argpartition(self.distance, min(count, len(self.rows) - 1))[:count])


class Cropper(NamedTuple):
    crop: Cropping
    channels: tuple[str, ...]
    scale: float = 1.0  # Metres per unit of `crop`'s lengths, which are the units that the network reads.

    @property
    def metric(self) -> Cropping:
        """The crop with its lengths in metres, as scenes are."""
        return replace(
            self.crop, size=self.crop.size * self.scale, voxel=self.crop.voxel and self.crop.voxel * self.scale
        )

    @property
    def feature_names(self) -> tuple[str, ...]:
        """In order. Supplied regions come last, and a network with nothing else to read gets a constant."""
        names = tuple(name for name in self.channels if name != "region") + self.crop.extras
        return (names or ("one",) * bool(self.crop.voxel)) + ("region",) * ("region" in self.channels)

    @property
    def feature_width(self) -> int:
        return sum(_WIDTHS[name] for name in self.feature_names)

    def distance(self, xyz: Float[np.ndarray, "n 3"], center: Float[np.ndarray, " 3"]) -> Float[np.ndarray, " n"]:
        x, y, z = (np.abs(xyz[:, axis] - center[axis]) for axis in range(3))
        return np.maximum(x, y) if self.crop.shape == "column" else np.sqrt(x * x + y * y + z * z)

    def rows_around(
        self, scene: Scene, center: Float[np.ndarray, " 3"], size: float | None = None
    ) -> Int64[np.ndarray, " n"]:
        size = size or self.metric.size
        rows = scene.column(center, size)
        if self.crop.shape == "column":
            return rows
        return rows[self.distance(scene.points["xyz"][rows], center) <= size / 2]

    def draw(self, rows: Int64[np.ndarray, " all"], rng: np.random.Generator) -> Int64[np.ndarray, " n"]:
        """Takes the random draw, if that is how this cropper limits its points and no thinning has to come first."""
        crop = self.crop
        if crop.voxel or crop.keep != "random":
            return rows
        repeat = crop.replace == "always" or (crop.replace == "if_short" and len(rows) < crop.points)
        return rng.choice(rows, crop.points if repeat else min(crop.points, len(rows)), replace=repeat)

    def cut(
        self,
        scene: Scene,
        rows: Int64[np.ndarray, " all"],
        center: Float[np.ndarray, " 3"],
        rng: np.random.Generator,
        augment: Augment | None = None,
        *,
        thin: bool = True,
        limit: bool = True,
    ) -> Crop:
        """Centres, augments and thins these rows, keeps at most `crop.points`, and gives them their features."""
        crop, source = self.crop, take_positions(scene.points["xyz"], rows)
        if augment and augment.slope:  # The sampler has drawn which crops slope.
            source[:, 2] += self.scale * augmentation.hillside((source[:, :2] - center[:2]) / self.scale, rng)
        origin, floor = source.mean(axis=0), self._floor(scene, source, center)
        if crop.origin == "floor":
            origin[2] = floor
        xyz = (source - origin) / self.scale
        xyz = xyz if augment is None else augmentation.move(xyz, augment, rng)
        kept = slots = np.arange(len(rows))
        if crop.voxel and thin:
            # The grid lies anywhere. Thinning by the network's own arithmetic leaves it one point per voxel.
            xyz = (xyz + rng.uniform(0, crop.voxel, 3)).astype(np.float32)
            kept, slots = group_cells(np.floor(xyz * (1 / crop.voxel)).astype(np.int64), rng if augment else None)
        xyz, thinned = take_positions(xyz, kept).astype(np.float32), take_positions(source, kept)
        # Found while the crop has all its surroundings. They ride in the place of the features until those are made.
        heights = np.zeros((len(kept), 2))
        if "height" in crop.extras:
            heights[:, 0] = (thinned[:, 2] - floor) / self.scale
        if "elevation" in crop.extras:
            heights[:, 1] = elevation(thinned / self.scale) - 1.5
        cut = Crop(xyz, heights, rows[kept], self.distance(thinned, center), rows, slots)
        if limit and len(kept) > crop.points:
            nearest = crop.keep == "nearest"
            cut = cut.nearest(crop.points) if nearest else cut.select(rng.choice(len(kept), crop.points, replace=False))
        if crop.origin == "corner":
            cut = cut._replace(xyz=cut.xyz - cut.xyz.min(axis=0))
        return cut._replace(features=self._features(scene.points.take(cut.rows), cut, rng, augment))

    def _floor(self, scene: Scene, xyz: Float[np.ndarray, "n 3"], center: Float[np.ndarray, " 3"]) -> float:
        if self.crop.origin != "floor" and "height" not in self.crop.extras:
            return 0.0
        if self.crop.shape == "sphere":
            xyz = scene.points["xyz"][scene.column(center, self.metric.size)]  # A sphere may not reach the floor.
        return floor_height(xyz, self.scale)

    def _features(
        self, points: np.ndarray, cut: Crop, rng: np.random.Generator, augment: Augment | None
    ) -> Float32[np.ndarray, "n channels"]:
        columns, xyz = [np.zeros((len(points), 0))], cut.xyz
        for name in self.feature_names:
            if name in self.crop.extras or name == "one":
                extras = {"height": cut.features[:, :1], "elevation": cut.features[:, 1:], "xyz": xyz}
                columns.append(np.ones((len(xyz), 1)) if name == "one" else extras[name])
                continue
            dropped = name != "region" and augment and augment.channel_drop and rng.random() < augment.channel_drop
            absent = dropped or name not in (points.dtype.names or ())
            columns.append(np.zeros((len(xyz), _WIDTHS[name])) if absent else _encode(name, points[name], rng, augment))
        return np.nan_to_num(np.concatenate(columns, axis=1, dtype=np.float32), posinf=0, neginf=0)


def _encode(
    name: str, values: np.ndarray, rng: np.random.Generator, augment: Augment | None
) -> Float[np.ndarray, "n _"]:
    """A channel as features of about ±0.5, so that zero can stand for its absence."""
    if name == "rgb":
        rgb = values / np.float32(255)
        return (rgb if augment is None else augmentation.recolor(rgb, augment, rng)) - 0.5
    if name == "intensity":  # Scanners share no scale, so only the contrast within the crop is kept.
        values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
        return ((values - values.mean()) / max(values.std(), 1e-30)).clip(-3, 3)[:, None] / 4
    if name == "returns":  # Whether the pulse went on, and how often it split.
        number, count = values.T.astype(np.float32)
        return np.stack([(number < count) - 0.5, count.clip(1, 5) / 4 - 0.75], axis=1)
    if name == "normals":  # Their sign is arbitrary and their heading turns with the crop, but their tilt is neither.
        return np.abs(values[:, 2:]) - 0.5
    _, numbers, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return np.argsort(np.argsort(-sizes, kind="stable"))[numbers].reshape(-1, 1)  # Regions, from the largest.
